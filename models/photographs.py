"""Real photographs, which scikit-image ships, prepared as ImageNet models expect them."""

import numpy as np
import skimage.data
import skimage.transform

# The colour photographs that are inside the package, so that none needs the network.
PHOTOGRAPHS = ("chelsea", "astronaut", "coffee", "rocket")
SIZE = 224

_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)


def photograph(name="chelsea"):
    """`[H, W, 3]` bytes. Chelsea is a cat."""
    return getattr(skimage.data, name)()


def preprocess(image, size=SIZE):
    """The central square of `[H, W, 3]` bytes, resized and normalized, in f32."""
    height, width, _ = image.shape
    side = min(height, width)
    top, left = (height - side) // 2, (width - side) // 2
    square = image[top : top + side, left : left + side]
    pixels = skimage.transform.resize(square, (size, size), anti_aliasing=True)
    return (pixels.astype(np.float32) - _MEAN) / _DEVIATION
