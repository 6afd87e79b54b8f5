"""Layer norm and RMS norm, and their backward pass."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_xpu_dnn.core.call import Call
from jax_xpu_dnn.core.problem import Inputs, Labels, Place, Problem, Run, Unmapped
from jax_xpu_dnn.core.types import Shape, accumulator_type
from jax_xpu_dnn.operations.tangent import HasBackward, Tangent


@dataclasses.dataclass(frozen=True)
class Norm(HasBackward):
    """`(v - mean) / (sqrt(variance + epsilon) + epsilon_outside) * scale + bias`.

    The inputs are x, a residual or None, scale and bias, and v is x plus the residual in x's type.
    The statistics are over the last `axes` axes. Unless it is `centred`, the mean counts as 0.
    Scale and bias have one shape: that of x, but it may be 1 on any axis that is not normalised.
    """

    centred: bool
    axes: int
    epsilon: float
    epsilon_outside: float = 0.0
    has_residual: bool = False
    keep_sum: bool = False  # Adds v as a second result.

    @property
    def name(self) -> str:
        return "layer_norm" if self.centred else "rms_norm"

    def result_types(
        self, inputs: Inputs, out_dtype: np.dtype[Any]
    ) -> list[tuple[Shape, np.dtype[Any]]]:
        x = inputs[0]
        return [(x.shape, out_dtype)] + [(x.shape, x.dtype)] * self.keep_sum

    def labels(self, inputs: Inputs) -> tuple[Sequence[Labels], Sequence[Labels]]:
        labels = (*range(len(inputs[0].shape) - self.axes), *[None] * self.axes)
        return [labels] * 4, [labels] * (1 + self.keep_sum)

    def mapped(self, axes: Sequence[int | None]) -> tuple[Problem, Sequence[Place]]:
        parameters = Unmapped.SHARED if axes[2] is None and axes[3] is None else 0
        return self, (0, 0, parameters, parameters)

    def reference(self, call: Call, inputs: Inputs) -> list[jax.Array]:
        x, residual, scale, bias = inputs
        total = x if residual is None else x + residual
        real_type = accumulator_type(x.dtype, scale.dtype, bias.dtype)
        axes = tuple(range(-self.axes, 0))
        v = total.astype(real_type)
        if self.centred:
            v -= v.mean(axes, keepdims=True)
        squared = jnp.square(v).mean(axes, keepdims=True) + self.epsilon
        if self.epsilon_outside:
            v /= lax.sqrt(squared) + self.epsilon_outside
        else:
            v *= lax.rsqrt(squared)
        return [v * scale.astype(real_type) + bias.astype(real_type)] + [total] * self.keep_sum

    def work(self, inputs: Inputs) -> int:
        return math.prod(inputs[0].shape)

    def geometry(self) -> dict[str, Shape | int | float | bool]:
        return {"axes": self.axes, "epsilon": self.epsilon, "epsilon_outside": self.epsilon_outside}

    def attributes(self, call: Call) -> dict[str, Shape | int | float | bool]:
        return self.geometry() | {"residual": self.has_residual, "keep_sum": self.keep_sum}

    def tangents(
        self, call: Call, inputs: Inputs, dots: Inputs, results: Sequence[jax.Array], run: Run
    ) -> list[jax.Array | None]:
        (v, residual, *parameters), (v_dot, residual_dot, *parameter_dots) = inputs, dots
        if residual is not None:
            v = results[1] if self.keep_sum else v + residual
        if residual_dot is not None:
            v_dot = residual_dot if v_dot is None else v_dot + residual_dot
        tangent = Tangent(dataclasses.replace(self, has_residual=False, keep_sum=False))
        (dot,) = run(tangent, (v, None, *parameters, v_dot, None, *parameter_dots), call.out_dtype)
        return [dot, v_dot][: 1 + self.keep_sum]

    def backward(self, inputs: Inputs, cts: Sequence[jax.Array], run: Run) -> Inputs:
        x, _, scale, _ = inputs
        dx, dscale, dbias = run(NormBackward(self), (x, scale, cts[0]), x.dtype)
        return dx, None, dscale, dbias

    def beyond_limits(self, inputs: Inputs) -> str | None:
        if any(x is not None and x.dtype == np.float64 for x in inputs):
            return "its kernels have no float64; cast to float32, or use 'auto'"
        return None

    def after_sum(self, inputs: Inputs, a: Any, b: Any) -> tuple[Problem, Inputs] | None:
        if self.has_residual:
            return None
        return dataclasses.replace(self, has_residual=True, keep_sum=True), (a, b, *inputs[2:])

    def without_unused(self, used: Sequence[bool]) -> tuple[Problem, Sequence[bool]]:
        return dataclasses.replace(self, keep_sum=any(used[1:])), [True, *used[1:]]

    def explained_shapes(self, inputs: Inputs) -> tuple[Shape, Shape]:
        return inputs[0].shape, self.shown(inputs[2].shape)

    def shown(self, scale: Shape) -> Shape:
        """A scale's shape as users write it, without its leading 1s."""
        outer = len(scale) - self.axes
        return scale[next((axis for axis in range(outer) if scale[axis] != 1), outer) :]


@dataclasses.dataclass(frozen=True)
class NormBackward(Problem):
    """From x, scale and dy to dx, dscale and dbias. The last two are not rounded yet.

    The statistics are computed again, which costs little while a row is in the cache.
    """

    forward: Norm

    @property
    def name(self) -> str:
        return f"{self.forward.name}_backward"

    @property
    def axes(self) -> int:
        return self.forward.axes

    def result_types(
        self, inputs: Inputs, out_dtype: np.dtype[Any]
    ) -> list[tuple[Shape, np.dtype[Any]]]:
        real_type = accumulator_type(*(x.dtype for x in inputs))
        return [(inputs[0].shape, out_dtype)] + [(inputs[1].shape, real_type)] * 2

    def labels(self, inputs: Inputs) -> tuple[Sequence[Labels], Sequence[Labels]]:
        labels = self.forward.labels(inputs)[0][:3]
        return labels, labels

    def mapped(self, axes: Sequence[int | None]) -> tuple[Problem, Sequence[Place]]:
        return self, (0, 0, 0)  # The scale too, since each example has its own dscale.

    def reference(self, call: Call, inputs: Inputs) -> list[jax.Array]:
        real_type = accumulator_type(*(x.dtype for x in inputs))
        x, scale, dy = (array.astype(real_type) for array in inputs)

        def forward(x: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
            return self.forward.reference(call, (x, None, scale, bias))[0]

        return list(jax.vjp(forward, x, scale, jnp.zeros_like(scale))[1](dy))

    def work(self, inputs: Inputs) -> int:
        return 2 * self.forward.work(inputs)

    def attributes(self, call: Call) -> dict[str, Shape | int | float | bool]:
        return self.forward.geometry()

    def beyond_limits(self, inputs: Inputs) -> str | None:
        return self.forward.beyond_limits(inputs)

    def explained_shapes(self, inputs: Inputs) -> tuple[Shape, Shape]:
        return inputs[0].shape, self.forward.shown(inputs[1].shape)
