"""The "xla" backend's sums on an NVIDIA GPU, in the forms that XLA hands to cuDNN and cuBLAS."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from jax_xpu_dnn.backends import xla
from jax_xpu_dnn.problem import Call, Convolution, Matmul, Pass, channels_last


def _transposed(
    linear: Callable[..., jax.Array], like: jax.Array, cotangent: jax.Array
) -> jax.Array:
    result: jax.Array = jax.linear_transpose(linear, like)(cotangent)[0]
    return result


# XLA counts the terms of some shorter sums twice.
_SHORTEST_INT8_SUM = 64


def _padding(problem: Convolution) -> list[tuple[int, int]]:
    """The same on both sides where that gives the same result: for anything else XLA copies x."""
    pads = []
    for axis, low in enumerate(problem.padding):
        stride = problem.stride[axis]
        needed = (problem.output_size[axis] - 1) * stride + problem.extent[axis]
        high = needed - problem.input_size[axis] - low
        alike = (side for side in (low, 0) if high <= side < high + stride)
        pads.append((low, next(alike, high)))
    return pads


def _is_ordinary(problem: Convolution) -> bool:
    """Whether sizes are known, and no pass has a negative padding or two dilations."""
    if problem.sparse_axes or (max(problem.stride, default=1) > 1 and max(problem.dilation) > 1):
        return False
    sizes = problem.input_size + problem.output_size + problem.padding + problem.kernel_size
    if any(map(jax.export.is_symbolic_dim, sizes)):
        return False
    axes = zip(_padding(problem), problem.extent, strict=True)
    return all(0 <= side < extent for sides, extent in axes for side in sides)


def _convolve(problem: Convolution, lhs: jax.Array, rhs: jax.Array, **options: Any) -> jax.Array:
    """A lax convolution or JAX's own transposes of it, which are the forms that XLA recognises."""
    forward = functools.partial(
        lax.conv_general_dilated,
        window_strides=problem.stride,
        padding=_padding(problem),
        rhs_dilation=problem.dilation,
        dimension_numbers=channels_last(len(problem.kernel_size)),
        feature_group_count=problem.groups,
        precision=options["precision"],
    )
    lhs, rhs = (x.astype(options["preferred_element_type"]) for x in (lhs, rhs))
    if problem.kind is Pass.FORWARD:
        return forward(lhs, rhs)
    result = lax.full_like(lhs, 0, shape=problem.result_shape(lhs.shape, rhs.shape))
    if problem.kind is Pass.WEIGHTS:
        return _transposed(lambda w: forward(lhs, w), result, rhs)
    # XLA knows a data gradient by its reversed weights. Without the barrier, the reversal would
    # cancel against the one that `conv_transpose` makes.
    w = lax.optimization_barrier(rhs) if any(stride > 1 for stride in problem.stride) else rhs
    return _transposed(lambda x: forward(x, w), result, lhs)


def _may_round_sums(call: Call) -> bool:
    """Whether 16-bit sums may take the result's type before the epilogue, as in stock JAX.

    For f32 sums XLA widens both operands of a convolution, and writes a matmul's result at twice
    the size. A sum can overflow f16, so there no step may follow that would scale it back.
    """
    if not call.is_fused:
        return True
    keeps_range = all(step.name in ("add", "sum", "relu", "relu6") for step in call.steps)
    quick = call.backend == "auto" and call.precision != lax.Precision.HIGHEST
    return quick and (keeps_range or call.out_dtype != np.float16)


def _contract(call: Call, lhs: jax.Array, rhs: jax.Array, sum_type: np.dtype[Any]) -> jax.Array:
    problem = call.problem
    if np.issubdtype(sum_type, np.integer):
        if isinstance(problem, Matmul):
            if not (lhs.dtype == rhs.dtype == np.int8 and sum_type == np.int32):
                return xla.contract(call, lhs, rhs, sum_type)
            depth = problem.depth(lhs.shape, rhs.shape)
            if isinstance(depth, int) and depth >= _SHORTEST_INT8_SUM:
                return xla.multiply(problem, lhs, rhs, preferred_element_type=sum_type)
        # In float64 the sums are exact. cuDNN has no convolution of integers.
        with jax.enable_x64(True):
            wide = _contract(call, lhs.astype(np.float64), rhs.astype(np.float64), np.dtype("f8"))
            return lax.round(wide).astype(np.int64).astype(sum_type)
    if lhs.dtype == rhs.dtype == call.out_dtype and _may_round_sums(call):
        sum_type = call.out_dtype
    if isinstance(problem, Matmul) or not _is_ordinary(problem):
        return xla.contract(call, lhs, rhs, sum_type)
    return xla.contract(call, lhs, rhs, sum_type, _convolve)


evaluate = functools.partial(xla.evaluate, contract=_contract)
