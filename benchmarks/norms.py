"""Layer norm and RMS norm, beside a copy, stock JAX and PyTorch.

"Of a copy" is our bytes per second, with each operand and result counted once, over those of a copy
on all cores. Both write to fresh memory with huge pages, as XLA's large results are.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import statistics
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_xpu_dnn as xdnn
from benchmarks import common
from models import timing

_DTYPES = common.DTYPES | {"f16": jnp.float16}
_EPSILON = 1e-5
_BEYOND_THE_CACHE = 48 << 20  # The bytes of x for each two cores, up to eight.


@dataclasses.dataclass(frozen=True)
class Case:
    dtype: str
    rows: int
    columns: int
    backward: bool = False
    centred: bool = True
    activation: str | None = None
    residual: bool = False

    @property
    def name(self) -> str:
        kind = ("layer" if self.centred else "rms") + "_backward" * self.backward
        fused = "_residual" * self.residual + (f"_{self.activation}" if self.activation else "")
        return f"{self.dtype}_{kind}{fused}_{self.rows}x{self.columns}"

    @property
    def bytes(self) -> int:
        return self.rows * self.columns * jnp.dtype(_DTYPES[self.dtype]).itemsize

    def operands(self) -> list[jax.Array]:
        """x, scale and bias, and then dy or the residual if there is one."""
        dtype, shape = _DTYPES[self.dtype], (self.rows, self.columns)
        parameters = [_normal((self.columns,), dtype, seed) for seed in (1, 2)]
        other = [_normal(shape, dtype, 3)] if self.backward or self.residual else []
        return [_normal(shape, dtype, 0), *parameters, *other]

    def ours(self, x: jax.Array, scale: jax.Array, bias: jax.Array, residual: Any = None) -> Any:
        norm = xdnn.layer_norm if self.centred else xdnn.rms_norm
        post_ops = self.activation or ()
        return norm(x, scale, bias, epsilon=_EPSILON, residual=residual, post_ops=post_ops)

    def stock(self, x: jax.Array, scale: jax.Array, bias: jax.Array, residual: Any = None) -> Any:
        """As Flax writes it: in f32, with the variance from one pass."""
        total = x if residual is None else x + residual
        v = total.astype(jnp.float32)
        mean = v.mean(-1, keepdims=True) if self.centred else 0
        variance = jnp.maximum((v * v).mean(-1, keepdims=True) - mean * mean, 0)
        y = (v - mean) * (lax.rsqrt(variance + _EPSILON) * scale) + bias
        y = (getattr(jax.nn, self.activation)(y) if self.activation else y).astype(x.dtype)
        return y if residual is None else (y, total)

    def in_jax(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        if not self.backward:
            return forward
        return lambda x, scale, bias, dy: jax.vjp(forward, x, scale, bias)[1](dy)

    def in_torch(self, operands: Sequence[jax.Array]) -> timing.Run:
        """Its backward pass has the statistics of a forward pass that is not timed."""
        torch = common.torch()
        functional = torch.nn.functional
        x, scale, bias, *other = map(common.to_torch, operands)

        def forward() -> Any:
            total = x + other[0] if self.residual else x
            if self.centred:
                y = functional.layer_norm(total, scale.shape, scale, bias, _EPSILON)
            else:
                y = functional.rms_norm(total, scale.shape, scale, _EPSILON).add_(bias)
            options = {"approximate": "tanh"} if self.activation == "gelu" else {}
            return getattr(functional, self.activation)(y, **options) if self.activation else y

        if not self.backward:
            return forward
        inputs = [tensor.requires_grad_() for tensor in (x, scale, bias)]
        return functools.partial(torch.autograd.grad, forward(), inputs, other, retain_graph=True)


@functools.lru_cache(maxsize=4)
def _normal(shape: tuple[int, ...], dtype: Any, seed: int) -> jax.Array:
    """The values repeat, because drawing them all would take longer than the timing."""
    return common.on_device(np.resize(np.asarray(common.normal((100_003,), dtype, seed)), shape))


def _cases(large_bytes: int) -> Iterator[Case]:
    for name, dtype in _DTYPES.items():
        elements = large_bytes // jnp.dtype(dtype).itemsize
        for columns in (32, 96, 1001, 4096, 1 << 21):
            for backward in (False, True):
                yield Case(name, elements // columns, columns, backward)
        usual = functools.partial(Case, name, elements // 768, 768)
        yield usual(centred=False)
        yield usual(residual=True, activation="relu")
        yield usual(activation="gelu")
        for backward in (False, True):
            yield Case(name, 256, 768, backward)


def _copy(source: np.ndarray, pool: ThreadPoolExecutor) -> np.ndarray:
    """NumPy asks for huge pages under a large array, and copies without the interpreter's lock."""
    target = np.empty_like(source)
    shares = (np.array_split(array, timing.cores()) for array in (target, source))
    list(pool.map(np.copyto, *shares))
    return target


def _first_rows(result: Any) -> Any:
    """Enough to check. Slicing in JAX would compile a program."""
    rows = np.asarray(result) if isinstance(result, jax.Array) else result
    return rows[: 1 + (1 << 16) // rows.shape[1]]


def _measure(
    case: Case, copy: timing.Run | None, options: argparse.Namespace
) -> tuple[dict[str, float], int]:
    """The seconds of ours, the peers and the copy, and the bytes that ours reads and writes."""
    operands = case.operands()
    runs = {
        "ours": common.compiled(case.in_jax(case.ours), *operands, backend=options.backend),
        "jax": common.compiled(case.in_jax(case.stock), *operands),
    }
    if "torch" in options.peers:
        runs["torch"] = case.in_torch(operands)
    results = {name: jax.tree.leaves(run()) for name, run in runs.items()}
    moved = sum(array.nbytes for array in (*operands, *results["ours"]))
    for name in runs.keys() - {"ours"}:
        ours, theirs = (_first_rows(results[x][0]) for x in ("ours", name))
        common.check_agreement(case.name, ours, theirs, common.tolerance(operands[0].dtype))
    del results
    peers = {name: runs[name] for name in options.peers}
    seconds = options.seconds / 6
    if not copy:
        return timing.measure({"ours": runs["ours"], **peers}, seconds / 2, warm=True), moved
    # The peers take so much longer that a call or two tell their time.
    times = timing.measure({"ours": runs["ours"], "copy": copy}, seconds, warm=True)
    return times | timing.measure(peers, seconds / 16, warm=True), moved


def main(argv: Sequence[str] | None = None) -> None:
    options = common.parser(__doc__).parse_args(argv)
    large_bytes = _BEYOND_THE_CACHE * min(max(timing.cores() // 2, 1), 4)
    cases = common.select(list(_cases(large_bytes)), options.rows)
    common.heading("Norms, in milliseconds", options)
    with ThreadPoolExecutor(timing.cores()) as pool:
        copy = functools.partial(_copy, np.ones(large_bytes, np.uint8), pool)
        rows = {
            case.name: _measure(case, copy if 2 * case.bytes > large_bytes else None, options)
            for case in cases
        }
    # One rate for the whole table, because a slow copy would flatter its row.
    copies = [2 * large_bytes / times["copy"] for times, _ in rows.values() if "copy" in times]
    copy_rate = statistics.median(copies or [0])

    peers = [common.PEERS[name] for name in options.peers]
    table = timing.Table(["norm", "ours", *peers, "GB/s", "of a copy"], rows)
    shares, speed_ups = {}, {}
    for name, (times, moved) in rows.items():
        rate = moved / times["ours"]
        if "copy" in times:
            shares[name] = rate / copy_rate
        if peers:
            speed_ups[name] = min(times[peer] for peer in options.peers) / times["ours"]
        cells = [timing.milliseconds(times[x]) for x in ("ours", *options.peers)]
        table.row(
            name, *cells, f"{rate / 1e9:.1f}", f"{shares[name]:.0%}" if name in shares else ""
        )
    if shares:
        timing.summary(f"Of a copy's {copy_rate / 1e9:.1f} GB/s", shares)
    if speed_ups:
        timing.summary("Speed-up over the best peer", speed_ups)


if __name__ == "__main__":
    main()
