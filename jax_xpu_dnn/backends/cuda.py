"""The optional CUDA extension: loading it, what "auto" gives it, and its workspace."""

from __future__ import annotations

import dataclasses
import functools
import math
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir

from jax_xpu_dnn.backends import ffi, loading
from jax_xpu_dnn.backends.xla import on_cuda
from jax_xpu_dnn.core.call import Call, Kept
from jax_xpu_dnn.core.factor import Format
from jax_xpu_dnn.core.problem import Problem
from jax_xpu_dnn.operations.convolution import Convolution
from jax_xpu_dnn.operations.normalized_input import HalfOfNorm

# Our kernels are faster than cuDNN's if one side of each group has at most the first count of
# channels, or both have at most the second, or the third where cuDNN is slower: with groups, and
# with channels that it has to pad.
_NARROW_SIDE, _NARROW_SIDES, _AWKWARD_SIDES = 8, 16, 32

# A layer gains by applying the norm before it only if x is so large that the norm would have to
# read it from memory twice.
_FEWEST_NORMALIZED = 3 << 24

extension = loading.Extension(
    "CUDA",
    "with nvcc on the PATH, `pip install . -Ccmake.define.JAX_XPU_DNN_CUDA=ON` builds it",
    lambda module: {"CUDA": module.registrations()},
)


def _own_gpus() -> list[int]:
    """CUDA's numbers for the GPUs that JAX uses in this process."""
    try:
        return [device.local_hardware_id for device in jax.local_devices(backend="cuda")]
    except RuntimeError:
        return []


@functools.cache
def load_error() -> str | None:
    """Why the extension is unusable, if it is. A machine without a driver can still lower calls."""
    return extension.error or extension().device_error(_own_gpus()) or None


@functools.cache
def warn_if_unusable() -> None:
    """Warns once in a process."""
    if error := load_error():
        warnings.warn(f"jax_xpu_dnn leaves all work on this GPU to XLA: {error}", stacklevel=2)


def operations() -> list[str]:
    """The names of those that it has kernels for."""
    return list(extension().operations())


def plan(call: Call, operands: Sequence[Any]) -> ffi.Plan:
    if call.kept:  # The kernels keep only the accumulator, and lowering has XLA take it further.
        call = dataclasses.replace(call, kept=Kept(0, call.real_type(operands)))
    return ffi.plan(extension(), call, operands)


@functools.singledispatch
def left_to_xla(problem: Problem, call: Call, operands: Sequence[Any]) -> str | None:
    """Why XLA runs a call faster than our kernels, if it does."""
    return f"XLA is faster at a {problem.name}"


@left_to_xla.register(Convolution)
def _layer_left_to_xla(problem: Convolution, call: Call, operands: Sequence[Any]) -> str | None:
    lhs, rhs = call.inputs(operands)
    if lhs.format is rhs.format is Format.BYTES:
        return None  # XLA has no integer convolution here, and would sum in float64.
    *_, channels, width = problem.weights_shape(lhs.shape, rhs.shape)
    if on_cuda.has_large_patches(problem, channels):
        return "XLA is faster at a product of patches"
    sides = channels, width // problem.groups
    is_awkward = problem.groups > 1 or any(side % on_cuda.CUDNN_CHANNELS for side in sides)
    if min(sides) > _NARROW_SIDE and max(sides) > (_AWKWARD_SIDES if is_awkward else _NARROW_SIDES):
        return "XLA is faster at a dense convolution"
    return None if plan(call, operands).tuned else "none of our tuned kernels takes it"


@left_to_xla.register(HalfOfNorm)
def _half_left_to_xla(problem: HalfOfNorm, call: Call, operands: Sequence[Any]) -> str | None:
    if problem.norm.example_axes or not plan(call, operands).tuned:
        return "none of our tuned kernels takes it"
    if math.prod(operands[0].shape) < _FEWEST_NORMALIZED:
        return "the whole norm is as fast"
    return None


def lower(ctx: mlir.LoweringRuleContext, operands: Sequence[Any], call: Call) -> Any:
    """A call that a command buffer can record: its scratch memory is one more result.

    That size belongs to this release and to these whole shapes, so an exported or partitioned
    program has the usual targets.
    """
    workspace = jax.core.ShapedArray((plan(call, ctx.avals_in).workspace,), np.uint8)
    ctx = ctx.replace(avals_out=[*ctx.avals_out, workspace])
    target = f"{ffi.TARGET_PREFIX}workspace_{call.problem.name}"
    return [*ffi.lower(ctx, operands, call, target=target)][:-1]
