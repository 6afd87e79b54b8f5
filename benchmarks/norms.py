"""Norms and softmax, beside a copy, stock JAX and PyTorch.

"Of a copy" is our bytes per second, with each operand and result counted once, over those of a copy
on all cores. Both write to memory that is already mapped, as a step under `accelerate` does. The
rows of batch norm, group norm and softmax time both passes together.
"""

from __future__ import annotations

import argparse
import functools
import statistics
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_xpu_dnn as xdnn
from benchmarks import common
from benchmarks.norm_cases import DTYPES, Case, ChannelNorm, RowNorm, Softmax
from models import timing

_BEYOND_THE_CACHE = 48 << 20  # The bytes of x for each two cores, up to eight.

# The side of an image, its channels, and what is fused, as in ResNets, MobileNets and U-Nets.
_IMAGES: list[tuple[int, int, dict[str, Any]]] = [
    (112, 64, {"activation": "relu"}),
    (56, 256, {"activation": "relu", "residual": True}),
    (56, 24, {}),
    (56, 144, {"activation": "silu"}),
    (14, 576, {"activation": "relu6"}),
    (7, 160, {}),
    (7, 2048, {"activation": "relu", "residual": True}),
    (64, 64, {"activation": "silu", "groups": 32}),
    (16, 384, {"activation": "silu", "groups": 32}),
]


def _cases(large_bytes: int, batch: int) -> Iterator[Case]:
    for name, dtype in DTYPES.items():
        elements = large_bytes // jnp.dtype(dtype).itemsize
        for columns in (32, 96, 1001, 4096, 1 << 21):
            for backward in (False, True):
                yield RowNorm(name, elements // columns, columns, backward)
        usual = functools.partial(RowNorm, name, elements // 768, 768)
        yield usual(centred=False)
        yield usual(residual=True, activation="relu")
        yield usual(activation="gelu")
        for backward in (False, True):
            yield RowNorm(name, 256, 768, backward)
    for name in common.DTYPES:
        for side, channels, fused in _IMAGES:
            yield ChannelNorm(name, (batch, side, side, channels), **fused)
        for rows, columns in ((4096, 10), (1024, 197), (16, 32_000)):
            yield Softmax(name, (batch * rows, columns))


def _copy(target: np.ndarray, source: np.ndarray, pool: ThreadPoolExecutor) -> None:
    """NumPy copies without the interpreter's lock."""
    shares = (np.array_split(array, timing.cores()) for array in (target, source))
    list(pool.map(np.copyto, *shares))


def _overwriting(function: Callable[..., Any], operands: Any, backend: str = "auto") -> timing.Run:
    """A call of `function` whose results take the memory of the previous call's."""
    results = jax.tree.map(
        lambda y: common.on_device(np.zeros(y.shape, y.dtype)), jax.eval_shape(function, *operands)
    )
    jitted = jax.jit(lambda _, *xs: function(*xs), donate_argnums=0, keep_unused=True)
    with xdnn.use_backend(backend):
        program = jitted.lower(results, *operands).compile()

    def run() -> Any:
        nonlocal results
        results = program(results, *operands)
        return results

    return run


def _first_rows(result: Any) -> Any:
    """Enough to check. Slicing in JAX would compile a program."""
    rows = np.asarray(result) if isinstance(result, jax.Array) else result
    rows = rows.reshape(-1, rows.shape[-1])
    return rows[: 1 + (1 << 16) // rows.shape[1]]


def _measure(
    case: Case, copy: timing.Run, large_bytes: int, options: argparse.Namespace
) -> tuple[dict[str, float], int]:
    """The seconds of ours, the peers and the copy, and the bytes that ours reads and writes."""
    operands = case.operands()
    runs = {
        "ours": _overwriting(case.in_jax(case.ours), operands, options.backend),
        "jax": _overwriting(case.in_jax(case.stock), operands),
    }
    if "torch" in options.peers:
        runs["torch"] = case.in_torch(operands)
    results = {name: jax.tree.leaves(run()) for name, run in runs.items()}
    moved = sum(array.nbytes for array in (*operands, *results["ours"]))
    for name in runs.keys() - {"ours"}:
        ours, theirs = (_first_rows(results[x][0]) for x in ("ours", name))
        common.check_agreement(case.name, ours, theirs, common.tolerance(operands[0].dtype))
    del results, ours, theirs
    peers = {name: runs[name] for name in options.peers}
    seconds = options.seconds / 6
    if 2 * operands[0].nbytes <= large_bytes:
        return timing.measure({"ours": runs["ours"], **peers}, seconds / 2, warm=True), moved
    # The peers take so much longer that a call or two tell their time.
    times = timing.measure({"ours": runs["ours"], "copy": copy}, seconds, warm=True)
    return times | timing.measure(peers, seconds / 16, warm=True), moved


def main(argv: Sequence[str] | None = None) -> None:
    options = common.parser(__doc__).parse_args(argv)
    large_bytes = _BEYOND_THE_CACHE * min(max(timing.cores() // 2, 1), 4)
    batch = 4 if timing.cores() <= 4 else 16
    cases = common.select(list(_cases(large_bytes, batch)), options.rows)
    common.heading("Norms, in milliseconds", options)
    with ThreadPoolExecutor(timing.cores()) as pool:
        copy = functools.partial(_copy, *np.ones((2, large_bytes), np.uint8), pool)
        rows = {case.name: _measure(case, copy, large_bytes, options) for case in cases}
    # One rate for the whole table, because a slow copy would flatter its row.
    copies = [2 * large_bytes / times["copy"] for times, _ in rows.values() if "copy" in times]
    copy_rate = statistics.median(copies or [0])

    peers = [common.PEERS[name] for name in options.peers]
    table = timing.Table(["norm", "ours", *peers, "speed-up", "GB/s", "of a copy"], rows)
    shares, speed_ups = {}, {}
    for name, (times, moved) in rows.items():
        rate = moved / times["ours"]
        if "copy" in times:
            shares[name] = rate / copy_rate
        if peers:
            speed_ups[name] = min(times[peer] for peer in options.peers) / times["ours"]
        cells = [timing.milliseconds(times[x]) for x in ("ours", *options.peers)]
        speed_up = f"{speed_ups[name]:.2f}" if peers else ""
        share = f"{shares[name]:.0%}" if name in shares else ""
        table.row(name, *cells, speed_up, f"{rate / 1e9:.1f}", share)
    if shares:
        timing.summary(f"Of a copy's {copy_rate / 1e9:.1f} GB/s", shares)
    if speed_ups:
        timing.summary("Speed-up over the best peer", speed_ups)


if __name__ == "__main__":
    main()
