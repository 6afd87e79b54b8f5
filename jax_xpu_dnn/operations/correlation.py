"""A lax convolution of any geometry, without the forms that XLA gets wrong or cannot hold."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_xpu_dnn.core.types import Shape


def _windows(x: jax.Array, axis: int, starts: range, taps: range, holes: int) -> jax.Array:
    """Lays the windows along an axis side by side. Positions count `holes` to an element of `x`."""
    positions = np.add.outer(np.array(starts, object), np.array(taps, object)).ravel()
    size = x.shape[axis]
    is_real = (positions % holes == 0) & (positions >= 0) & (positions < size * holes)
    index = np.where(is_real, positions // holes, size).astype(np.int64)
    return jnp.take(x, index, axis, mode="fill", fill_value=0)


def correlate(
    x: jax.Array,
    w: jax.Array,
    output_size: Shape,
    *,
    stride: Shape,
    padding: Shape,
    input_dilation: Shape,
    dilation: Shape,
    sparse_axes: Shape,
    numbers: lax.ConvDimensionNumbers,
    **options: Any,
) -> jax.Array:
    """A lax convolution with the given output size. The spatial axes of `x` start at 1."""
    taps = [w.shape[axis] for axis in numbers.rhs_spec[2:]]
    geometry = list(zip(stride, padding, input_dilation, dilation, strict=True))
    for axis in sparse_axes:
        step, low, spacing, gap = geometry[axis]
        starts = range(-low, output_size[axis] * step - low, step)
        x = _windows(x, axis + 1, starts, range(0, taps[axis] * gap, gap), spacing)
        geometry[axis] = taps[axis], 0, 1, 1
    if sparse_axes:
        stride, padding, input_dilation, dilation = zip(*geometry, strict=True)

    crops, pads, holes = [], [], []
    # With both dilations, XLA's compiler can end the process. So lax.pad makes the holes.
    both_dilated = max(input_dilation, default=1) > 1 and max(dilation) > 1
    for axis, low in enumerate(padding):
        length = (x.shape[axis + 1] - 1) * input_dilation[axis] + 1
        needed = (output_size[axis] - 1) * stride[axis] + (taps[axis] - 1) * dilation[axis] + 1
        high = needed - length - low
        # XLA's CPU convolution gives garbage for some negative paddings, so lax.pad applies them,
        # and the symbolic ones, which a convolution refuses.
        if both_dilated or any(jax.export.is_symbolic_dim(n) or n < 0 for n in (low, high)):
            crops.append((low, high, input_dilation[axis] - 1))
            pads.append((0, 0))
            holes.append(1)
        else:
            crops.append((0, 0, 0))
            pads.append((low, high))
            holes.append(input_dilation[axis])
    x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *crops, (0, 0, 0)])
    x = lax.optimization_barrier(x) if both_dilated else x
    return lax.conv_general_dilated(x, w, stride, pads, holes, dilation, numbers, **options)
