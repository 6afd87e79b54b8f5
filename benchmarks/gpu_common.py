"""What the GPU's tables share: operands, compiling many programs at once, and timing."""

from __future__ import annotations

import concurrent.futures
import functools
import importlib.metadata
import math
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from benchmarks import common, gpu_kernels
from models import timing

T = TypeVar("T")

_TRIAL_SECONDS = 0.01


def start_beside_torch() -> str:
    """Leaves PyTorch its share of the memory. Returns the card's name and the versions."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.5")
    common.torch().backends.cudnn.benchmark = True
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in common.PEERS)
    return f"{jax.devices('cuda')[0].device_kind}; {versions}"


def on_threads(function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    """For functions that compile. Within one process, XLA times one candidate kernel at a time."""
    with concurrent.futures.ThreadPoolExecutor(timing.cores()) as threads:
        return list(threads.map(function, items))


def to_jax(tensor: Any) -> jax.Array:
    common.torch().cuda.synchronize()
    return jax.dlpack.from_dlpack(tensor)


def normal(shape: Sequence[int], dtype: Any, seed: int = 0) -> Any:
    """A tensor of PyTorch, which draws it without compiling anything."""
    torch = common.torch()
    torch.cuda.manual_seed(seed)
    return torch.randn(shape, dtype=getattr(torch, np.dtype(dtype).name), device="cuda")


def check_agreement(what: str, ours: Any, theirs: Any) -> None:
    """Stops the run if the relative L2 distance is too large: a wrong result has no time."""
    torch = common.torch()
    a, b = (torch.from_dlpack(x) for x in (ours, theirs))
    error = ((a.float() - b.float().reshape(a.shape)).norm() / b.float().norm()).item()
    if not error <= (3e-3 if a.dtype in (torch.float32, torch.float16) else 2e-2):
        raise SystemExit(f"{what}: the results differ by {error:.1e} (relative L2)")


def _mean_time(run: timing.Run, calls: int) -> float:
    """Waiting for the GPU can take most of a millisecond, so all calls share one wait."""
    start = time.perf_counter()
    for _ in range(calls):
        results = run()
    jax.block_until_ready(results)
    common.torch().cuda.synchronize()
    return (time.perf_counter() - start) / calls


def _rough_time(run: timing.Run) -> float:
    _mean_time(run, 1)  # PyTorch chooses its kernels now.
    return _mean_time(run, math.ceil(_TRIAL_SECONDS / _mean_time(run, 1)))


def fastest(variants: Sequence[timing.Run]) -> timing.Run:
    return min(variants, key=_rough_time)


def measure(runs: Mapping[str, timing.Run], seconds: float) -> dict[str, float]:
    """The median time of a call. The runs take turns."""

    def turn(run: timing.Run, rough_time: float, length: float) -> list[float]:
        """The first queue does not count: it starts at the clock rate that another run left."""
        return [_mean_time(run, math.ceil(length / 2 / rough_time)) for _ in range(2)][1:]

    turns = {name: functools.partial(turn, run, _rough_time(run)) for name, run in runs.items()}
    return timing.take_turns(turns, seconds)


def kernel_seconds_beside_torch(runs: Mapping[str, timing.Run]) -> dict[str, float]:
    """JAX's profiler sees PyTorch's kernels too."""
    return gpu_kernels.seconds(runs, functools.partial(_mean_time, calls=1))
