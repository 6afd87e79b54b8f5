"""What bias, a residual and ReLU add to a forward pass: fused, and as separate JAX operations."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Sequence

import jax

import jax_xpu_dnn as xdnn
from benchmarks import common
from benchmarks.layers.layer import Layer, parse_options, read
from models import timing


def _times(layer: Layer, options: argparse.Namespace) -> dict[str, float]:
    dtype = common.DTYPES[options.dtype]
    x, w, residual = layer.operands(dtype)
    operands = x, w, common.normal((layer.out_channels,), dtype), residual

    def fused(x, w, bias, residual):
        return layer.ours(x, w, bias, post_ops=[xdnn.Sum(residual), "relu"])

    def separate(x, w, bias, residual):
        return jax.nn.relu(layer.ours(x, w) + bias + residual)

    compiled = functools.partial(common.compiled, backend=options.backend)
    runs = {
        "bare": compiled(layer.ours, x, w),
        "fused": compiled(fused, *operands),
        "separate": compiled(separate, *operands),
    }
    common.check_agreement(layer.name, runs["fused"](), runs["separate"](), common.tolerance(dtype))
    return timing.measure(runs, options.seconds)


def main(argv: Sequence[str] | None = None) -> None:
    options = parse_options(__doc__, argv)
    layers = read(options)
    title = f"Forward with bias, residual and ReLU, {options.dtype}, in milliseconds"
    common.heading(title, options)
    header = ["layer", "bare", "fused", "separate", "fused / bare"]
    table = timing.Table(header, (layer.name for layer in layers))
    ratios = {}
    for layer in layers:
        times = _times(layer, options)
        ratios[layer.name] = ratio = times["fused"] / times["bare"]
        table.row(layer.name, *map(timing.milliseconds, times.values()), f"{ratio:.2f}")
    timing.summary("Fused over bare", ratios, worst=max)
    dense = [x.name for x in layers if (x.kernel, x.groups, len(x.spatial)) == (3, 1, 2)]
    if dense:
        timing.summary("On the dense 3x3 layers", {name: ratios[name] for name in dense}, worst=max)


if __name__ == "__main__":
    main()
