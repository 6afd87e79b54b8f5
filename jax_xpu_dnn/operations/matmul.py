"""Matmul over labelled axes."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, ClassVar

import jax
from jax import lax

from jax_xpu_dnn.core.call import Contract, Labels
from jax_xpu_dnn.core.types import Shape


@dataclasses.dataclass(frozen=True)
class Matmul:
    """A contraction over labelled axes, as in `einsum`: each label is in at least two arrays.

    A label that the result lacks is summed, and an operand that lacks one is shared along it. So
    transposes, broadcasting and their gradients are all relabellings, and none moves any data.
    """

    operation: ClassVar[str] = "matmul"
    lax_primitive: ClassVar[Any] = lax.dot_general_p
    takes_steps: ClassVar[bool] = True
    gives_images: ClassVar[bool] = False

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
        return math.prod(n for label, n in self.sizes(lhs, rhs).items() if label not in self.result)

    def multiply_adds(self, lhs: Shape, rhs: Shape) -> int:
        return math.prod(self.sizes(lhs, rhs).values())

    def beyond_limits(self) -> None:
        return None

    def labels(self, rank: int) -> tuple[Labels, Labels, Labels]:
        return self.lhs, self.rhs, self.result

    def example_labels(self, lhs: Labels, rhs: Labels, result: Labels, *, may_sum: bool) -> Labels:
        """The result's first axis. A weight gradient sums over the first axis of both factors."""
        left, right, first = (
            tuple(label for label in labels if label is not None)[:1]
            for labels in (lhs, rhs, result)
        )
        return left if may_sum and left == right else first

    def mapped(self, lhs_axis: int | None, rhs_axis: int | None) -> tuple[Matmul, Labels]:
        """The new axis gets a label where it is, so that neither factor moves."""
        label = max(self.lhs + self.rhs, default=-1) + 1
        lhs, rhs = (
            labels if axis is None else (*labels[:axis], label, *labels[axis:])
            for labels, axis in ((self.lhs, lhs_axis), (self.rhs, rhs_axis))
        )
        return Matmul(lhs, rhs, (label, *self.result)), (lhs_axis, rhs_axis)

    def with_axes(self, array: int, order: Shape) -> Matmul:
        labels = [self.lhs, self.rhs, self.result]
        labels[array] = tuple(labels[array][axis] for axis in order)
        return Matmul(*labels)

    def cotangent(
        self, side: int, wanted: Any, ct: jax.Array, other: jax.Array, contract: Contract
    ) -> jax.Array:
        if side == 0:
            return contract(Matmul(self.result, self.rhs, self.lhs), ct, other, wanted.dtype)
        return contract(Matmul(self.lhs, self.result, self.rhs), other, ct, wanted.dtype)

    def reference(self, lhs: jax.Array, rhs: jax.Array, **options: Any) -> jax.Array:
        product = lax.dot_general(lhs, rhs, **self.lax_parameters(), **options)
        batch = [label for label in self.lhs if label in self.rhs and label in self.result]
        free = [x for x in self.lhs + self.rhs if (x in self.lhs) != (x in self.rhs)]
        return product.transpose([(batch + free).index(label) for label in self.result])

    def lax_parameters(self) -> dict[str, Any]:
        def axes(in_result: bool) -> tuple[Shape, ...]:
            shared = [x for x in self.lhs if x in self.rhs and (x in self.result) == in_result]
            return tuple(tuple(map(side.index, shared)) for side in (self.lhs, self.rhs))

        return {"dimension_numbers": (axes(in_result=False), axes(in_result=True))}

    def attributes(self) -> dict[str, Shape | int]:
        return {"lhs_labels": self.lhs, "rhs_labels": self.rhs, "result_labels": self.result}


def from_dimension_numbers(dimension_numbers: Any, lhs_rank: int, rhs_rank: int) -> Matmul:
    """The problem that `lax.dot_general` solves."""
    (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = (
        [[int(axis) for axis in axes] for axes in pair] for pair in dimension_numbers
    )
    shared = dict(zip(rhs_summed + rhs_batch, lhs_summed + lhs_batch, strict=True))
    lhs_labels = tuple(range(lhs_rank))
    rhs_labels = tuple(shared.get(axis, lhs_rank + axis) for axis in range(rhs_rank))
    free = [label for label in lhs_labels + rhs_labels if label not in shared.values()]
    return Matmul(lhs_labels, rhs_labels, (*lhs_batch, *free))
