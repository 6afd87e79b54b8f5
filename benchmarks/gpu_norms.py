"""The norms on an NVIDIA GPU, beside stock JAX and a copy.

The times are those of the GPU's kernels, from JAX's profiler. A row of batch norm or group norm
times both passes together. "Once" is our bytes per second as a share of a copy's, with each pass's
operands and results counted once. Such a norm must read x again if the chip cannot hold it. "Both
walks" counts those reads too, so it exceeds 100% where the chip saves them.
"""

from __future__ import annotations

import argparse
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import common, gpu_common, gpu_kernels
from benchmarks.norm_cases import ChannelNorm, RowNorm
from models import timing


class _ImageNorm(ChannelNorm):
    def stock(self, x: jax.Array, scale: jax.Array, bias: jax.Array, residual: Any = None) -> Any:
        """A batch norm as Flax writes it. On a GPU, XLA is slower at one with groups of 1."""
        if self.groups:
            return super().stock(x, scale, bias, residual)
        v = x.astype(jnp.float32)
        mean = v.mean((0, 1, 2))
        variance = jnp.maximum((v * v).mean((0, 1, 2)) - mean * mean, 0)
        y = ((x - mean) * (jax.lax.rsqrt(variance + 1e-5) * scale) + bias).astype(x.dtype)
        y = y if residual is None else y + residual
        return getattr(jax.nn, self.activation)(y) if self.activation else y


def _cases() -> Iterator[RowNorm | ChannelNorm]:
    def images(batch: int, side: int, channels: int, *fused: object) -> ChannelNorm:
        return _ImageNorm("bf16", (batch, side, side, channels), *fused)

    yield images(64, 112, 96, "relu6")
    yield images(64, 112, 16)
    yield images(64, 56, 144, "silu")
    yield images(64, 56, 256, "relu", True)
    yield images(64, 28, 128, "relu")
    yield images(64, 14, 576, "relu6")
    yield images(64, 7, 160)
    yield images(64, 7, 2048, "relu", True)
    yield images(32, 64, 128, "silu", False, 32)
    yield images(32, 16, 256, "silu", False, 32)
    yield _ImageNorm("f32", (64, 56, 56, 128), "relu")
    for backward in False, True:
        yield RowNorm("bf16", 1 << 19, 96, backward)
        yield RowNorm("bf16", 12544, 384, backward)
        yield RowNorm("bf16", 1 << 16, 768, backward)
        yield RowNorm("bf16", 1 << 14, 4096, backward, centred=False)
        yield RowNorm("f32", 1 << 15, 1024, backward)
    yield RowNorm("bf16", 1 << 16, 768, residual=True)


def _prepare(case: RowNorm | ChannelNorm, backend: str) -> tuple[timing.Run, timing.Run, int, int]:
    """Our run, JAX's, the bytes of operands and results, and those that a second walk reads."""
    operands = jax.device_put(case.operands(), jax.devices()[0])
    ours = common.compiled(case.in_jax(case.ours), *operands, backend=backend)
    stock = common.compiled(case.in_jax(case.stock), *operands)
    results = jax.tree.leaves(ours())
    first_rows = (
        result.reshape(-1)[: 1 << 16] for result in (results[0], jax.tree.leaves(stock())[0])
    )
    common.check_agreement(case.name, *first_rows, common.tolerance(operands[0].dtype))
    once, size = sum(array.nbytes for array in (*operands, *results)), operands[0].nbytes
    if isinstance(case, RowNorm):
        return ours, stock, once, 0
    # The backward pass reads x too, and the result if there is a residual.
    return ours, stock, once + (1 + case.residual) * size, 3 * size


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", default="", metavar="REGEX", help="only rows whose name matches")
    parser.add_argument("--backend", default="auto", help="our backend (default: auto)")
    options = parser.parse_args(argv)
    if jax.default_backend() == "cpu":
        raise SystemExit("this benchmark needs an NVIDIA GPU")
    cases = common.select(list(_cases()), options.rows)
    prepared = gpu_common.on_threads(functools.partial(_prepare, backend=options.backend), cases)
    rows = {case.name: row for case, row in zip(cases, prepared, strict=True)}
    source = jnp.ones(1 << 26)
    runs = {"copy": common.compiled(jnp.negative, source)}
    for name, (ours, stock, *_) in rows.items():
        runs |= {f"our {name}": ours, f"stock {name}": stock}
    times = gpu_kernels.seconds(runs)
    copy_rate = 2 * source.nbytes / times["copy"]

    device = jax.devices()[0].device_kind
    print(f"Microseconds on {device}; jax {jax.__version__}.", end=" ")
    print(f"A copy moves {copy_rate / 1e12:.2f} TB/s.\n")
    table = timing.Table(["norm", "ours", "JAX", "speed-up", "once", "both walks"], rows)
    speed_ups = {}
    for name, (*_, once, again) in rows.items():
        ours, stock = times[f"our {name}"], times[f"stock {name}"]
        speed_ups[name] = stock / ours
        shares = (f"{size / ours / copy_rate:.0%}" for size in (once, once + again))
        table.row(name, f"{ours * 1e6:.0f}", f"{stock * 1e6:.0f}", f"{stock / ours:.2f}", *shares)
    timing.summary("Speed-up over stock JAX", speed_ups)


if __name__ == "__main__":
    main()
