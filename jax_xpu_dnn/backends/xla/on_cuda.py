"""The "xla" backend's sums on an NVIDIA GPU, in the forms that XLA hands to cuDNN and cuBLAS."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jax_xpu_dnn.backends import xla_options
from jax_xpu_dnn.backends.xla import generic, short_gelu
from jax_xpu_dnn.core.call import Call
from jax_xpu_dnn.operations.convolution import Convolution, Pass, channels_last
from jax_xpu_dnn.operations.elementwise import Elementwise
from jax_xpu_dnn.operations.matmul import Matmul


def _transposed(
    linear: Callable[..., jax.Array], like: jax.Array, cotangent: jax.Array
) -> jax.Array:
    result: jax.Array = jax.linear_transpose(linear, like)(cotangent)[0]
    return result


# Some of XLA's int8 kernels count each term twice. It picks one of those for shorter sums, and for
# any sum if a flag stops it from comparing the results of the kernels that it tries.
_SHORTEST_INT8_SUM = 64
_UNCHECKED_LEVELS = {"0", "1", "2", "3"}

# XLA pads the channels of a convolution to a multiple of this, for the tensor cores.
CUDNN_CHANNELS = 8
# Patches with no more values and no longer sides make too thin a matmul. Our kernels fold them.
_SMALL_PATCH, _SHORT_SIDE = 64, 8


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
    if problem.sparse_axes or problem.is_strided_and_dilated:
        return False
    sizes = problem.input_size + problem.output_size + problem.padding + problem.kernel_size
    if any(map(jax.export.is_symbolic_dim, sizes)):
        return False
    axes = zip(_padding(problem), problem.extent, strict=True)
    return all(0 <= side < extent for sides, extent in axes for side in sides)


def _as_cudnn_takes_it(
    problem: Convolution, lhs: jax.Array, rhs: jax.Array, **options: Any
) -> jax.Array:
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


def has_large_patches(problem: Convolution, channels: int) -> bool:
    """Whether large windows lie side by side, with channels that cuDNN would have to pad."""
    if problem.kernel_size != problem.stride or problem.groups > 1 or not isinstance(channels, int):
        return False
    if not _is_ordinary(problem):
        return False
    taps = problem.kernel_size
    is_large = math.prod(taps) * channels > _SMALL_PATCH or max(taps, default=1) > _SHORT_SIDE
    return is_large and math.prod(taps) > 1 and channels % CUDNN_CHANNELS != 0


def _as_product_of_patches(
    problem: Convolution, lhs: jax.Array, rhs: jax.Array, **options: Any
) -> jax.Array:
    """A matmul whose rows are the windows."""
    taps, outputs = problem.kernel_size, problem.output_size
    axes = list(zip(problem.padding, outputs, taps, problem.input_size, strict=True))
    edges = [(0, 0, 0), *((low, m * k - n - low, 0) for low, m, k, n in axes), (0, 0, 0)]
    rank = len(taps)

    def patches(x: jax.Array) -> jax.Array:
        x = lax.pad(x, np.zeros((), x.dtype), edges)
        x = x.reshape(x.shape[0], *(size for _, m, k, _ in axes for size in (m, k)), x.shape[-1])
        order = 0, *range(1, 2 * rank, 2), *range(2, 2 * rank + 1, 2), 2 * rank + 1
        return x.transpose(order).reshape(x.shape[0] * math.prod(outputs), -1)

    def product(a: jax.Array, b: jax.Array, a_axis: int, b_axis: int) -> jax.Array:
        a, b = (x.reshape(-1, x.shape[-1]) for x in (a, b))
        numbers = ((a_axis,), (b_axis,)), ((), ())
        return lax.dot_general(a, b, numbers, options["precision"])

    shape = problem.result_shape(lhs.shape, rhs.shape)
    lhs, rhs = (x.astype(options["preferred_element_type"]) for x in (lhs, rhs))
    if problem.kind is Pass.DATA:
        return _transposed(patches, lax.full_like(lhs, 0, shape=shape), product(lhs, rhs, 1, 1))
    return product(patches(lhs), rhs, int(problem.kind is Pass.FORWARD), 0).reshape(shape)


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


def _in_float64(
    form: Callable[..., jax.Array], call: Call, lhs: jax.Array, rhs: jax.Array, sum_type: Any
) -> jax.Array:
    """Sums of integers, which are exact there."""
    with jax.enable_x64(True):
        lhs, rhs = lhs.astype(np.float64), rhs.astype(np.float64)
        wide = form(call.problem, call, lhs, rhs, np.dtype(np.float64))
        return lax.round(wide).astype(np.int64).astype(sum_type)


def _float_sum_type(call: Call, lhs: jax.Array, rhs: jax.Array, sum_type: Any) -> Any:
    is_narrow = lhs.dtype == rhs.dtype == call.out_dtype and _may_round_sums(call)
    return call.out_dtype if is_narrow else sum_type


def _multiply(
    problem: Matmul, call: Call, lhs: jax.Array, rhs: jax.Array, sum_type: np.dtype[Any]
) -> jax.Array:
    if not np.issubdtype(sum_type, np.integer):
        return problem.sums(call, lhs, rhs, _float_sum_type(call, lhs, rhs, sum_type))
    if not (lhs.dtype == rhs.dtype == np.int8 and sum_type == np.int32):
        return problem.sums(call, lhs, rhs, sum_type)
    depth = problem.depth(lhs.shape, rhs.shape)
    is_checked = not xla_options.values("xla_gpu_autotune_level") & _UNCHECKED_LEVELS
    if is_checked and isinstance(depth, int) and depth >= _SHORTEST_INT8_SUM:
        return problem.in_lax(lhs, rhs, preferred_element_type=sum_type)
    return _in_float64(_multiply, call, lhs, rhs, sum_type)


def _convolve(
    problem: Convolution, call: Call, lhs: jax.Array, rhs: jax.Array, sum_type: np.dtype[Any]
) -> jax.Array:
    if np.issubdtype(sum_type, np.integer):  # cuDNN has no convolution of integers.
        return _in_float64(_convolve, call, lhs, rhs, sum_type)
    sum_type = _float_sum_type(call, lhs, rhs, sum_type)
    if not _is_ordinary(problem):
        return problem.sums(call, lhs, rhs, sum_type)
    channels = problem.weights_shape(lhs.shape, rhs.shape)[-2]
    form = _as_product_of_patches if has_large_patches(problem, channels) else _as_cudnn_takes_it
    return problem.sums(call, lhs, rhs, sum_type, functools.partial(problem.over_outer_axes, form))


def _is_short_gelu(call: Call, operands: Sequence[jax.Array]) -> bool:
    names = [step.name for step in call.steps]
    is_narrow = all(x.itemsize == 2 for x in (call.out_dtype, *(x.dtype for x in operands)))
    is_alone = isinstance(call.problem, Elementwise) and len(names) == 1 and call.backend == "auto"
    return is_alone and is_narrow and names[0] in short_gelu.FORMULAS


def evaluate(call: Call, *operands: jax.Array) -> list[jax.Array]:
    if _is_short_gelu(call, operands):
        v, *others = (x.astype(np.float32) for x in operands)
        result = short_gelu.FORMULAS[call.steps[0].name](v, *others)
        return [result.astype(call.out_dtype), *call.kept_value(v, others)]
    return generic.evaluate(call, *operands, forms={Matmul: _multiply, Convolution: _convolve})
