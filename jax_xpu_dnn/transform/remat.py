"""Lets a `jax.checkpoint` policy, which knows lax's primitives, decide about ours."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from jax import lax

from jax_xpu_dnn.problem import Call, Convolution, Matmul, Pass
from jax_xpu_dnn.transform.contractions import is_ours


def _dot_params(problem: Matmul) -> dict[str, Any]:
    def axes(in_result: bool) -> tuple[tuple[int, ...], ...]:
        shared = [x for x in problem.lhs if x in problem.rhs and (x in problem.result) == in_result]
        return tuple(tuple(map(side.index, shared)) for side in (problem.lhs, problem.rhs))

    return {"dimension_numbers": (axes(in_result=False), axes(in_result=True))}


def _convolution_params(problem: Convolution) -> dict[str, Any]:
    """Those of the layer that the pass belongs to, channels-last."""
    rank = len(problem.kernel_size)
    activations = (0, rank + 1, *range(1, rank + 1))
    ones, transposed = (1,) * rank, problem.kind is Pass.DATA
    sizes = (problem.input_size, problem.output_size, problem.stride, problem.extent)
    return {
        "window_strides": ones if transposed else problem.stride,
        "lhs_dilation": problem.stride if transposed else ones,
        "rhs_dilation": problem.dilation,
        "padding": tuple(
            (low, (outputs - 1) * stride + extent - inputs - low)
            for low, inputs, outputs, stride, extent in zip(problem.padding, *sizes, strict=True)
        ),
        "dimension_numbers": lax.ConvDimensionNumbers(
            activations, (rank + 1, rank, *range(rank)), activations
        ),
        "feature_group_count": problem.groups,
        "batch_group_count": 1,
    }


@dataclasses.dataclass(frozen=True)
class Policy:
    """`original`, shown each of our primitives as the one of lax's that it stands for."""

    original: Callable[..., Any]

    def __call__(self, primitive: Any, *operands: Any, **params: Any) -> Any:
        if not is_ours(primitive):
            return self.original(primitive, *operands, **params)
        call = Call(**params)
        if isinstance(call.problem, Matmul):
            stock, own = lax.dot_general_p, _dot_params(call.problem)
        else:
            stock, own = lax.conv_general_dilated_p, _convolution_params(call.problem)
        return self.original(
            stock,
            *operands[:2],
            precision=(call.precision, call.precision),
            preferred_element_type=call.out_dtype,
            out_sharding=None,
            **own,
        )
