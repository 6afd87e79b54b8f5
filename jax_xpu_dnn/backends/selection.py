"""The backend and the algorithms that users ask for, and what "auto" makes of them."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Sequence
from typing import Any, Protocol

import jax
import numpy as np

from jax_xpu_dnn import arguments
from jax_xpu_dnn.backends import cpu, cpu_choice, cuda, shifted_sums, sycl
from jax_xpu_dnn.problem import Call, Convolution, Matmul

BACKENDS = ("auto", "native", "xla", "sycl", "onednn")
PLATFORMS = ("cpu", "cuda", "oneapi")  # Each has its own lowering rule.
MAX_SPATIAL_AXES = 3
MAX_REACH = 1 << 40

_DEFAULT = os.environ.get("JAX_XPU_DNN_BACKEND") or "auto"
_requested = jax.make_user_context(default_value=None)
_DEFAULT_FAST_MATH = os.environ.get("JAX_XPU_DNN_FAST_MATH") or "0"
_fast_math = jax.make_user_context(default_value=None)


def use_backend(name: str) -> contextlib.AbstractContextManager[None]:
    """Selects the backend of the operations traced inside this `with` block.

    The choice is part of `jax.jit`'s cache key, and belongs to the calling thread.
    """
    return _requested(arguments.choice("backend", name, BACKENDS))  # type: ignore[no-any-return]


def requested_backend() -> str:
    name = _requested.value or arguments.choice("JAX_XPU_DNN_BACKEND", _DEFAULT, BACKENDS)
    if name in sycl.BACKENDS and (error := sycl.load_error()):
        raise RuntimeError(f"backend={name!r} cannot run: {error}")
    return name


def fast_math(enabled: bool = True) -> contextlib.AbstractContextManager[None]:
    """Allows Winograd's algorithm for the operations traced inside this `with` block.

    It speeds up many 3x3 layers on the CPU, but an output then takes rounding errors from values
    outside its window: sums that should be exactly zero, or equal, no longer are. The choice is
    part of `jax.jit`'s cache key, and belongs to the calling thread.
    """
    return _fast_math(arguments.flag("enabled", enabled))  # type: ignore[no-any-return]


def requested_fast_math() -> bool:
    if _fast_math.value is None:
        return arguments.switch("JAX_XPU_DNN_FAST_MATH", _DEFAULT_FAST_MATH)
    return bool(_fast_math.value)


def require_fallback(reason: str) -> None:
    """Called before work goes to plain lax, which a backend that was named must not hide."""
    backend = requested_backend()
    if backend not in ("auto", "xla"):
        raise ValueError(f"backend={backend!r} cannot run this operation: {reason}")


class Kernels(Protocol):
    """A module that stands for one compiled extension."""

    def load_error(self) -> str | None: ...

    def kernel_name(self, call: Call, operands: Sequence[Any]) -> str: ...


# By backend and platform.
KERNELS: dict[tuple[str, str], Kernels] = {
    ("native", "cpu"): cpu,
    ("native", "cuda"): cuda,
    ("native", "oneapi"): sycl,
    **{(name, platform): sycl for name in sycl.BACKENDS for platform in ("cpu", "oneapi")},
}


@dataclasses.dataclass(frozen=True)
class Target:
    """What a program is being compiled for."""

    platform: str
    devices: int = 1  # That XLA may partition it over.
    exporting: bool = False


@dataclasses.dataclass(frozen=True)
class Decision:
    backend: str  # Never "auto".
    reason: str


def beyond_limits(call: Call, operands: Sequence[Any]) -> str | None:
    """Why our kernels cannot run a call on any platform, if they cannot."""
    problem = call.problem
    if not isinstance(problem, Convolution):
        return None
    if (rank := len(problem.kernel_size)) > MAX_SPATIAL_AXES:
        return f"it has {rank} spatial axes, and the limit is {MAX_SPATIAL_AXES}"
    if (reach := max(problem.reach, default=0)) > MAX_REACH:
        return (
            f"stride={problem.stride}, dilation={problem.dilation} and the low padding "
            f"{problem.padding} reach position {reach}, and the limit is 2**40"
        )
    return None


def _obstacle(backend: str, call: Call, operands: Sequence[Any], platform: str) -> str | None:
    """Why a backend cannot run a call on a platform, if it cannot."""
    kernels = KERNELS.get((backend, platform))
    if kernels is None:
        return f"it has no kernels for the platform {platform!r}"
    types = (call.out_dtype, *(x.dtype for x in operands))
    if kernels is not cpu and np.dtype(np.float64) in types:
        return "the GPU kernels have no float64; cast to float32, or use 'auto'"
    return beyond_limits(call, operands) or kernels.load_error()


def _is_too_long_for_xla(call: Call, operands: Sequence[Any]) -> bool:
    """Whether XLA's sums on a CPU could miss the relative error of 1e-5 that we promise in f32.

    It adds the terms one after the other, and n of them can then be off by n * 2**-26.
    """
    problem, (lhs, rhs) = call.problem, operands[:2]
    longest = 640
    if isinstance(problem, Matmul):
        if set(problem.lhs) == set(problem.rhs):
            return False  # Inner products become a reduction, which it adds as a tree.
        if set(problem.lhs) & set(problem.rhs) & set(problem.result):
            longest = 1 << 14  # On a batch of thin products our kernels are several times slower.
    elif shifted_sums.suits(problem, lhs.shape, rhs.shape):
        return False  # So does this weight gradient.
    is_f32 = lhs.dtype == rhs.dtype == call.out_dtype == np.float32
    return is_f32 and problem.depth(lhs.shape, rhs.shape) > longest


def _left_to_xla(call: Call, operands: Sequence[Any], target: Target) -> str | None:
    if target.exporting:
        return "an exported program must be portable"
    if target.platform == "cuda":
        return cuda.left_to_xla(call, operands)
    if isinstance(call.problem, Matmul) and target.devices > 1:
        return "XLA partitions a matmul over several devices better"
    return None if _is_too_long_for_xla(call, operands) else cpu_choice.left_to_xla(call, operands)


def decide(call: Call, operands: Sequence[Any], target: Target) -> Decision:
    """Resolves `call.backend` from shapes and types alone. A named backend runs or raises."""
    if call.backend == "xla":
        return Decision("xla", "requested")
    if call.backend != "auto":
        if obstacle := _obstacle(call.backend, call, operands, target.platform):
            raise ValueError(f"backend={call.backend!r} cannot run {call.problem.name}: {obstacle}")
        return Decision(call.backend, "requested")
    if target.platform == "oneapi":
        return Decision("xla", "our kernels have not been measured on an Intel GPU")
    if target.platform == "cuda" and not target.exporting:
        cuda.warn_if_unusable()
    obstacle = _obstacle("native", call, operands, target.platform)
    reason = obstacle or _left_to_xla(call, operands, target)
    return Decision("xla", reason) if reason else Decision("native", "our kernels suit it")
