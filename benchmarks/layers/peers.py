"""Forward plus both gradients of each layer, beside stock JAX and PyTorch."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Sequence

import numpy as np

import jax_xpu_dnn as xdnn
from benchmarks import common
from benchmarks.layers.layer import (
    PASSES,
    TRAINING,
    Layer,
    Wanted,
    add_file_option,
    in_torch,
    passes,
    read,
)
from models import timing


def _times(layer: Layer, wanted: Wanted, options: argparse.Namespace) -> dict[str, float]:
    dtype = common.DTYPES[options.dtype]
    operands = layer.operands(dtype)
    ours = functools.partial(common.compiled, passes(layer.ours, wanted), backend=options.backend)
    runs = {"ours": ours(*operands)}
    if options.fast_math:
        with xdnn.fast_math():
            runs["fast_math"] = ours(*operands)
    if "jax" in options.peers:
        runs["jax"] = common.compiled(passes(layer.stock, wanted), *operands)
    if "torch" in options.peers:
        runs["torch"] = in_torch(layer, operands, wanted)
    names = [name for name, keep in zip(PASSES, wanted, strict=True) if keep]
    _, *others = runs
    for other in others:
        for name, result, theirs in zip(names, runs["ours"](), runs[other](), strict=True):
            what = f"{layer.name}, {name}, against {other}"
            common.check_agreement(what, result, theirs, common.tolerance(dtype))
    return timing.measure(runs, options.seconds, warm=bool(others))


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.parser(__doc__)
    add_file_option(parser)
    parser.add_argument("--dtype", choices=common.DTYPES, default="f32")
    parser.add_argument("--passes", action="store_true", help="time each pass alone instead")
    parser.add_argument("--fast-math", action="store_true", help="also time ours under fast_math")
    options = parser.parse_args(argv)
    dtype = common.DTYPES[options.dtype]
    parts = (
        {f" {name}": wanted for name, wanted in PASSES.items()}
        if options.passes
        else {"": TRAINING}
    )
    rows = {x.name + part: (x, wanted) for x in read(options) for part, wanted in parts.items()}

    what = "Each pass" if options.passes else "Forward plus both gradients"
    common.heading(f"{what}, {options.dtype}, in milliseconds", options)
    ceilings = common.Ceilings.measure(dtype, options)
    peers = [common.PEERS[peer] for peer in options.peers]
    header = ["layer", "ours", *peers, *["speed-up"] * bool(peers), "floor", "ours / floor"]
    header += ["fast_math", "its speed-up"] * options.fast_math
    table = timing.Table(header, rows)
    ratios, distances, fast_ratios = {}, {}, {}
    for name, (layer, wanted) in rows.items():
        times = _times(layer, wanted, options)
        cells = [timing.milliseconds(times[who]) for who in ("ours", *options.peers)]
        baseline = min((times[peer] for peer in options.peers), default=times["ours"])
        if peers:
            ratios[name] = baseline / times["ours"]
            cells.append(f"{ratios[name]:.2f}")
        moved_bytes = layer.elements * np.dtype(dtype).itemsize
        floor = sum(wanted) * ceilings.floor(layer.operations, moved_bytes)
        distances[name] = times["ours"] / floor
        cells += [timing.milliseconds(floor), f"{distances[name]:.2f}"]
        if options.fast_math:
            fast_ratios[name] = baseline / times["fast_math"]
            cells += [timing.milliseconds(times["fast_math"]), f"{fast_ratios[name]:.2f}"]
        table.row(name, *cells)
    if peers:
        timing.summary("Speed-up over the better peer", ratios)
    if options.fast_math:
        over = "the better peer" if peers else "our default"
        timing.summary(f"Under fast_math, speed-up over {over}", fast_ratios)
    timing.summary("Time over the floor", distances, worst=max)
    print(ceilings)


if __name__ == "__main__":
    main()
