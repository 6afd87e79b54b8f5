"""The tile loop that SYCL and CUDA share, on an NVIDIA GPU, beside cuBLAS and cuDNN."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

import jax_xpu_dnn as xdnn
from benchmarks import common, gpu_common
from benchmarks.layers.layer import PASSES, TRAINING, Layer, Wanted, in_torch, passes
from models import timing

# Rows, depth and columns.
MATMULS = {
    "matmul_4096": (4096, 4096, 4096),
    "matmul_8192": (8192, 8192, 8192),
    "matmul_tokens": (16384, 768, 3072),
}

# Those of ResNet-50, as the size of the image, the channels on both sides and the kernel.
LAYERS = [
    Layer(f"{k}x{k}_{size}", 256, (size, size), channels, features, k, 1, 1, 1, 0)
    for size, channels, features, k in [
        (56, 64, 64, 3),
        (28, 128, 128, 3),
        (14, 256, 256, 3),
        (7, 512, 512, 3),
        (56, 64, 256, 1),
        (28, 512, 128, 1),
        (14, 256, 1024, 1),
    ]
]

TABLES = {
    "f32": "f32 without tensor cores, forward plus both gradients",
    "bf16": "bf16, forward plus both gradients",
    "int8": "int8 with scales, ReLU and an int8 result, against plain bf16, forward",
    "uint8": "The same from uint8 with a zero point",
}


@dataclasses.dataclass(frozen=True)
class Row:
    name: str
    operations: int
    function: Callable[..., Any]
    types: Sequence[jax.ShapeDtypeStruct]
    # From the compiled function: our run and PyTorch's, once their results agree.
    runs: Callable[[Any], tuple[timing.Run, timing.Run]]

    def compile(self) -> Any:
        """At a lower precision, a tuned kernel would take some f32 layers, in TF32."""
        with jax.default_matmul_precision("highest"), xdnn.use_backend("native"):
            return jax.jit(self.function).lower(*self.types).compile()


def _in_torch(layer: Layer, wanted: Wanted, *tensors: Any) -> timing.Run:
    """The tensor cores read only channels-last, so 16 bits need no trial of the other format."""
    choose: Any = gpu_common.fastest if tensors[0].itemsize == 4 else operator.itemgetter(0)
    return in_torch(layer, list(tensors), wanted, lambda x: x, choose)


def _training(
    name: str,
    operations: int,
    forward: Callable[..., jax.Array],
    types: Sequence[jax.ShapeDtypeStruct],
    peer: Callable[..., timing.Run],
) -> Row:
    def runs(program: Any) -> tuple[timing.Run, timing.Run]:
        tensors = [gpu_common.normal(x.shape, x.dtype, seed) for seed, x in enumerate(types)]
        ours, theirs = functools.partial(program, *map(gpu_common.to_jax, tensors)), peer(*tensors)
        for results in zip(ours(), theirs(), strict=True):
            gpu_common.check_agreement(name, *results)
        return ours, theirs

    return Row(name, 3 * operations, passes(forward, TRAINING), types, runs)


def _matmul(name: str, dtype: Any) -> Row:
    def peer(a: Any, b: Any, dy: Any) -> timing.Run:
        return lambda: [a @ b, dy @ b.T, a.T @ dy]

    m, k, n = MATMULS[name]
    types = [jax.ShapeDtypeStruct(shape, dtype) for shape in [(m, k), (k, n), (m, n)]]
    return _training(name, 2 * m * k * n, xdnn.matmul, types, peer)


def _layer(layer: Layer, dtype: Any) -> Row:
    types = [jax.ShapeDtypeStruct(shape, dtype) for shape in layer.shapes]
    peer = functools.partial(_in_torch, layer, TRAINING)
    return _training(layer.name, layer.operations, layer.ours, types, peer)


def _int8_layer(layer: Layer, zero_point: int) -> Row:
    def forward(x: jax.Array, w: jax.Array, scales: jax.Array, step: jax.Array) -> jax.Array:
        factors = xdnn.Quantized(x, 1.0, zero_point), xdnn.Quantized(w, scales)
        return layer.ours(*factors, post_ops="relu", out_dtype=jnp.int8, out_scale=step).values

    def runs(program: Any) -> tuple[timing.Run, timing.Run]:
        """The integers are exact in bf16, so cuDNN's result checks ours."""
        torch = common.torch()
        drawn = (gpu_common.normal(x, jnp.bfloat16, seed) for seed, x in enumerate(layer.shapes))
        x, w, dy = ((24 * tensor).round().clip(-120, 120) for tensor in drawn)
        theirs = _in_torch(layer, PASSES["forward"], x, w, dy)
        y = theirs()[0].float().relu()
        step, scales = y.max() / 127, torch.ones(w.shape[-1], device="cuda")
        x = (x + zero_point).to(torch.uint8 if zero_point else torch.int8)
        arrays = map(gpu_common.to_jax, (x, w.to(torch.int8), scales, step))
        ours = functools.partial(program, *arrays)
        gpu_common.check_agreement(layer.name, ours(), (y / step).round())
        return ours, theirs

    x, w, _ = layer.shapes
    dtypes = jnp.uint8 if zero_point else jnp.int8, jnp.int8, jnp.float32, jnp.float32
    types = [*map(jax.ShapeDtypeStruct, (x, w, w[-1:], ()), dtypes)]
    return Row(layer.name, layer.operations, forward, types, runs)


def _rows(table: str) -> list[Row]:
    if table in ("int8", "uint8"):
        return [_int8_layer(layer, 120 * (table == "uint8")) for layer in LAYERS]
    dtype = common.DTYPES[table]
    return [*(_matmul(name, dtype) for name in MATMULS), *(_layer(x, dtype) for x in LAYERS)]


def _measured(rows: Sequence[Row], options: argparse.Namespace) -> Iterator[dict[str, float]]:
    def times(row: Row, program: Any) -> dict[str, float]:
        ours, theirs = row.runs(program)
        return gpu_common.measure({"ours": ours, "theirs": theirs}, options.seconds)

    return map(times, rows, gpu_common.on_threads(Row.compile, rows))


def _print_table(rows: Sequence[Row], measured: Iterator[dict[str, float]]) -> None:
    table = timing.Table(["layer", "ours", "PyTorch", "ratio"], MATMULS)
    ratios = {}
    for row in rows:
        times = next(measured)
        ratios[row.name] = times["theirs"] / times["ours"]
        rates = (f"{row.operations / time / 1e12:.1f}" for time in times.values())
        table.row(row.name, *rates, f"{ratios[row.name]:.2f}")
    if ratios:
        timing.summary("Our speed over PyTorch's", ratios)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--rows", default="", metavar="REGEX", help="only rows whose name matches")
    parser.add_argument("--seconds", type=float, default=0.3, help="for each row and contender")
    options = parser.parse_args(argv)
    print(f"{gpu_common.start_beside_torch()}.")
    backends = common.torch().backends
    backends.cudnn.allow_tf32 = backends.cuda.matmul.allow_tf32 = False
    tables = {
        name: [row for row in _rows(name) if re.search(options.rows, row.name)]
        for name in options.tables
    }
    measured = _measured([row for rows in tables.values() for row in rows], options)
    for name, rows in tables.items():
        print(f"\n### {TABLES[name]}, in TFLOP/s\n")
        _print_table(rows, measured)


if __name__ == "__main__":
    main()
