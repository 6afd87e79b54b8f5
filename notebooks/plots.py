"""The two kinds of figure that the notebooks share."""

import matplotlib.pyplot as plt
import numpy as np


def show_images(images, columns=None):
    """Draws `{title: image}`. Colour images hold bytes or values in [0, 1]."""
    columns = columns or len(images)
    rows = -(-len(images) // columns)
    _, axes = plt.subplots(rows, columns, figsize=(2.9 * columns, 2.7 * rows), layout="constrained")
    for axis in np.ravel(axes):
        axis.set_axis_off()
    for axis, (title, image) in zip(np.ravel(axes), images.items(), strict=False):
        image = np.asarray(image)
        real_colours = image.ndim == 3 and image.dtype != np.uint8
        axis.imshow(image.clip(0, 1) if real_colours else image, cmap="gray")
        axis.set_title(title, fontsize=10)
    plt.show()


def show_times(panels):
    """Draws `{title: {contender: seconds}}` as bars; each panel has its own scale."""
    bars = sum(map(len, panels.values()))
    figure, axes = plt.subplots(
        len(panels), figsize=(7, 0.5 + 0.6 * len(panels) + 0.3 * bars), layout="constrained"
    )
    for axis, (title, times) in zip(np.ravel(axes), panels.items(), strict=True):
        colours = ["tab:gray" if name.startswith("stock") else "tab:blue" for name in times]
        drawn = axis.barh(list(times), [1e3 * value for value in times.values()], color=colours)
        axis.bar_label(drawn, fmt="%.1f", padding=3)
        axis.invert_yaxis()
        axis.margins(x=0.12)
        axis.set_title(title, fontsize=10, loc="left")
    figure.supxlabel("milliseconds; shorter is better", fontsize=10)
    plt.show()
