"""The derivative of an operation that has a backward kernel, but is not linear."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import numpy as np

from jax_xpu_dnn.core.call import Call
from jax_xpu_dnn.core.problem import Inputs, Labels, Place, Problem, Run, Unknown
from jax_xpu_dnn.core.types import Shape


class HasBackward(Problem):
    """An operation whose `tangents` run a `Tangent`, so that reverse mode reaches `backward`."""

    @abc.abstractmethod
    def backward(self, inputs: Inputs, cts: Sequence[jax.Array], run: Run) -> Inputs:
        """The cotangent of each input, in any float type."""


@dataclasses.dataclass(frozen=True)
class Tangent(Problem):
    """The inputs are those of `primal`, and then a tangent or None for each of them.

    It is linear in the tangents. Reverse mode transposes it into the backward kernel, and only
    forward mode ever evaluates it, in plain lax.
    """

    has_kernels: ClassVar[bool] = False

    primal: HasBackward

    @property
    def name(self) -> str:
        return "tangent"

    @property
    def takes_steps(self) -> bool:
        return False

    def result_types(
        self, inputs: Inputs, out_dtype: np.dtype[Any]
    ) -> list[tuple[Shape, np.dtype[Any]]]:
        return self.primal.result_types(_halves(inputs)[0], out_dtype)

    def labels(self, inputs: Inputs) -> tuple[Sequence[Labels], Sequence[Labels]]:
        of_inputs, of_results = self.primal.labels(_halves(inputs)[0])
        return [*of_inputs] * 2, of_results

    def mapped(self, axes: Sequence[int | None]) -> tuple[Problem, Sequence[Place]]:
        either = [dot if x is None else x for x, dot in zip(*_halves(axes), strict=True)]
        primal: Any
        primal, places = self.primal.mapped(either)
        return Tangent(primal), [*places] * 2

    def reference(self, call: Call, inputs: Inputs) -> list[jax.Array]:
        return self.primal.reference_tangents(call, *_halves(inputs))

    def work(self, inputs: Inputs) -> int:
        return 2 * self.primal.work(_halves(inputs)[0])

    def cotangents(
        self, call: Call, inputs: Inputs, cts: Sequence[jax.Array], run: Run
    ) -> list[jax.Array | None]:
        primals, dots = _halves(inputs)
        found = zip(dots, self.primal.backward(primals, cts, run), strict=True)
        wanted = [ct.astype(dot.dtype) if isinstance(dot, Unknown) else None for dot, ct in found]
        return [None] * len(primals) + wanted


def _halves(entries: Sequence[Any]) -> tuple[Inputs, Inputs]:
    middle = len(entries) // 2
    return tuple(entries[:middle]), tuple(entries[middle:])
