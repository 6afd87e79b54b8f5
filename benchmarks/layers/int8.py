"""Forward passes of the dense layers in int8, against our f32."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Sequence

import jax.numpy as jnp

import jax_xpu_dnn as xdnn
from benchmarks import common
from benchmarks.layers.layer import Layer, add_file_option, read
from models import timing


def _times(layer: Layer, options: argparse.Namespace) -> dict[str, float]:
    """The int8 layer is as in a network: uint8 in, weights scaled per channel, int8 out."""
    x, w, _ = layer.operands(jnp.float32)
    x = xdnn.quantize(jnp.maximum(x, 0), jnp.uint8)
    w = xdnn.quantize(w, axis=-2 if layer.transposed else -1)
    compiled = functools.partial(common.compiled, backend=options.backend)
    f32 = compiled(layer.ours, x.dequantize(), w.dequantize())
    expected = xdnn.quantize(f32())
    int8 = compiled(
        lambda x, w, scale: layer.ours(x, w, out_dtype=jnp.int8, out_scale=scale).values,
        x,
        w,
        expected.scale,
    )
    common.check_agreement(layer.name, int8(), expected.values, 2e-3)
    return timing.measure({"int8": int8, "f32": f32}, options.seconds)


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.parser(__doc__, peers=False)
    add_file_option(parser)
    options = parser.parse_args(argv)
    layers = read(options, lambda layer: layer.groups == 1)
    common.heading("Forward, int8 against f32, in milliseconds", options)
    table = timing.Table(["layer", "int8", "f32", "speed-up", "GOP/s"], (x.name for x in layers))
    ratios = {}
    for layer in layers:
        times = _times(layer, options)
        ratios[layer.name] = times["f32"] / times["int8"]
        cells = f"{ratios[layer.name]:.2f}", f"{layer.operations / times['int8'] / 1e9:.0f}"
        table.row(layer.name, *map(timing.milliseconds, times.values()), *cells)
    timing.summary("Speed-up of int8", ratios)


if __name__ == "__main__":
    main()
