"""A chain of steps by itself, in one pass over an array."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jax_xpu_dnn.core.call import Call
from jax_xpu_dnn.core.problem import Inputs, Labels, Place, Problem
from jax_xpu_dnn.core.types import Shape, accumulator_type


@dataclasses.dataclass(frozen=True)
class Elementwise(Problem):
    """Its one input is its result, so the steps do all the work."""

    of_images: bool = False  # The input is a channels-last batch of them.

    @property
    def gives_images(self) -> bool:
        return self.of_images

    @property
    def name(self) -> str:
        return "elementwise"

    def result_types(
        self, inputs: Inputs, out_dtype: np.dtype[Any]
    ) -> list[tuple[Shape, np.dtype[Any]]]:
        return [(inputs[0].shape, out_dtype)]

    def labels(self, inputs: Inputs) -> tuple[Sequence[Labels], Sequence[Labels]]:
        labels = [tuple(range(len(inputs[0].shape)))]
        return labels, labels

    def mapped(self, axes: Sequence[int | None]) -> tuple[Problem, Sequence[Place]]:
        return self, [0]

    def reference(self, call: Call, inputs: Inputs) -> list[jax.Array]:
        return [inputs[0].astype(accumulator_type(inputs[0].dtype))]

    def work(self, inputs: Inputs) -> int:
        return math.prod(inputs[0].shape)

    def beyond_limits(self, inputs: Inputs) -> str | None:
        return "its kernels have no float64" if inputs[0].dtype == np.float64 else None
