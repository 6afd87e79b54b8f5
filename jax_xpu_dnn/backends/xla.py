"""Every call in plain lax operations: for any platform, and for portable export."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_xpu_dnn import epilogue
from jax_xpu_dnn.problem import (
    BYTE_TYPES,
    Call,
    Convolution,
    Matmul,
    Pass,
    Shape,
    accumulator_type,
    channels_last,
)

_LARGEST_INTEGER_PRODUCT = 510**2


def _windows(x: jax.Array, axis: int, starts: range, taps: range, holes: int) -> jax.Array:
    """Lays the windows along an axis side by side. Positions count `holes` to an element of `x`."""
    positions = np.add.outer(np.array(starts, object), np.array(taps, object)).ravel()
    size = x.shape[axis]
    is_real = (positions % holes == 0) & (positions >= 0) & (positions < size * holes)
    index = np.where(is_real, positions // holes, size).astype(np.int64)
    return jnp.take(x, index, axis, mode="fill", fill_value=0)


def _correlate(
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


def convolve(problem: Convolution, lhs: jax.Array, rhs: jax.Array, **options: Any) -> jax.Array:
    """The gradients name their axes as JAX's own do, since transposes would make them slower."""
    rank = len(problem.kernel_size)
    ones, numbers = (1,) * rank, channels_last(rank)
    images, weights = ((spec[1], spec[0], *spec[2:]) for spec in numbers[:2])
    options["sparse_axes"] = problem.sparse_axes
    if problem.kind is Pass.FORWARD:
        return _correlate(
            lhs,
            rhs,
            problem.output_size,
            stride=problem.stride,
            padding=problem.padding,
            input_dilation=ones,
            dilation=problem.dilation,
            numbers=numbers,
            feature_group_count=problem.groups,
            **options,
        )
    if problem.kind is Pass.DATA:
        *kernel, channels, features = rhs.shape
        w = rhs.reshape(*kernel, channels, problem.groups, -1).swapaxes(-2, -3)
        return _correlate(
            lhs,
            lax.rev(w.reshape(*kernel, -1, features // problem.groups), range(rank)),
            problem.input_size,
            stride=ones,
            padding=tuple(e - 1 - p for e, p in zip(problem.extent, problem.padding, strict=True)),
            input_dilation=problem.stride,
            dilation=problem.dilation,
            numbers=numbers._replace(rhs_spec=weights),
            feature_group_count=problem.groups,
            **options,
        )
    return _correlate(
        lhs,
        rhs,
        problem.kernel_size,
        stride=problem.dilation,
        padding=problem.padding,
        input_dilation=ones,
        dilation=problem.stride,
        numbers=lax.ConvDimensionNumbers(images, images, weights),
        batch_group_count=problem.groups,
        **options,
    )


def _over_outer_axes(
    function: Callable[[jax.Array, jax.Array], jax.Array], lhs: jax.Array, rhs: jax.Array, rank: int
) -> jax.Array:
    """Maps `function`, which takes arrays of `rank` axes, over the broadcast axes before those."""
    if lhs.ndim == rank:
        return function(lhs, rhs)
    inner = functools.partial(_over_outer_axes, function, rank=rank)
    if rhs.shape[0] == 1:
        return jax.vmap(inner, (0, None))(lhs, rhs[0])
    if lhs.shape[0] == 1:
        return jax.vmap(inner, (None, 0))(lhs[0], rhs)
    return jax.vmap(inner)(lhs, rhs)


def multiply(problem: Matmul, lhs: jax.Array, rhs: jax.Array, **options: Any) -> jax.Array:
    shared = [label for label in problem.lhs if label in problem.rhs]
    batch = [label for label in shared if label in problem.result]
    summed = [label for label in shared if label not in problem.result]

    def axes(labels: Sequence[int]) -> tuple[list[int], list[int]]:
        return [*map(problem.lhs.index, labels)], [*map(problem.rhs.index, labels)]

    product = lax.dot_general(lhs, rhs, (axes(summed), axes(batch)), **options)
    order = batch + [label for label in problem.lhs + problem.rhs if label not in shared]
    return product.transpose([order.index(label) for label in problem.result])


def contract(
    call: Call,
    lhs: jax.Array,
    rhs: jax.Array,
    sum_type: np.dtype[Any],
    convolve: Callable[..., jax.Array] = convolve,
) -> jax.Array:
    """The sums, before the epilogue."""
    problem = call.problem
    shape = problem.result_shape(lhs.shape, rhs.shape)
    if any(isinstance(size, int) and size == 0 for size in shape + lhs.shape + rhs.shape):
        return jnp.zeros(shape, sum_type)
    if lhs.dtype != rhs.dtype or lhs.dtype in BYTE_TYPES:
        lhs, rhs = lhs.astype(sum_type), rhs.astype(sum_type)
    options: dict[str, Any] = {"precision": call.precision, "preferred_element_type": sum_type}
    if isinstance(problem, Matmul):
        return multiply(problem, lhs, rhs, **options)
    convolve = functools.partial(convolve, problem, **options)
    return _over_outer_axes(convolve, lhs, rhs, problem.core_rank)


def _may_overflow(call: Call, lhs: Shape, rhs: Shape) -> bool:
    terms = call.problem.depth(lhs, rhs)
    return not isinstance(terms, int) or terms * _LARGEST_INTEGER_PRODUCT >= 2**31


def evaluate(
    call: Call,
    lhs: jax.Array,
    rhs: jax.Array,
    *others: jax.Array,
    contract: Callable[..., jax.Array] = contract,
) -> list[jax.Array]:
    """The primitive's results."""
    real_type = accumulator_type(lhs.dtype, rhs.dtype)
    integers = lhs.dtype in BYTE_TYPES and rhs.dtype in BYTE_TYPES
    wraps = integers and not call.steps and call.out_dtype == np.int32
    wide = integers and not wraps and _may_overflow(call, lhs.shape, rhs.shape)
    sum_type = np.dtype(np.int64 if wide else np.int32) if integers else real_type

    def centred(operand: jax.Array, index: int) -> jax.Array:
        if operand.dtype not in BYTE_TYPES or not call.zero_points:
            return operand
        return operand.astype(sum_type) - others[index].astype(sum_type)

    with jax.enable_x64(True) if wide else contextlib.nullcontext():
        sums = contract(call, centred(lhs, 0), centred(rhs, 1), sum_type)
        accumulator = sums.astype(real_type)
    result = sums
    if not wraps:
        v = epilogue.apply(call.steps, accumulator, others[call.first_step_operand - 2 :])
        result = epilogue.convert(v, call.out_dtype)
    return [result, accumulator] if call.keep_accumulator else [result]
