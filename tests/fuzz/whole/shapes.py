"""Pooling, and the blocks that move elements."""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.fuzz.whole.layers import has_space
from tests.fuzz.whole.scope import block


def _may_reshape(scope, x):
    return has_space(scope, x) and not scope.keeps_shape


def _window(scope, x):
    """The arguments of `lax.reduce_window` that follow the operation."""
    rng, spatial = scope.rng, scope.spatial_axes(x)
    side, step = rng.choice([(2, 2), (2, 2), (3, 2), (3, 1), (2, 1), (2, 3), (None, 1), (None, 2)])
    window = [(side or rng.randint(1, 4)) if axis in spatial else 1 for axis in range(x.ndim)]
    stride = [step if axis in spatial and not scope.keeps_shape else 1 for axis in range(x.ndim)]
    fits = not scope.keeps_shape and all(k <= n for k, n in zip(window, x.shape, strict=True))
    padding = rng.choice(["SAME", "VALID"]) if fits else "SAME"
    scope.note(window, stride=stride, padding=padding)
    return window, stride, padding


@block(7, exact=True, applies=has_space)
def extreme_pool(scope, x):
    start, operation = (-np.inf, lax.max) if scope.chance(0.8) else (np.inf, lax.min)
    scope.note(operation.__name__)
    return lax.reduce_window(x, start, operation, *_window(scope, x))


@block(2, applies=has_space)
def average_pool(scope, x):
    window, stride, padding = _window(scope, x)
    total = scope.summed(lax.reduce_window(x, 0.0, lax.add, window, stride, padding))
    return scope.rounded(total / math.prod(window))


@block(2, applies=_may_reshape)
def global_pool(scope, x):
    """`max` shares its gradient among ties, where a window gives it all to the first."""
    name = scope.rng.choice(["mean", "max"])
    axes = scope.spatial_axes(x)[: scope.rng.choice([1, 3])]
    scope.note(name, axes)
    y = getattr(x, name)(axes, keepdims=scope.chance(0.3))
    return scope.summed(y) if name == "mean" else y


@block(2, exact=True, applies=_may_reshape)
def merge_axes(scope, x):
    """Flattens the spatial axes into one, or a small image into its channels."""
    if x.size <= 256 * len(x) and scope.chance(0.5):
        return x.reshape(len(x), -1)
    channels = scope.channels(x)
    return x.reshape((len(x), channels, -1) if scope.channels_first else (len(x), -1, channels))


@block(1, exact=True, applies=lambda scope, x: x.ndim <= 3 and not scope.keeps_shape)
def add_axis(scope, x):
    return jnp.expand_dims(x, scope.rng.randint(1, x.ndim - 1) + scope.channels_first)


@block(3, exact=True, applies=_may_reshape)
def swap_axes(scope, x):
    # The channels stay few enough for a layer's weights.
    candidates = [axis for axis in range(x.ndim) if x.shape[axis] <= 64]
    pair = scope.rng.choices(candidates or [0], k=2)
    scope.note(pair)
    return x.swapaxes(*pair)


@block(2, exact=True, applies=lambda scope, x: scope.channels(x) % 2 == 0)
def shuffle_channels(scope, x):
    axis = scope.channel_axis(x)
    halves = x.reshape(*x.shape[:axis], 2, -1, *x.shape[axis + 1 :])
    return halves.swapaxes(axis, axis + 1).reshape(x.shape)


@block(3, exact=True)
def shift(scope, x):
    """Pads one end of an axis and slices the other, or reverses or rolls the axis."""
    axis, way = scope.rng.randrange(x.ndim), scope.rng.choice(["pad", "flip", "roll"])
    scope.note(way, axis=axis)
    if way != "pad":
        return jnp.flip(x, axis) if way == "flip" else jnp.roll(x, 1, axis)
    padded = jnp.pad(x, [(int(other == axis), 0) for other in range(x.ndim)])
    return lax.slice_in_dim(padded, 0, x.shape[axis], axis=axis)


@block(2, exact=True, applies=_may_reshape)
def resample(scope, x):
    axis = scope.rng.choice(scope.spatial_axes(x))
    if scope.may_grow(x) and scope.chance(0.5):
        return jnp.repeat(x, 2, axis)
    return lax.slice_in_dim(x, 0, None, 2, axis)


@block(2, exact=True, applies=lambda scope, x: scope.channels(x) % 2 == 0 and not scope.keeps_shape)
def gated_unit(scope, x):
    values, gates = jnp.split(x, 2, scope.channel_axis(x))
    return scope.rounded(values * jnp.clip(gates, 0, 1))
