"""Draws the README's chart of whole networks."""

from collections.abc import Mapping

import matplotlib.pyplot as plt
import numpy as np

from benchmarks.figures.data import DOCS, Run

# For each panel: its column, and the run behind each bar.
_PANELS = {
    "A training step, over PyTorch": (
        "best PyTorch / ours",
        {
            "2 cores, AVX2, f32": "training-zen3",
            "2 cores, AVX-512, f32": "training-zen5",
            "16 cores, f32": "training-xeon-f32",
            "16 cores, AMX, bf16": "training-xeon-bf16",
        },
    ),
    "Serving, over ONNX Runtime or OpenVINO": (
        "over the best peer",
        {
            "2 cores, AVX2, f32": "inference-zen3",
            "2 cores, AVX-512, f32": "inference-zen5",
            "16 cores, f32": "inference-xeon-f32",
        },
    ),
}


def draw(runs: Mapping[str, Run]) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "networks", "font.size": 9})
    figure, axes = plt.subplots(1, 2, figsize=(8.5, 5.4), sharey=True, layout="constrained")
    networks = list(runs["training-xeon-f32"].by_row("ours"))
    colours: dict[str, str] = {}
    for axis, (title, (column, bars)) in zip(axes, _PANELS.items(), strict=True):
        height = 0.8 / len(bars)
        for index, (label, name) in enumerate(bars.items()):
            ratios = [float(runs[name].by_row(column)[network]) for network in networks]
            places = np.arange(len(networks)) + (index + 0.5) * height - 0.4
            is_new = label not in colours
            colour = colours.setdefault(label, f"C{len(colours)}")
            drawn = axis.barh(places, ratios, height, color=colour, label=label * is_new)
            axis.bar_label(drawn, fmt="%.2f", padding=2, fontsize=7)
        axis.axvline(1, color="black", linewidth=0.8)
        axis.xaxis.set_major_formatter("{x:g}x")
        axis.margins(x=0.1)
        axis.set_title(title)
        axis.spines[["top", "right"]].set_visible(False)
    axes[0].set_yticks(range(len(networks)), networks)
    axes[0].set_ylim(len(networks) - 0.5, -0.5)
    figure.legend(loc="outside lower center", ncols=len(colours), frameon=False)
    figure.savefig(DOCS / "networks.svg", metadata={"Date": None})
