"""Canonical descriptions of the four contractions: what every public function is reduced to."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_xpu_dnn.epilogue import Step
from jax_xpu_dnn.precision import IN_F64, Level

Shape = tuple[int, ...]

FLOAT_TYPES = tuple(map(np.dtype, (jnp.float32, jnp.bfloat16, jnp.float16, jnp.float64)))
BYTE_TYPES = (np.dtype(np.int8), np.dtype(np.uint8))
OPERAND_TYPES = FLOAT_TYPES + BYTE_TYPES


class Pass(enum.Enum):
    """Which of a convolution's three arrays is computed from the other two."""

    FORWARD = "convolution"  # (x, w) -> y
    DATA = "convolution_backward_data"  # (y, w) -> x
    WEIGHTS = "convolution_backward_weights"  # (x, y) -> w


@dataclasses.dataclass(frozen=True)
class Convolution:
    """One pass of `y[n, p, o] = sum(x[n, p * stride + t * dilation - padding, c] * w[t, c, o])`.

    The arrays are x `[*B, N, *input_size, C]`, w `[*B, *kernel_size, C / groups, O]` and
    y `[*B, N, *output_size, O]`. The outer axes B come from `vmap`; an operand that is shared along
    one has size 1 there. `padding` is the low side's: the high side follows from the sizes.
    """

    kind: Pass
    input_size: Shape
    kernel_size: Shape
    output_size: Shape
    stride: Shape
    dilation: Shape
    padding: Shape
    groups: int

    @property
    def name(self) -> str:
        return self.kind.value

    @property
    def core_rank(self) -> int:
        """The rank of each array without its outer axes."""
        return len(self.kernel_size) + 2

    @property
    def extent(self) -> Shape:
        """The dilated kernel's size."""
        return tuple(d * (k - 1) + 1 for k, d in zip(self.kernel_size, self.dilation, strict=True))

    @property
    def reach(self) -> Shape:
        """On each axis, the farthest that strides, taps or padding go, symbolic sizes aside."""
        return tuple(
            max(abs(n) for n in (s * m, d * k, s, low) if isinstance(n, int))
            for m, k, s, d, low in zip(
                self.output_size,
                self.kernel_size,
                self.stride,
                self.dilation,
                self.padding,
                strict=True,
            )
        )

    @property
    def sparse_axes(self) -> tuple[int, ...]:
        """The axes on which padding or holes, if written out, would dwarf the arrays."""
        axes = zip(self.reach, self.input_size, self.output_size, self.kernel_size, strict=True)
        return tuple(
            axis
            for axis, (reach, n, m, k) in enumerate(axes)
            if isinstance(pairs := (n + m) * k, int) and reach > 8 * pairs + 64
        )

    @property
    def is_strided_and_dilated(self) -> bool:
        """For the data gradient of such a layer, XLA needs the stride's holes written out."""
        return max(self.stride, default=1) > 1 and max(self.dilation, default=1) > 1

    def as_pass(self, kind: Pass) -> Convolution:
        return dataclasses.replace(self, kind=kind)

    def result_shape(self, lhs: Shape, rhs: Shape) -> Shape:
        rank = self.core_rank
        outer = jnp.broadcast_shapes(lhs[:-rank], rhs[:-rank])
        if self.kind is Pass.FORWARD:
            return (*outer, lhs[-rank], *self.output_size, rhs[-1])
        if self.kind is Pass.DATA:
            return (*outer, lhs[-rank], *self.input_size, rhs[-2] * self.groups)
        return (*outer, *self.kernel_size, lhs[-1] // self.groups, rhs[-1])

    def depth(self, lhs: Shape, rhs: Shape) -> int:
        """The most terms in a sum."""
        if self.kind is Pass.WEIGHTS:
            return math.prod(rhs[-self.core_rank : -1])
        return math.prod(self.kernel_size) * (lhs[-1] // self.groups)

    def weights_shape(self, lhs: Shape, rhs: Shape) -> Shape:
        return self.result_shape(lhs, rhs) if self.kind is Pass.WEIGHTS else rhs

    def multiply_adds(self, lhs: Shape, rhs: Shape) -> int:
        """Counts taps that fall on padding too."""
        result = self.result_shape(lhs, rhs)
        x, y = {Pass.FORWARD: (lhs, result), Pass.DATA: (result, lhs)}.get(self.kind, (lhs, rhs))
        rank = self.core_rank
        outputs = math.prod(result[:-rank]) * math.prod(y[-rank:])
        return outputs * math.prod(self.kernel_size) * (x[-1] // self.groups)


@dataclasses.dataclass(frozen=True)
class Matmul:
    """A contraction over labelled axes, as in `einsum`: each label is in at least two arrays.

    A label that the result lacks is summed, and an operand that lacks one is shared along it. So
    transposes, broadcasting and their gradients are all relabellings, and none moves any data.
    """

    lhs: Shape
    rhs: Shape
    result: Shape

    @property
    def name(self) -> str:
        return "matmul"

    def sizes(self, lhs: Shape, rhs: Shape) -> dict[int, int]:
        """The length of each labelled axis."""
        return dict(zip(self.lhs + self.rhs, lhs + rhs, strict=True))

    def result_shape(self, lhs: Shape, rhs: Shape) -> Shape:
        sizes = self.sizes(lhs, rhs)
        return tuple(sizes[label] for label in self.result)

    def depth(self, lhs: Shape, rhs: Shape) -> int:
        """The number of terms in each sum."""
        return math.prod(n for label, n in self.sizes(lhs, rhs).items() if label not in self.result)

    def multiply_adds(self, lhs: Shape, rhs: Shape) -> int:
        return math.prod(self.sizes(lhs, rhs).values())


Problem = Convolution | Matmul


@dataclasses.dataclass(frozen=True)
class Call:
    """A primitive's parameters. The bilinear primitives have only the first five.

    The operands are `lhs, rhs`; then, if `zero_points`, an int32 array for each, of its rank and
    constant over every sum; then the operands of `steps` in order, of the result's rank. All but
    the first two broadcast along axes of size 1.
    """

    problem: Problem
    out_dtype: np.dtype[Any]
    backend: str
    precision: Level  # No backend sees `IN_F64`: see `as_it_runs`.
    fast_math: bool = False
    steps: tuple[Step, ...] = ()
    zero_points: bool = False
    keep_accumulator: bool = False  # Adds a second result: the sums before the epilogue.

    @property
    def is_fused(self) -> bool:
        return bool(self.steps) or self.zero_points or self.keep_accumulator

    @property
    def first_step_operand(self) -> int:
        return 4 if self.zero_points else 2

    def as_it_runs(self, operands: Sequence[Any]) -> tuple[Call, list[Any]]:
        """The call and operand types that a backend gets. For sums in f64, float factors widen."""
        if self.precision is not IN_F64:
            return self, list(operands)
        factors = [
            x if x.dtype in BYTE_TYPES else x.update(dtype=np.dtype(np.float64))
            for x in operands[:2]
        ]
        return dataclasses.replace(self, precision=lax.Precision.HIGHEST), [*factors, *operands[2:]]


def channels_last(rank: int) -> lax.ConvDimensionNumbers:
    """The canonical layout in lax's terms, for `rank` spatial axes."""
    activations = (0, rank + 1, *range(1, rank + 1))
    return lax.ConvDimensionNumbers(activations, (rank + 1, rank, *range(rank)), activations)


def accumulator_type(*dtypes: np.dtype[Any]) -> np.dtype[Any]:
    """The float type of the epilogue, for operands of these types."""
    return np.dtype(np.float64 if np.dtype(np.float64) in dtypes else np.float32)
