"""The compiled CPU extension: loading it, and its instruction set."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from jax_xpu_dnn import arguments
from jax_xpu_dnn.backends import ffi, loading
from jax_xpu_dnn.problem import Call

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
