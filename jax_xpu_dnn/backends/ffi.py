"""Lowering to our kernels: one custom call for a contraction and its epilogue.

Target names and attributes end up in exported programs: a change of meaning needs a new name.
`csrc/ffi/` decodes them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.interpreters import mlir

from jax_xpu_dnn.problem import Call, Matmul


def target_name(call: Call) -> str:
    return f"jax_xpu_dnn_{call.problem.name}"


def _integers(values: Sequence[int]) -> np.ndarray[Any, Any]:
    return np.array(values, np.int64)


def attributes(call: Call, result_rank: int) -> dict[str, Any]:
    """Everything that the handler cannot read from its buffers' shapes and types."""
    problem = call.problem
    index_strides: list[int] = []
    for step in call.steps:
        if step.name == "dropout":
            index_strides += [0] * (result_rank - len(step.index_strides)) + [*step.index_strides]
    common = {
        "steps": ",".join(step.name + ":quantized" * step.quantized for step in call.steps),
        "index_strides": _integers(index_strides),
        "zero_points": call.zero_points,
        "highest_precision": call.precision == lax.Precision.HIGHEST,
    }
    if isinstance(problem, Matmul):
        return common | {
            "lhs_labels": _integers(problem.lhs),
            "rhs_labels": _integers(problem.rhs),
            "result_labels": _integers(problem.result),
        }
    return common | {
        "stride": _integers(problem.stride),
        "dilation": _integers(problem.dilation),
        "padding": _integers(problem.padding),
        "groups": np.int64(problem.groups),
    }


def lower(ctx: mlir.LoweringRuleContext, operands: Sequence[Any], call: Call) -> Any:
    rule = jax.ffi.ffi_lowering(target_name(call))
    return rule(ctx, *operands, **attributes(call, ctx.avals_out[0].ndim))  # type: ignore[attr-defined]
