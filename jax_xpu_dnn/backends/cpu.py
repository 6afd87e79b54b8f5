"""The compiled CPU extension: loading it, its instruction set, and the work that suits it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_xpu_dnn import arguments
from jax_xpu_dnn.backends import ffi, loading
from jax_xpu_dnn.problem import BYTE_TYPES, Call, Matmul

ISAS = ("portable", "avx2", "avx512", "avx512_vnni", "avx512_bf16", "amx")

_MAX_ISA = os.environ.get("JAX_XPU_DNN_MAX_ISA") or ISAS[-1]

extension = loading.Extension(
    "CPU", "`pip install .` builds it", lambda module: {"cpu": module.registrations()}
)
if not extension.error and _MAX_ISA.lower() in ISAS:
    _allowed = ISAS[: ISAS.index(_MAX_ISA.lower()) + 1]
    extension().use_isa([isa for isa in extension().supported_isas() if isa in _allowed][-1])


def load_error() -> str | None:
    """Why the extension is unusable, if it is."""
    arguments.choice("JAX_XPU_DNN_MAX_ISA", _MAX_ISA, ISAS)
    return extension.error


def kernel_name(call: Call, operands: Sequence[Any]) -> str:
    """The kernel that runs a call on operands of these shapes and types, for people to read."""
    return f"{ffi.kernel_name(extension(), call, operands)} ({extension().current_isa()})"


def _fewest_for_matmul(problem: Matmul, lhs: Any, rhs: Any) -> int:
    if lhs.dtype in BYTE_TYPES or rhs.dtype in BYTE_TYPES:
        return 1 << 13
    is_f32 = lhs.dtype == rhs.dtype == np.float32
    is_transposed = any(label not in problem.result for label in problem.rhs[-1:])
    if (is_transposed or not is_f32) and rhs.size >= 1 << 18:
        return 0  # XLA would first copy it.
    return 1 << 23 if is_f32 else 1 << 21


def left_to_xla(call: Call, operands: Sequence[Any]) -> str | None:
    """Why "auto" prefers XLA, if it does.

    A small custom call costs more than it saves, above all inside a loop, which XLA can otherwise
    compile as a whole. The slower XLA is at a form, the fewer multiply-adds repay the call.
    """
    problem, (lhs, rhs) = call.problem, operands[:2]
    work = problem.multiply_adds(lhs.shape, rhs.shape)
    if not isinstance(problem, Matmul):
        has_bytes = lhs.dtype in BYTE_TYPES or rhs.dtype in BYTE_TYPES
        is_slow = problem.groups > 1 or has_bytes or lhs.size >= 1 << 11
        fewest = 1 << 10 if is_slow else 1 << 16
    elif problem.result and all(problem.result[-1] in own for own in (problem.lhs, problem.rhs)):
        return "the result's last axis is a batch axis, which our kernels do not vectorise"
    elif not problem.rhs and call.steps:  # As `accelerate` writes a normalization.
        fewest = 1 << 18
    elif problem.depth(lhs.shape, rhs.shape) == 1:
        return "it sums nothing, so XLA can fuse it with its neighbours"
    else:
        fewest = _fewest_for_matmul(problem, lhs, rhs)
    return f"{work} multiply-adds are too few for a custom call" if work < fewest else None
