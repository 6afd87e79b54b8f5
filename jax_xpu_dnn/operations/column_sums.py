"""Sums along neighbouring axes, such as over the pixels of each image."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jax_xpu_dnn.core.call import Call
from jax_xpu_dnn.core.problem import Attributes, Inputs, Labels, Place, Problem
from jax_xpu_dnn.core.types import Shape, accumulator_type


@dataclasses.dataclass(frozen=True)
class ColumnSums(Problem):
    """The sum of `x * y` along `axes`, over `divisor`. y is like x, or is None for 1."""

    axes: range
    divisor: int = 1

    @property
    def only_saves_time(self) -> bool:
        return True

    @property
    def name(self) -> str:
        return "column_sums"

    @property
    def takes_steps(self) -> bool:
        return False

    def _kept(self, per_axis: tuple[Any, ...]) -> tuple[Any, ...]:
        return per_axis[: self.axes.start] + per_axis[self.axes.stop :]

    def result_types(
        self, inputs: Inputs, out_dtype: np.dtype[Any]
    ) -> list[tuple[Shape, np.dtype[Any]]]:
        return [(self._kept(inputs[0].shape), out_dtype)]

    def labels(self, inputs: Inputs) -> tuple[Sequence[Labels], Sequence[Labels]]:
        labels = tuple(range(len(inputs[0].shape)))
        return [labels] * 2, [self._kept(labels)]

    def mapped(self, axes: Sequence[int | None]) -> tuple[Problem, Sequence[Place]]:
        return ColumnSums(range(self.axes.start + 1, self.axes.stop + 1), self.divisor), (0, 0)

    def reference(self, call: Call, inputs: Inputs) -> list[jax.Array]:
        x, y = jax.tree.map(lambda array: array.astype(accumulator_type(array.dtype)), inputs)
        sums = (x if y is None else x * y).sum(tuple(self.axes))
        return [sums if self.divisor == 1 else sums / float(self.divisor)]

    def work(self, inputs: Inputs) -> int:
        return math.prod(inputs[0].shape)

    def attributes(self, call: Call) -> Attributes:
        is_product = call.structure.num_leaves == 2
        axes = {"first_axis": self.axes.start, "axes": len(self.axes)}
        divisor = {} if self.divisor == 1 else {"divisor": self.divisor}
        return {**axes, "product": is_product, **divisor}
