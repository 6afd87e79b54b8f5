"""The tile loop that SYCL and CUDA share, on an NVIDIA GPU, beside cuBLAS and cuDNN."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import importlib.metadata
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

import jax_xpu_dnn as xdnn
from benchmarks import common
from benchmarks.gpu import _check_agreement, _fastest, _measure, _normal
from benchmarks.layers.layer import PASSES, TRAINING, Layer, in_torch, passes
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
    ours: timing.Run
    theirs: timing.Run


def _compiled(function: Any, *operands: Any) -> timing.Run:
    """At a lower precision, a tuned kernel would take some f32 layers, in TF32."""
    with jax.default_matmul_precision("highest"):
        return common.compiled(function, *operands, backend="native")


def _agreeing(row: Row) -> Row:
    for ours, theirs in zip(row.ours(), row.theirs(), strict=True):
        _check_agreement(row.name, ours, theirs)
    return row


def _matmul(name: str, dtype: Any) -> Row:
    m, k, n = MATMULS[name]
    operands = [_normal(shape, dtype, i) for i, shape in enumerate([(m, k), (k, n), (m, n)])]
    a, b, dy = map(common.torch().from_dlpack, operands)
    ours = _compiled(passes(xdnn.matmul, TRAINING), *operands)
    return _agreeing(Row(name, 6 * m * k * n, ours, lambda: [a @ b, dy @ b.T, a.T @ dy]))


def _layer(layer: Layer, dtype: Any) -> Row:
    operands = [_normal(shape, dtype, seed) for seed, shape in enumerate(layer.shapes)]
    ours = _compiled(passes(layer.ours, TRAINING), *operands)
    theirs = in_torch(layer, operands, TRAINING, common.torch().from_dlpack, _fastest)
    return _agreeing(Row(layer.name, 3 * layer.operations, ours, theirs))


def _int8_layer(layer: Layer, zero_point: int) -> Row:
    """The integers are exact in bf16, so cuDNN's result checks ours."""
    x, w, dy = (_normal(shape, jnp.float32, seed) for seed, shape in enumerate(layer.shapes))
    x, w = (jnp.round(24 * array).clip(-120, 120) for array in (x, w))
    operands = [array.astype(jnp.bfloat16) for array in (x, w, dy)]
    theirs = in_torch(layer, operands, PASSES["forward"], common.torch().from_dlpack, _fastest)
    largest = theirs()[0].max().item()

    def forward(x: jax.Array, w: jax.Array, scales: jax.Array) -> jax.Array:
        factors = xdnn.Quantized(x, 1.0, zero_point), xdnn.Quantized(w, scales)
        result = {"out_dtype": jnp.int8, "out_scale": largest / 127}
        return layer.ours(*factors, post_ops="relu", **result).values

    x = (x + zero_point).astype(jnp.uint8 if zero_point else jnp.int8)
    ours = _compiled(forward, x, w.astype(jnp.int8), jnp.ones(w.shape[-1]))
    expected = (theirs()[0].float().relu() * (127 / largest)).round()
    _check_agreement(layer.name, ours().astype(jnp.bfloat16), expected)
    return Row(layer.name, layer.operations, ours, theirs)


def rows(table: str, pattern: str) -> Iterator[Row]:
    """Each is compiled, and checked against its peer, when it is reached."""
    torch = common.torch()
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    if table in ("int8", "uint8"):
        zero_point = 120 * (table == "uint8")
        makers = {x.name: functools.partial(_int8_layer, x, zero_point) for x in LAYERS}
    else:
        dtype = common.DTYPES[table]
        makers = {name: functools.partial(_matmul, name, dtype) for name in MATMULS}
        makers |= {x.name: functools.partial(_layer, x, dtype) for x in LAYERS}
    return (make() for name, make in makers.items() if re.search(pattern, name))


def _print_table(name: str, options: argparse.Namespace) -> None:
    print(f"\n### {TABLES[name]}, in TFLOP/s\n")
    table = timing.Table(["layer", "ours", "PyTorch", "ratio"], MATMULS)
    ratios = {}
    for row in rows(name, options.rows):
        times = _measure({"ours": row.ours, "theirs": row.theirs}, options.seconds)
        ratios[row.name] = times["theirs"] / times["ours"]
        rates = (f"{row.operations / time / 1e12:.1f}" for time in times.values())
        table.row(row.name, *rates, f"{ratios[row.name]:.2f}")
    if ratios:
        timing.summary("Our speed over PyTorch's", ratios)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--rows", default="", metavar="REGEX", help="only rows whose name matches")
    parser.add_argument("--seconds", type=float, default=1.0, help="for each row and contender")
    options = parser.parse_args(argv)
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.5")  # The rest is PyTorch's.
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in common.PEERS)
    print(f"{jax.devices()[0].device_kind}; {versions}.")
    for name in options.tables:
        _print_table(name, options)


if __name__ == "__main__":
    main()
