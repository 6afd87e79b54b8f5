"""What the tables share: options, operands, the check of results and the hardware's ceilings."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import importlib.metadata
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.backend import backends

import jax_xpu_dnn as xdnn
from jax_xpu_dnn.backends import cpu, sycl
from models import timing

Row = TypeVar("Row")

DTYPES = {"f32": jnp.float32, "bf16": jnp.bfloat16}
PEERS = {"jax": "JAX", "torch": "PyTorch"}


class NoRows(SystemExit):
    """The filter leaves nothing of a table."""


def parser(description: str | None, *, peers: bool = True) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--rows", default="", metavar="REGEX", help="only rows whose name matches")
    result.add_argument("--backend", default="auto", help="our backend (default: auto)")
    result.add_argument("--seconds", type=float, default=1.0, help="for each row and contender")
    if peers:
        result.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    return result


def select(rows: Sequence[Row], pattern: str) -> list[Row]:
    chosen = [row for row in rows if re.search(pattern, row.name)]
    if not chosen:
        raise NoRows(f"--rows {pattern!r} matches none of {', '.join(r.name for r in rows)}")
    return chosen


def heading(title: str, options: argparse.Namespace) -> None:
    packages = dict.fromkeys(("jax", *getattr(options, "peers", ())))
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    if options.backend in sycl.BACKENDS:
        kernels = sycl.load_error() or f"{sycl.extension().devices()[0]}, arrays on {_device()}"
    else:
        kernels = cpu.load_error() or f"{cpu.extension().current_isa()} kernels"
    print(f"\n### {title}\n\n{timing.processor()}; {versions}; {options.backend}, {kernels}.\n")


def _device() -> Any:
    """An Intel GPU if JAX has the plugin for it, or else the processor."""
    return jax.devices("oneapi" if "oneapi" in backends() else "cpu")[0]


def on_device(array: Any) -> jax.Array:
    return jax.device_put(array, _device())


def normal(shape: Sequence[int], dtype: Any = jnp.float32, seed: int = 0) -> jax.Array:
    return on_device(np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype))


def compiled(function: Callable[..., Any], *operands: Any, backend: str = "auto") -> timing.Run:
    """A call of `function` on the operands, compiled ahead of time."""
    with xdnn.use_backend(backend):
        return functools.partial(jax.jit(function).lower(*operands).compile(), *operands)


@functools.cache
def torch() -> Any:
    """PyTorch, imported only where it is a peer."""
    module = importlib.import_module("torch")
    module.set_num_threads(timing.cores())
    return module


def to_torch(array: jax.Array) -> Any:
    if array.dtype == jnp.bfloat16:
        return to_torch(array.astype(jnp.float32)).bfloat16()
    return torch().from_numpy(np.array(array)).clone()  # The clone has PyTorch's alignment.


def to_numpy(array: Any) -> np.ndarray:
    is_tensor = hasattr(array, "detach")
    return array.detach().float().numpy() if is_tensor else np.asarray(array, np.float32)


def check_agreement(what: str, ours: Any, theirs: Any, tolerance: float) -> None:
    """Stops the run if the relative L2 distance is too large: a wrong result has no time."""
    ours, theirs = to_numpy(ours), to_numpy(theirs)
    error = np.linalg.norm(ours - theirs.reshape(ours.shape)) / np.linalg.norm(theirs)
    if not error <= tolerance:
        raise SystemExit(f"{what}: the results differ by {error:.1e} (relative L2)")


def tolerance(dtype: Any) -> float:
    return 1e-4 if dtype == jnp.float32 else 2e-2


@dataclasses.dataclass(frozen=True)
class Ceilings:
    """The best rates that this machine shows on one large job of each kind."""

    operations: float  # Per second, in a matmul.
    bytes: float  # Read and written per second.

    @classmethod
    def measure(cls, dtype: Any, options: argparse.Namespace) -> Ceilings:
        size = 1536 if timing.cores() <= 4 else 4096
        a = normal((size, size), dtype)
        buffer = [on_device(np.zeros(1 << 27, np.float32))]
        increment = jax.jit(lambda x: x + 1, donate_argnums=0)

        def stream() -> jax.Array:
            buffer[0] = increment(buffer[0])
            return buffer[0]

        products = {
            "jax": compiled(jnp.matmul, a, a),
            "ours": compiled(xdnn.matmul, a, a, backend=options.backend),
        }
        streams = {"jax": stream}
        if "torch" in options.peers:
            products["torch"] = functools.partial(torch().mm, to_torch(a), to_torch(a))
            streams["torch"] = functools.partial(torch().zeros(buffer[0].size).add_, 1)
        seconds = options.seconds / 3
        return cls(
            2 * size**3 / min(timing.measure(products, seconds).values()),
            2 * buffer[0].nbytes / min(timing.measure(streams, seconds).values()),
        )

    def floor(self, operations: float, moved_bytes: float) -> float:
        return max(operations / self.operations, moved_bytes / self.bytes)

    def __str__(self) -> str:
        return (
            f"The floor is the longer of the operations at {self.operations / 1e9:.0f} GFLOP/s "
            f"(a large matmul) and the bytes at {self.bytes / 1e9:.0f} GB/s (a pass over 512 MB)."
        )
