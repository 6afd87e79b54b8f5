"""From a caller's layout, stride, padding, dilation and groups to a canonical convolution."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from jax_xpu_dnn.core import arguments
from jax_xpu_dnn.core.permutations import inverse, permuted
from jax_xpu_dnn.core.types import Shape
from jax_xpu_dnn.operations.convolution import Convolution, Pass, dilated_extent

PerAxis = int | Sequence[int]
Padding = str | int | Sequence[int | Sequence[int]]

LAYOUTS = ("channels_last", "channels_first")


@dataclasses.dataclass(frozen=True)
class Layout:
    """The permutations that take a caller's arrays to channels-last."""

    activations: Shape
    weights: Shape

    @classmethod
    def named(cls, layout: str, rank: int) -> Layout:
        if arguments.choice("layout", layout, LAYOUTS) == "channels_last":
            return cls(tuple(range(rank)), tuple(range(rank)))
        return cls((0, *range(2, rank), 1), (*range(2, rank), 1, 0))


@dataclasses.dataclass(frozen=True)
class Layer:
    """A checked convolution or deconvolution; the latter's problem is a data gradient."""

    problem: Convolution
    layout: Layout
    output_shape: Shape  # In the caller's layout.


def _pairs(padding: Any, rank: int) -> list[tuple[int, int]]:
    pairs = []
    for entry in arguments.one_per_axis("padding", padding, rank):
        sides = entry if arguments.is_sequence(entry) else (entry, entry)
        if len(sides) != 2:
            raise ValueError(f"padding={padding!r} must have an int or a (low, high) pair per axis")
        pairs.append(
            (arguments.integer("padding", sides[0]), arguments.integer("padding", sides[1]))
        )
    return pairs


def _convolved(size: int, extent: int, stride: int, padding: Any) -> tuple[int, int]:
    """The output size and the low padding of one axis."""
    if padding == "same":
        output = -(-size // stride)
        return output, jax.core.max_dim((output - 1) * stride + extent - size, 0) // 2
    low, high = padding
    return (size + low + high - extent) // stride + 1, low


def _deconvolved(size: int, extent: int, stride: int, padding: Any) -> tuple[int, int]:
    if padding == "same":
        return size * stride, max(extent - stride, 0) // 2
    low, high = padding
    return (size - 1) * stride - low - high + extent, low


def _output_channels(x: Shape, w: Shape, groups: int, transposed: bool, shapes: str) -> int:
    """Checks the channels of canonical shapes."""
    channels, (per_group, features) = x[-1], w[-2:]
    if channels % groups:
        raise ValueError(f"groups={groups} must divide the {channels} channels of x: {shapes}")
    expected = features if transposed else per_group * groups
    if channels != expected:
        raise ValueError(
            f"x has {channels} channels, but with groups={groups} w takes {expected}: {shapes}"
        )
    if features % groups:
        raise ValueError(f"groups={groups} must divide the {features} output channels: {shapes}")
    return per_group * groups if transposed else features


def describe(
    input_shape: Sequence[int],
    weight_shape: Sequence[int],
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    groups: int,
    layout: str,
    output_padding: PerAxis = 0,
    *,
    transposed: bool = False,
) -> Layer:
    """Checks the arguments of a convolution, or of a deconvolution if `transposed`."""
    x = arguments.shape("input_shape", input_shape)
    w = arguments.shape("weight_shape", weight_shape)
    shapes = f"x has shape {x} and w {w} in layout {layout!r}"
    if len(x) != len(w) or len(x) < 2:
        raise ValueError(f"x and w must have the same rank, of at least 2: {shapes}")
    rank = len(x) - 2
    order = Layout.named(layout, len(x))
    x, w = permuted(x, order.activations), permuted(w, order.weights)
    groups = arguments.integer("groups", groups, 1)
    channels = _output_channels(x, w, groups, transposed, shapes)
    if 0 in w[:rank]:
        raise ValueError(f"the kernel must have at least one tap on each axis: {shapes}")

    strides = arguments.integers_per_axis("stride", stride, rank, 1)
    dilations = arguments.integers_per_axis("dilation", dilation, rank, 1)
    extra = arguments.integers_per_axis("output_padding", output_padding, rank, 0)
    same = (
        isinstance(padding, str)
        and arguments.choice("padding", padding, ("same", "valid")) == "same"
    )
    pads = ["same"] * rank if same else _pairs(0 if isinstance(padding, str) else padding, rank)

    sizes, lows = [], []
    for axis, extent in enumerate(dilated_extent(w[:rank], dilations)):
        size, low = (_deconvolved if transposed else _convolved)(
            x[axis + 1], extent, strides[axis], pads[axis]
        )
        size += extra[axis]
        if x[axis + 1] != 0 and size < 1:
            raise ValueError(
                f"with padding={padding!r} and dilation={dilation!r}, the output would have size "
                f"{size} on spatial axis {axis}, and it must be at least 1: {shapes}"
            )
        sizes.append(jax.core.max_dim(size, 0))
        lows.append(low)

    large, small = (tuple(sizes), x[1:-1]) if transposed else (x[1:-1], tuple(sizes))
    kind = Pass.DATA if transposed else Pass.FORWARD
    problem = Convolution(kind, large, w[:rank], small, strides, dilations, tuple(lows), groups)
    return Layer(problem, order, permuted((x[0], *sizes, channels), inverse(order.activations)))
