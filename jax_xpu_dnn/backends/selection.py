"""`select`: what runs a call. Lowering and `explain` both ask it."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jax_xpu_dnn.backends import cpu, cpu_choice, cuda, cuda_norms, cudnn, ffi, sycl
from jax_xpu_dnn.backends.xla import generic, on_cpu, on_cuda, tapwise
from jax_xpu_dnn.core.call import Call
from jax_xpu_dnn.core.factor import Factor
from jax_xpu_dnn.operations.weight_products.base import WeightProduct

PLATFORMS = ("cpu", "cuda", "oneapi")  # Each has its own lowering rule.


_keeps_kernels = jax.make_user_context(default_value=False)


def keeping_kernels_in_exports() -> contextlib.AbstractContextManager[None]:
    """Within this block, "auto" chooses for an export on the CPU as it does for any program. It
    takes symbolic sizes to be large."""
    return _keeps_kernels(True)  # type: ignore[no-any-return]


class Kernels(Protocol):
    """A module that stands for one compiled extension."""

    def load_error(self) -> str | None: ...

    def operations(self) -> list[str]: ...

    def plan(self, call: Call, operands: Sequence[Any]) -> ffi.Plan: ...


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
class Choice:
    """Either `kernels` or `in_lax` runs the call."""

    backend: str  # Never "auto".
    reason: str
    kernels: Kernels | None = None
    in_lax: Callable[..., list[jax.Array]] | None = None  # Takes the call and its operands.

    @property
    def has_kernel(self) -> bool:
        """Whether a kernel that was written for the whole operation runs it: ours, or cuDNN's."""
        return self.kernels is not None or self.in_lax is cudnn.evaluate

    def kernel_name(self, call: Call, operands: Sequence[Any]) -> str:
        """For people to read."""
        if self.kernels is not None:
            return self.kernels.plan(call, operands).kernel
        if self.in_lax is cudnn.evaluate:
            return "cuDNN's fused attention"
        if self.in_lax is tapwise.evaluate:
            return "lax.dot_general for each tap"
        stands_for = call.problem.as_lax(call)
        return "plain lax" if stands_for is None else f"lax.{stands_for[0]}"


def parts(operands: Sequence[Any], target: Target) -> int:
    """How many devices XLA may still split a call over.

    On an explicit mesh, what is sharded has become a `shard_map`, and the rest stays whole.
    """
    if target.devices > 1 and any(x.sharding.mesh.explicit_axes for x in operands):
        return 1
    return target.devices


def _obstacle(backend: str, call: Call, operands: Sequence[Any], target: Target) -> str | None:
    """Why a backend cannot run a call on a platform, if it cannot."""
    platform = target.platform
    kernels = KERNELS.get((backend, platform))
    if kernels is None:
        return f"it has no kernels for the platform {platform!r}"
    types = (call.out_dtype, *(x.dtype for x in operands))
    if kernels is not cpu and np.dtype(np.float64) in types:
        return "the GPU kernels have no float64; cast to float32, or use 'auto'"
    if reason := call.problem.beyond_limits(call.inputs(operands)) or kernels.load_error():
        return reason
    if call.problem.name not in kernels.operations():
        return f"it has no kernel for this operation on the platform {platform!r}"
    if kernels is sycl:
        return sycl.oversized_array(call, operands, platform, parts(operands, target))
    return None


_SLOW_EXPORT = (
    "jax.export writes this quantized model as portable StableHLO, which can run tens of times "
    "slower on a CPU than our kernels do. To keep its speed, use "
    "xdnn.freeze(fn, weights).save(path, *example_args). To silence this, export it under "
    "xdnn.use_backend('xla')."
)


def _has_integer_factors(call: Call, operands: Sequence[Any]) -> bool:
    factors = (x for x in call.inputs(operands) if isinstance(x, Factor))
    has_integers = any(not jnp.issubdtype(x.dtype, jnp.floating) for x in factors)
    return has_integers or isinstance(call.problem, WeightProduct)


def _left_to_xla(call: Call, operands: Sequence[Any], target: Target) -> str | None:
    if target.exporting:
        if target.platform == "cpu" and _has_integer_factors(call, operands):
            warnings.warn(_SLOW_EXPORT, stacklevel=1)
        return "an exported program must be portable"
    if any(jax.export.is_symbolic_dim(size) for x in operands for size in x.shape):
        return (
            None if _keeps_kernels.value and target.platform == "cpu" else "its sizes are not known"
        )
    if target.platform == "cuda" and isinstance(call.problem, cuda_norms.NORMS):
        return cuda_norms.left_to_xla(call, operands)
    if target.platform == "cuda":
        return cuda.left_to_xla(call.problem, call, operands)
    if target.devices > 1 and cpu_choice.is_partitioned_better(call.problem):
        return f"XLA partitions a {call.problem.name} over several devices better"
    if cpu_choice.is_too_long_for_xla(call.problem, call, call.inputs(operands)):
        return None
    return cpu_choice.left_to_xla(call, operands)


def _in_lax(call: Call, operands: Sequence[Any], target: Target, reason: str) -> Choice:
    form = {"cpu": on_cpu, "cuda": on_cuda}.get(target.platform, generic)
    if parts(operands, target) > 1 and tapwise.applies(call.problem, call, call.inputs(operands)):
        form = tapwise
    return Choice("xla", reason, in_lax=form.evaluate)


def _attention_on_cuda(call: Call, operands: Sequence[Any], target: Target) -> Choice:
    if target.exporting:
        return _in_lax(call, operands, target, "an exported program must be portable")
    if parts(operands, target) > 1:
        return _in_lax(call, operands, target, "XLA cannot partition cuDNN's attention")
    if reason := cudnn.obstacle(call, operands):
        return _in_lax(call, operands, target, reason)
    return Choice("xla", "cuDNN's kernels suit it", in_lax=cudnn.evaluate)


def select(call: Call, operands: Sequence[Any], target: Target) -> Choice:
    """Resolves `call.backend` from shapes and types alone, for a call `as_it_runs`.

    A named backend runs the call or raises, unless the call does not bind it, or would gather.
    """
    if _keeps_kernels.value and target.platform == "cpu":
        target = dataclasses.replace(target, exporting=False)
    if call.backend == "xla":
        return _in_lax(call, operands, target, "requested")
    if call.problem.joins_examples and parts(operands, target) > 1:
        return _in_lax(call, operands, target, "its sums may run over several devices")
    if (
        call.recognised
        and call.problem.only_saves_time
        and (target.exporting or target.devices > 1)
    ):
        return _in_lax(call, operands, target, "XLA exports and partitions it better")
    if call.backend != "auto":
        obstacle = _obstacle(call.backend, call, operands, target)
        if obstacle and not call.is_binding:
            return _in_lax(call, operands, target, obstacle)
        if obstacle:
            raise ValueError(f"backend={call.backend!r} cannot run {call.problem.name}: {obstacle}")
        return Choice(call.backend, "requested", KERNELS[call.backend, target.platform])
    if target.platform == "oneapi":
        return _in_lax(call, operands, target, "our kernels have not been measured on an Intel GPU")
    if target.platform == "cuda" and cudnn.serves(call):
        return _attention_on_cuda(call, operands, target)
    if target.platform == "cuda" and not target.exporting:
        cuda.warn_if_unusable()
    obstacle = _obstacle("native", call, operands, target)
    if reason := obstacle or _left_to_xla(call, operands, target):
        return _in_lax(call, operands, target, reason)
    return Choice("native", "our kernels suit it", KERNELS["native", target.platform])
