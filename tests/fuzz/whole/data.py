"""The values of a program's arrays. Normal values alone would hide every exact zero and tie."""

import numpy as np

INTEGER_KINDS = ("integers", "mask", "flat integers", "integers on black")
KINDS = (*INTEGER_KINDS, "normal", "normal", "flat", "normal on black", "offset")


def _in_patches(draw, shape):
    """One draw for each patch of four elements along every axis."""
    return draw([-(-n // 4) for n in shape])[np.ix_(*(np.arange(n) // 4 for n in shape))]


def activations(generator, kind, shape):
    def draw(shape):
        if "integers" in kind:
            return generator.integers(-2, 3, shape)
        return generator.standard_normal(shape)

    if kind == "mask":
        return generator.random(shape) < 0.5
    values = _in_patches(draw, shape) if "flat" in kind else draw(shape)
    if "on black" in kind:
        # The background spans the last axis, as it spans an image's channels.
        return values * (_in_patches(generator.random, shape[:-1]) < 0.4)[..., None]
    return values + 3 * (kind == "offset")


def weights(generator, shape, fan_in, *, integers):
    """They roughly keep the size of the activations. Integers are scaled by a power of two."""
    if integers:
        return generator.integers(-2, 3, shape) / 2 ** min(round(np.log2(2 * fan_in) / 2), 3)
    return generator.standard_normal(shape) / np.sqrt(fan_in)


def offsets(generator, shape, *, integers):
    """Often zeros, as in a new model, which keep a black background black."""
    if generator.random() < 0.4:
        return np.zeros(shape)
    return generator.integers(-1, 2, shape) if integers else generator.standard_normal(shape) / 2


def scales(generator, shape, *, integers):
    """None is near zero, so they serve as divisors too."""
    if integers:
        return generator.choice([-1, 0.5, 1, 2], shape)
    return generator.uniform(0.5, 1.5, shape) * generator.choice([-1, 1, 1, 1], shape)
