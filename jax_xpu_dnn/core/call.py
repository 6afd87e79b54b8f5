"""A call of a primitive: the problem that it solves, and all that is fused into it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol

import jax
import numpy as np
from jax import lax

from jax_xpu_dnn.core.epilogue import Step
from jax_xpu_dnn.core.precision import IN_F64, Level
from jax_xpu_dnn.core.types import BYTE_TYPES, Shape, accumulator_type

# A label for each axis of an array, as in `einsum`, or None for an axis that cannot be split.
Labels = tuple[int | None, ...]

# Binds a problem to two factors, for a result of a given type.
Contract = Callable[["Problem", jax.Array, jax.Array, np.dtype[Any]], jax.Array]


class Problem(Protocol):
    """An operation on two factors, with its geometry. Each module of `operations/` has one class.

    Batching, sharding, lowering and `explain` are written against this alone. A backend that has
    rules of its own for an operation keeps them in a table, by `operation`.
    """

    operation: ClassVar[str]
    lax_primitive: ClassVar[Any]  # The one that it stands for.

    @property
    def name(self) -> str:
        """Of its primitive and its FFI target."""

    @property
    def takes_steps(self) -> bool:
        """Whether the kernels can give it an epilogue."""

    @property
    def gives_images(self) -> bool:
        """Whether the result is a channels-last batch of images."""

    def result_shape(self, lhs: Shape, rhs: Shape) -> Shape: ...

    def depth(self, lhs: Shape, rhs: Shape) -> int:
        """The most terms in one sum."""

    def multiply_adds(self, lhs: Shape, rhs: Shape) -> int: ...

    def beyond_limits(self) -> str | None:
        """Why our kernels cannot run it on any platform, if they cannot."""

    def labels(self, rank: int) -> tuple[Labels, Labels, Labels]:
        """Of lhs, which has this rank, of rhs and of the result. Parts along a label that the
        result has are independent, and parts along any other add up."""

    def example_labels(self, lhs: Labels, rhs: Labels, result: Labels, *, may_sum: bool) -> Labels:
        """Where programs usually have their examples, among the labels of axes longer than 1."""

    def mapped(self, lhs_axis: int | None, rhs_axis: int | None) -> tuple[Problem, Labels]:
        """Under `vmap` over these axes: the problem, and where each factor must have that axis.

        The result has it first. A factor with no place for it stays as it is.
        """

    def with_axes(self, array: int, order: Shape) -> Problem | None:
        """The problem with lhs (0), rhs (1) or the result (2) transposed, if that is free."""

    def cotangent(
        self, side: int, wanted: Any, ct: jax.Array, other: jax.Array, contract: Contract
    ) -> jax.Array:
        """That of the factor on this side, whose type is `wanted`, given the `other` factor."""

    def reference(self, lhs: jax.Array, rhs: jax.Array, **options: Any) -> jax.Array:
        """The sums in plain lax, whose `precision` and `preferred_element_type` are the options."""

    def lax_parameters(self) -> dict[str, Any]:
        """Those of `lax_primitive` that describe the geometry."""

    def attributes(self) -> dict[str, Shape | int]:
        """The geometry as the FFI handler takes it. These end up in exported programs."""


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

    def widened(self, operands: Sequence[Any]) -> Call:
        """The call for a partial sum, which must not be rounded yet."""
        wide = accumulator_type(operands[0].dtype, operands[1].dtype)
        return dataclasses.replace(self, out_dtype=wide)
