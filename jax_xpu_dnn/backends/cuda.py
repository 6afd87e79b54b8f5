"""The optional CUDA extension: loading it, what "auto" gives it, and its workspace."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from typing import Any, cast

import jax
import numpy as np
from jax.interpreters import mlir

from jax_xpu_dnn.backends import ffi, loading
from jax_xpu_dnn.core.call import Call
from jax_xpu_dnn.core.types import BYTE_TYPES
from jax_xpu_dnn.operations.convolution import Convolution, Pass

# Our kernels are faster than cuDNN's if one side of each group has at most the first count of
# channels, or both have at most the second: without groups, and with.
_NARROW_SIDE = 8
_NARROW_SIDES = (16, 32)

extension = loading.Extension(
    "CUDA",
    "with nvcc on the PATH, `pip install . -Ccmake.define.JAX_XPU_DNN_CUDA=ON` builds it",
    lambda module: {"CUDA": module.registrations()},
)


@functools.cache
def load_error() -> str | None:
    """Why the extension is unusable, if it is. A machine without a driver can still lower calls."""
    return extension.error or extension().device_error() or None


@functools.cache
def warn_if_unusable() -> None:
    """Warns once in a process."""
    if error := load_error():
        warnings.warn(f"jax_xpu_dnn leaves all work on this GPU to XLA: {error}", stacklevel=2)


def kernel_name(call: Call, operands: Sequence[Any]) -> str:
    """The kernel that runs a call on operands of these shapes and types, for people to read."""
    return ffi.kernel_name(extension(), call, operands)


def left_to_xla(call: Call, operands: Sequence[Any]) -> str | None:
    """Why XLA runs a call faster than our kernels, if it does."""
    if call.problem.operation == "matmul":
        return "XLA is faster at a matmul"
    problem, (lhs, rhs) = cast(Convolution, call.problem), operands[:2]
    if lhs.dtype in BYTE_TYPES and rhs.dtype in BYTE_TYPES:
        return None  # XLA has no integer convolution here, and would sum in float64.
    is_gradient = problem.kind is Pass.WEIGHTS
    *_, channels, width = problem.result_shape(lhs.shape, rhs.shape) if is_gradient else rhs.shape
    sides = channels, width // problem.groups
    if min(sides) > _NARROW_SIDE and max(sides) > _NARROW_SIDES[problem.groups > 1]:
        return "XLA is faster at a dense convolution"
    if not ffi.plan(extension(), call, operands)["tuned"]:
        return "none of our tuned kernels takes it"
    return None


def lower(ctx: mlir.LoweringRuleContext, operands: Sequence[Any], call: Call) -> Any:
    """A call that a command buffer can record: its scratch memory is one more result.

    That size belongs to this release and to these whole shapes, so an exported or partitioned
    program has the usual targets.
    """
    outputs: Any = ctx.avals_out
    attributes = ffi.attributes(call, outputs[0].ndim)
    size = ffi.plan(extension(), call, ctx.avals_in)["workspace"]
    ctx = ctx.replace(avals_out=[*outputs, jax.core.ShapedArray((size,), np.uint8)])
    rule = jax.ffi.ffi_lowering(f"jax_xpu_dnn_workspace_{call.problem.name}")
    return [*rule(ctx, *operands, **attributes)][:-1]
