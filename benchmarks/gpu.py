"""Forward plus both gradients of each layer on an NVIDIA GPU, beside stock JAX and PyTorch.

JAX first compiles all rows together. Only then does PyTorch choose its kernels, one row at a time,
since trials that overlap choose slow ones.
"""

from __future__ import annotations

import argparse
import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_xpu_dnn as xdnn
from benchmarks import common, gpu_common
from benchmarks.layers.layer import PASSES, TRAINING, Layer, Wanted, in_torch, passes, read
from models import timing

DTYPES = common.DTYPES | {"f16": jnp.float16}

# By row and contender.
Programs = Mapping[tuple["Row", str], Any]


class Row(NamedTuple):
    name: str
    layer: Layer
    wanted: Wanted


def _rows(file: Path, options: argparse.Namespace) -> list[Row]:
    layers = read(argparse.Namespace(file=file, rows=options.rows))
    if options.passes:
        return [Row(f"{x.name} {name}", x, one) for x in layers for name, one in PASSES.items()]
    return [Row(layer.name, layer, TRAINING) for layer in layers]


def _types(layer: Layer, options: argparse.Namespace) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(shape, DTYPES[options.dtype]) for shape in layer.shapes]


def _contenders_in_jax(options: argparse.Namespace) -> list[str]:
    return ["ours", *["fast_math"] * options.fast_math, *["jax"] * ("jax" in options.peers)]


def _compile(rows: Sequence[Row], options: argparse.Namespace) -> Programs:
    def program(key: tuple[Row, str]) -> Any:
        (_, layer, wanted), who = key
        function = passes(layer.stock if who == "jax" else layer.ours, wanted)
        with xdnn.use_backend(options.backend), xdnn.fast_math(who == "fast_math"):
            return jax.jit(function).lower(*_types(layer, options)).compile()

    # Stock JAX's take longest, so they start first.
    keys = [(row, who) for who in reversed(_contenders_in_jax(options)) for row in rows]
    return dict(zip(keys, gpu_common.on_threads(program, keys), strict=True))


def _tensors(layer: Layer, options: argparse.Namespace) -> list[Any]:
    dtype = DTYPES[options.dtype]
    x, w, dy = (gpu_common.normal(shape, dtype, seed) for seed, shape in enumerate(layer.shapes))
    return [x, w, dy.div_(64)]  # That keeps a weight gradient within the range of f16.


def _times(row: Row, programs: Programs, options: argparse.Namespace) -> dict[str, float]:
    tensors = _tensors(row.layer, options)
    arrays = [*map(gpu_common.to_jax, tensors)]
    runs: dict[str, timing.Run] = {
        who: functools.partial(programs[row, who], *arrays) for who in _contenders_in_jax(options)
    }
    if "torch" in options.peers:
        runs["torch"] = in_torch(row.layer, tensors, row.wanted, lambda x: x, gpu_common.fastest)
    for other in list(runs)[1:]:
        for result, theirs in zip(runs["ours"](), runs[other](), strict=True):
            gpu_common.check_agreement(f"{row.name}, against {other}", result, theirs)
    if options.kernel_time:
        return gpu_common.kernel_seconds_beside_torch(runs)
    return gpu_common.measure(runs, options.seconds)


def _ceilings(dtype: Any) -> common.Ceilings:
    torch = common.torch()
    a, source = gpu_common.normal((8192, 8192), dtype), gpu_common.normal((1 << 27,), np.float32)
    runs = {
        "matmul": functools.partial(torch.mm, a, a),
        "copy": functools.partial(torch.empty_like(source).copy_, source),
    }
    times = gpu_common.measure(runs, 0.2)
    return common.Ceilings(2 * 8192**3 / times["matmul"], 2 * source.nbytes / times["copy"])


def _backend(layer: Layer, options: argparse.Namespace) -> str:
    with xdnn.use_backend(options.backend):
        return xdnn.explain(layer.ours)(*_types(layer, options)[:2])[0].backend


def _print_table(
    rows: Sequence[Row],
    measured: Iterator[dict[str, float]],
    ceilings: common.Ceilings,
    options: argparse.Namespace,
) -> None:
    peers = [common.PEERS[peer] for peer in options.peers]
    header = ["layer", "runs on", "ours", *peers, *["speed-up"] * bool(peers), "ours / floor"]
    header += ["fast_math", *["its speed-up"] * bool(peers)] * options.fast_math
    table = timing.Table(header, [row.name for row in rows])
    ratios, over_jax, fast_ratios = {}, {}, {}
    for name, layer, wanted in rows:
        times = next(measured)
        cells = [f"{times[who] * 1e6:.0f}" for who in ("ours", *options.peers)]
        if peers:
            ratios[name] = min(times[peer] for peer in options.peers) / times["ours"]
            cells.append(f"{ratios[name]:.2f}")
        if "jax" in times:
            over_jax[name] = times["jax"] / times["ours"]
        moved_bytes = layer.elements * np.dtype(DTYPES[options.dtype]).itemsize
        floor = sum(wanted) * ceilings.floor(layer.operations, moved_bytes)
        cells.append(f"{times['ours'] / floor:.2f}")
        if options.fast_math:
            cells.append(f"{times['fast_math'] * 1e6:.0f}")
        if options.fast_math and peers:
            fast_ratios[name] = ratios[name] * times["ours"] / times["fast_math"]
            cells.append(f"{fast_ratios[name]:.2f}")
        table.row(name, _backend(layer, options), *cells)
    summaries = {"the better peer": ratios, "stock JAX": over_jax}
    for what, by_row in (summaries | {"the better peer, under fast_math": fast_ratios}).items():
        if by_row:
            timing.summary(f"Speed-up over {what}", by_row)


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.parser(__doc__)
    default = Path(__file__).parent / "layers/gpu.csv"
    parser.add_argument("--file", type=Path, nargs="+", default=[default], help="a table for each")
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    parser.add_argument("--passes", action="store_true", help="time each pass alone instead")
    parser.add_argument("--fast-math", action="store_true", help="also time ours under fast_math")
    parser.add_argument(
        "--kernel-time", action="store_true", help="leave out the time that calls take on the host"
    )
    options = parser.parse_args(argv)
    tables = {file.name: _rows(file, options) for file in options.file}
    print(f"Microseconds, {options.dtype}, on {gpu_common.start_beside_torch()}.")
    common.torch().set_float32_matmul_precision("high")  # TF32, as in its convolutions and in JAX.
    all_rows = [row for rows in tables.values() for row in rows]
    programs = _compile(all_rows, options)
    measured = (_times(row, programs, options) for row in all_rows)
    ceilings = _ceilings(DTYPES[options.dtype])
    for name, rows in tables.items():
        print(f"\n### {name}\n")
        _print_table(rows, measured, ceilings, options)
    print(f"\n{ceilings}")


if __name__ == "__main__":
    main()
