"""Replacements for three functions of `jax.lax`, with their arguments and results.

lax itself checks the arguments and gives the result's type; only the arithmetic is ours.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_xpu_dnn import arguments
from jax_xpu_dnn.backends import selection
from jax_xpu_dnn.ops import fusion
from jax_xpu_dnn.ops.geometry import inverse
from jax_xpu_dnn.problem import (
    BYTE_TYPES,
    FLOAT_TYPES,
    OPERAND_TYPES,
    Convolution,
    Matmul,
    Pass,
    Problem,
    Shape,
)

Contract = Callable[[Problem, jax.Array, jax.Array], jax.Array]


def why_lax_keeps(lhs: Any, rhs: Any, result: Any, precision: Any) -> str | None:
    """Why our primitives cannot express a lax operation on such arrays, if they cannot."""
    if isinstance(precision, (lax.DotAlgorithm, lax.DotAlgorithmPreset)) or (
        isinstance(precision, str) and precision in lax.DotAlgorithmPreset.__members__
    ):
        return f"precision={precision} names an algorithm of XLA's"
    for operand in (lhs, rhs):
        if operand.dtype not in OPERAND_TYPES:
            return f"the kernels take no {operand.dtype} operands"
    integers = lhs.dtype in BYTE_TYPES and rhs.dtype in BYTE_TYPES
    wraps = integers and jnp.issubdtype(result.dtype, jnp.integer) and result.dtype.itemsize <= 4
    if result.dtype not in FLOAT_TYPES and not wraps:
        return f"the kernels give no {result.dtype} result for {lhs.dtype} and {rhs.dtype}"
    return None


def _replace(
    stock: Callable[[jax.Array, jax.Array], jax.Array],
    ours: Callable[[Contract, jax.Array, jax.Array, Shape], jax.Array],
    lhs: ArrayLike,
    rhs: ArrayLike,
    precision: Any,
) -> jax.Array:
    """Computes `stock(lhs, rhs)` as `ours(contract, lhs, rhs, result_shape)` where that can be."""
    lhs, rhs = arguments.array("lhs", lhs), arguments.array("rhs", rhs)
    result = jax.eval_shape(stock, lhs, rhs)
    if reason := why_lax_keeps(lhs, rhs, result, precision):
        selection.require_fallback(reason)
        return stock(lhs, rhs)
    if result.dtype == np.float64:
        lhs, rhs = lhs.astype(result.dtype), rhs.astype(result.dtype)

    def contract(problem: Problem, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        # lax's integer results wrap, where our narrow ones would saturate.
        out_dtype = result.dtype if result.dtype in FLOAT_TYPES else np.int32
        factors = fusion.Factor(lhs), fusion.Factor(rhs)
        product: jax.Array = fusion.run(problem, *factors, out_dtype=out_dtype, precision=precision)
        return product.astype(result.dtype)

    return ours(contract, lhs, rhs, result.shape)


def dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: Any,
    precision: Any = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
) -> jax.Array:
    """`jax.lax.dot_general` on our kernels. No operand is transposed in memory."""
    stock = functools.partial(
        lax.dot_general,
        dimension_numbers=dimension_numbers,
        precision=precision,
        preferred_element_type=preferred_element_type,
        out_sharding=out_sharding,
    )

    def ours(contract: Contract, lhs: jax.Array, rhs: jax.Array, _: Shape) -> jax.Array:
        (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = (
            [[int(axis) for axis in axes] for axes in pair] for pair in dimension_numbers
        )
        shared = dict(zip(rhs_summed + rhs_batch, lhs_summed + lhs_batch, strict=True))
        lhs_labels = tuple(range(lhs.ndim))
        rhs_labels = tuple(shared.get(axis, lhs.ndim + axis) for axis in range(rhs.ndim))
        free = [label for label in lhs_labels + rhs_labels if label not in shared.values()]
        return contract(Matmul(lhs_labels, rhs_labels, (*lhs_batch, *free)), lhs, rhs)

    return _replace(stock, ours, lhs, rhs, precision)


def _dilated_input_convolution(
    contract: Contract, x: jax.Array, w: jax.Array, forward: Convolution, lhs_dilation: Shape
) -> jax.Array:
    """A convolution of an input with holes is a data gradient, which never visits them."""
    *kernel, per_group, features = w.shape
    groups = forward.groups
    w = lax.rev(w, range(len(kernel))).reshape(*kernel, per_group, groups, features // groups)
    w = w.swapaxes(-1, -3).reshape(*kernel, features // groups, groups * per_group)
    dense = (
        jax.core.max_dim((n - 1) * s + 1, 0)
        for n, s in zip(forward.output_size, forward.stride, strict=True)
    )
    problem = Convolution(
        Pass.DATA,
        input_size=tuple(dense),
        kernel_size=forward.kernel_size,
        output_size=forward.input_size,
        stride=lhs_dilation,
        dilation=forward.dilation,
        padding=tuple(e - 1 - low for e, low in zip(forward.extent, forward.padding, strict=True)),
        groups=groups,
    )
    y = contract(problem, x, w)
    strided = any(stride != 1 for stride in forward.stride)
    return lax.slice(y, (0,) * y.ndim, y.shape, (1, *forward.stride, 1)) if strided else y


def conv_general_dilated(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: str | Sequence[Sequence[int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: Any = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
) -> jax.Array:
    """`jax.lax.conv_general_dilated` on our kernels."""
    rank = max(np.ndim(lhs) - 2, 0)
    stride, holes, dilation = (
        arguments.integers_per_axis(name, 1 if value is None else value, rank, 1)
        for name, value in (
            ("window_strides", window_strides),
            ("lhs_dilation", lhs_dilation),
            ("rhs_dilation", rhs_dilation),
        )
    )
    feature_groups = arguments.integer("feature_group_count", feature_group_count, 1)
    batch_groups = arguments.integer("batch_group_count", batch_group_count, 1)
    stock = functools.partial(
        lax.conv_general_dilated,
        window_strides=stride,
        padding=padding,  # type: ignore[arg-type]
        lhs_dilation=holes,
        rhs_dilation=dilation,
        dimension_numbers=dimension_numbers,
        feature_group_count=feature_groups,
        batch_group_count=batch_groups,
        precision=precision,
        preferred_element_type=preferred_element_type,
        out_sharding=out_sharding,
    )

    def ours(contract: Contract, lhs: jax.Array, rhs: jax.Array, shape: Shape) -> jax.Array:
        x_spec, w_spec, y_spec = lax.conv_dimension_numbers(lhs.shape, rhs.shape, dimension_numbers)
        x = lhs.transpose(x_spec[0], *x_spec[2:], x_spec[1])
        w = rhs.transpose(*w_spec[2:], w_spec[1], w_spec[0])
        size, kernel = x.shape[1:-1], w.shape[:-2]
        if batch_groups > 1:
            batch, channels = x.shape[0] // batch_groups, x.shape[-1]
            x = jnp.moveaxis(x.reshape(batch_groups, batch, *size, channels), 0, -2)
            x = x.reshape(batch, *size, batch_groups * channels)
        pads: Any = padding
        if isinstance(padding, str):
            extent = [d * (k - 1) + 1 for k, d in zip(kernel, dilation, strict=True)]
            pads = lax.padtype_to_pads(size, extent, stride, padding)
        problem = Convolution(
            Pass.FORWARD,
            input_size=size,
            kernel_size=kernel,
            output_size=tuple(shape[axis] for axis in y_spec[2:]),
            stride=stride,
            dilation=dilation,
            padding=tuple(low if jax.export.is_symbolic_dim(low) else int(low) for low, _ in pads),
            groups=feature_groups * batch_groups,
        )
        if all(step == 1 for step in holes):
            y = contract(problem, x, w)
        else:
            y = _dilated_input_convolution(contract, x, w, problem, holes)
        return y.transpose(inverse((y_spec[0], *y_spec[2:], y_spec[1])))

    return _replace(stock, ours, lhs, rhs, precision)


def _transpose_padding(extent: int, stride: int, padding: Any) -> tuple[int, int]:
    """What lax puts around the dilated input, for the forward convolution's `padding`."""
    if not isinstance(padding, str):
        low, high = (extent - 1 - arguments.integer("padding", side) for side in padding)
        return low, high
    if padding == "valid":
        return extent - 1, max(extent, stride) - 1
    total = extent + stride - 2
    low = extent - 1 if stride >= extent else -(-total // 2)
    return low, total - low


def conv_transpose(
    lhs: ArrayLike,
    rhs: ArrayLike,
    strides: Sequence[int],
    padding: str | Sequence[Sequence[int]],
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    transpose_kernel: bool = False,
    precision: Any = None,
    preferred_element_type: DTypeLike | None = None,
    use_consistent_padding: bool = False,
    *,
    feature_group_count: int = 1,
) -> jax.Array:
    """`jax.lax.conv_transpose` on our kernels, and with groups.

    In the default layout the kernel is `[*K, C / groups, O]`, or, with `transpose_kernel`,
    `[*K, O / groups, C]`.
    """
    lhs, rhs = arguments.array("lhs", lhs), arguments.array("rhs", rhs)
    if lhs.ndim != rhs.ndim or lhs.ndim < 2:
        raise ValueError(
            f"lhs and rhs must have one rank, of at least 2, not shapes {lhs.shape} and {rhs.shape}"
        )
    rank = lhs.ndim - 2
    strides = arguments.integers_per_axis("strides", strides, rank, 1)
    dilation = arguments.integers_per_axis(
        "rhs_dilation", 1 if rhs_dilation is None else rhs_dilation, rank, 1
    )
    groups = arguments.integer("feature_group_count", feature_group_count, 1)
    if dimension_numbers is None:
        activations = (0, rank + 1, *range(1, rank + 1))
        dimension_numbers = lax.ConvDimensionNumbers(
            activations, (rank + 1, rank, *range(rank)), activations
        )
    numbers = lax.conv_dimension_numbers(lhs.shape, rhs.shape, dimension_numbers)
    out_axis, in_axis, *spatial = numbers.rhs_spec

    if isinstance(padding, str) or use_consistent_padding:
        if isinstance(padding, str):
            padding = arguments.choice("padding", padding, ("same", "valid"))
        padding = [
            _transpose_padding(dilation[i] * (rhs.shape[spatial[i]] - 1) + 1, strides[i], entry)
            for i, entry in enumerate(arguments.one_per_axis("padding", padding, rank))
        ]
    if transpose_kernel:
        w = jnp.moveaxis(lax.rev(rhs, spatial), (in_axis, out_axis), (0, 1))
        per_group, channels, *kernel = w.shape
        if channels % groups:
            raise ValueError(
                f"feature_group_count={groups} must divide the kernel's {channels} input channels"
            )
        w = w.reshape(per_group, groups, channels // groups, *kernel).swapaxes(0, 2)
        w = w.reshape(channels // groups, groups * per_group, *kernel)
        rhs = jnp.moveaxis(w, (0, 1), (in_axis, out_axis))
    return conv_general_dilated(
        lhs,
        rhs,
        (1,) * rank,
        padding,
        strides,
        dilation,
        numbers,
        groups,
        precision=precision,
        preferred_element_type=preferred_element_type,
    )
