"""Calls with the arguments of lax's functions, for the drop-ins and the Flax layers.

lax itself checks the arguments and writes the equation; only the arithmetic is ours.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_xpu_dnn import compat
from jax_xpu_dnn.api import from_lax
from jax_xpu_dnn.api.layer_epilogue import NO_EPILOGUE, LayerEpilogue
from jax_xpu_dnn.backends import request
from jax_xpu_dnn.core import arguments
from jax_xpu_dnn.core.permutations import inverse, permuted
from jax_xpu_dnn.operations.convolution import channels_last, dilated_extent


def _run(
    stock: functools.partial[jax.Array], lhs: ArrayLike, rhs: ArrayLike, epilogue: LayerEpilogue
) -> jax.Array:
    """`stock(lhs, rhs)` and then `epilogue`, on our primitives if they can express it."""
    lhs, rhs = arguments.array("lhs", lhs), arguments.array("rhs", rhs)
    eqn = compat.last_equation(stock, lhs, rhs)
    # lax has filled in the default precision. An algorithm that is only a default is no demand.
    equation = from_lax.Equation.of(eqn, precision=stock.keywords.get("precision"))
    if reason := from_lax.why_lax_keeps(equation):
        request.require_fallback(reason)
        return epilogue.apply(stock(lhs, rhs))
    return from_lax.translate(equation, lhs, rhs, epilogue)


def multiply(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: Any,
    *,
    epilogue: LayerEpilogue = NO_EPILOGUE,
    **options: Any,
) -> jax.Array:
    """`lax.dot_general`, which takes the `options`, and then `epilogue`."""
    stock = functools.partial(lax.dot_general, dimension_numbers=dimension_numbers, **options)
    return _run(stock, lhs, rhs, epilogue)


def convolve(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: str | Sequence[Sequence[int]],
    *,
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    epilogue: LayerEpilogue = NO_EPILOGUE,
    **options: Any,
) -> jax.Array:
    """`lax.conv_general_dilated`, which takes the `options`, and then `epilogue`."""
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
        **options,
    )
    return _run(stock, lhs, rhs, epilogue)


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


def convolve_transposed(
    lhs: ArrayLike,
    rhs: ArrayLike,
    strides: Sequence[int],
    padding: str | Sequence[Sequence[int]],
    *,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    transpose_kernel: bool = False,
    use_consistent_padding: bool = False,
    feature_group_count: int = 1,
    **options: Any,
) -> jax.Array:
    """`lax.conv_transpose` with groups; `convolve` takes the `options`."""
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
        dimension_numbers = channels_last(rank)
    numbers = lax.conv_dimension_numbers(lhs.shape, rhs.shape, dimension_numbers)
    out_axis, _, *spatial = numbers.rhs_spec

    if isinstance(padding, str) or use_consistent_padding:
        if isinstance(padding, str):
            padding = arguments.choice("padding", padding, ("same", "valid"))
        extent = dilated_extent(permuted(rhs.shape, spatial), dilation)
        entries = arguments.one_per_axis("padding", padding, rank)
        padding = list(map(_transpose_padding, extent, strides, entries))
    if transpose_kernel:
        if rhs.shape[out_axis] % groups:
            raise ValueError(
                f"feature_group_count={groups} must divide the kernel's {rhs.shape[out_axis]} "
                "input channels"
            )
        order = from_lax.kernel_to_channels_last(numbers.rhs_spec)
        rhs = from_lax.transposed_kernel(rhs.transpose(order), groups).transpose(inverse(order))
    return convolve(
        lhs,
        rhs,
        (1,) * rank,
        padding,
        lhs_dilation=strides,
        rhs_dilation=dilation,
        dimension_numbers=numbers,
        feature_group_count=groups,
        **options,
    )
