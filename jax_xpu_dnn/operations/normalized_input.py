"""A batch norm in two halves: its statistics, and a layer that applies it as it loads its input.

Only CUDA has kernels for them. Anywhere else a call runs `in_parts`, with the whole norm.
"""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jax_xpu_dnn.core.call import Call
from jax_xpu_dnn.core.factor import Factor
from jax_xpu_dnn.core.problem import Attributes, Inputs, Labels, Place, Problem, Run
from jax_xpu_dnn.core.types import Shape
from jax_xpu_dnn.operations.channel_norm import ChannelNorm
from jax_xpu_dnn.operations.convolution import Convolution, Pass
from jax_xpu_dnn.operations.tangent import Tangent


@dataclasses.dataclass(frozen=True)
class HalfOfNorm(Problem):
    """Its first inputs are the x, scale and bias of `norm`, which has no residual."""

    norm: ChannelNorm

    @abc.abstractmethod
    def in_parts(self, inputs: Inputs, out_dtype: np.dtype[Any], run: Run) -> list[jax.Array]:
        """The results, from operations that every backend has."""

    @property
    def takes_steps(self) -> bool:
        return False

    @property
    def joins_examples(self) -> bool:
        return self.norm.joins_examples

    def reference(self, call: Call, inputs: Inputs) -> list[jax.Array]:
        def in_lax(problem: Problem, inputs: Inputs, dtype: np.dtype[Any]) -> list[jax.Array]:
            first, *others = problem.reference(call, inputs)
            return [first.astype(dtype), *others]

        return self.in_parts(inputs, call.out_dtype, in_lax)

    def _whole(self, inputs: Inputs, run: Run) -> list[jax.Array]:
        return run(self.norm, (*inputs[:3], None), inputs[0].dtype)

    def _whole_tangents(
        self, inputs: Inputs, dots: Inputs, statistics: Sequence[jax.Array], run: Run
    ) -> list[jax.Array]:
        operands = (*inputs[:3], None, *dots[:3], None, *statistics)
        return run(Tangent(self.norm, (1, 2, 3)), operands, inputs[0].dtype)


@dataclasses.dataclass(frozen=True)
class NormStatistics(HalfOfNorm):
    """The norm's results after its first."""

    @property
    def name(self) -> str:
        return "batch_norm_statistics"

    def in_parts(self, inputs: Inputs, out_dtype: np.dtype[Any], run: Run) -> list[jax.Array]:
        return self._whole(inputs, run)[1:]

    def result_types(
        self, inputs: Inputs, out_dtype: np.dtype[Any]
    ) -> list[tuple[Shape, np.dtype[Any]]]:
        return self.norm.result_types(inputs, out_dtype)[1:]

    def labels(self, inputs: Inputs) -> tuple[Sequence[Labels], Sequence[Labels]]:
        of_inputs, of_results = self.norm.labels(inputs)
        return of_inputs[:3], of_results[1:]

    def mapped(self, axes: Sequence[int | None]) -> tuple[Problem, Sequence[Place]]:
        norm, places = self.norm.mapped(axes)
        return NormStatistics(norm), places[:3]

    def work(self, inputs: Inputs) -> int:
        return self.norm.work(inputs)

    def attributes(self, call: Call) -> Attributes:
        return self.norm.attributes(call)

    def tangents(
        self, call: Call, inputs: Inputs, dots: Inputs, results: Sequence[jax.Array], run: Run
    ) -> list[jax.Array | None]:
        return [*self._whole_tangents(inputs, dots, results, run)[1:]]

    def explained_shapes(self, inputs: Inputs) -> tuple[Shape, Shape]:
        return self.norm.explained_shapes(inputs)


@dataclasses.dataclass(frozen=True)
class NormalizedConvolution(HalfOfNorm):
    """The forward pass or the weight gradient of a `layer` whose x is the norm's result.

    The further inputs are the three `NormStatistics`, and the layer's second factor. As in a
    `Tangent`, the statistics only spare the kernel some work, and derivatives pass them by.
    """

    layer: Convolution

    @property
    def name(self) -> str:
        return f"normalized_{self.layer.name}"

    @property
    def gives_images(self) -> bool:
        return self.layer.gives_images

    def in_parts(self, inputs: Inputs, out_dtype: np.dtype[Any], run: Run) -> list[jax.Array]:
        return run(self.layer, _factors(self._whole(inputs, run)[0], inputs), out_dtype)

    def result_types(
        self, inputs: Inputs, out_dtype: np.dtype[Any]
    ) -> list[tuple[Shape, np.dtype[Any]]]:
        return self.layer.result_types(_factors(inputs[0], inputs), out_dtype)

    def labels(self, inputs: Inputs) -> tuple[Sequence[Labels], Sequence[Labels]]:
        """Only the axes of `vmap` can be split."""
        outer = range(self.norm.example_axes)
        *of_inputs, result = (
            (*outer, *[None] * (len(x.shape) - len(outer))) for x in (*inputs, inputs[0])
        )
        return of_inputs, [result]

    def mapped(self, axes: Sequence[int | None]) -> tuple[Problem, Sequence[Place]]:
        norm, places = self.norm.mapped(axes)
        layer, (_, second) = self.layer.mapped((0, axes[-1]))
        return NormalizedConvolution(norm, layer), (*places[:3], 0, 0, 0, second)

    def work(self, inputs: Inputs) -> int:
        return self.layer.work(_factors(inputs[0], inputs))

    def attributes(self, call: Call) -> Attributes:
        return {**self.norm.attributes(call), **self.layer.attributes(call)}

    def tangents(
        self, call: Call, inputs: Inputs, dots: Inputs, results: Sequence[jax.Array], run: Run
    ) -> list[jax.Array | None]:
        terms = []
        if any(dot is not None for dot in dots[:3]):
            dot = self._whole_tangents(inputs, dots, inputs[3:6], run)[0]
            terms += run(self.layer, _factors(dot, inputs), call.out_dtype)
        if dots[-1] is not None:
            terms += run(self, (*inputs[:-1], dots[-1]), call.out_dtype)
        return [sum(terms[1:], terms[0]) if terms else None]

    def cotangents(
        self, call: Call, inputs: Inputs, cts: Sequence[jax.Array], run: Run
    ) -> list[jax.Array | None]:
        """It is linear only in the second factor."""
        if self.norm.example_axes:  # The layer knows how to sum over the axes of `vmap`.
            factors = _factors(self._whole(inputs, run)[0], inputs)
            found = self.layer.cotangents(call, factors, cts, run)[1]
        else:
            other = Pass.WEIGHTS if self.layer.kind is Pass.FORWARD else Pass.FORWARD
            problem = NormalizedConvolution(self.norm, self.layer.as_pass(other))
            (found,) = run(problem, (*inputs[:-1], *cts), inputs[-1].dtype)
        return [*[None] * 6, found]

    def explained_shapes(self, inputs: Inputs) -> tuple[Shape, Shape]:
        return inputs[0].shape, inputs[-1].shape


def _factors(first: Any, inputs: Inputs) -> Inputs:
    return Factor(first), Factor(inputs[-1])
