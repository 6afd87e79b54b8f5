"""Forward plus both gradients of each layer, beside stock JAX and PyTorch."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

import numpy as np

from benchmarks import common, timing
from benchmarks.layer import (
    PASSES,
    TRAINING,
    Layer,
    Wanted,
    add_file_option,
    in_torch,
    passes,
    read,
)


def _times(layer: Layer, wanted: Wanted, options: argparse.Namespace) -> dict[str, float]:
    dtype = common.DTYPES[options.dtype]
    operands = layer.operands(dtype)
    runs = {"ours": common.compiled(passes(layer.ours, wanted), *operands, backend=options.backend)}
    if "jax" in options.peers:
        runs["jax"] = common.compiled(passes(layer.stock, wanted), *operands)
    if "torch" in options.peers:
        runs["torch"] = in_torch(layer, operands, wanted)
    names = [name for name, keep in zip(PASSES, wanted, strict=True) if keep]
    for peer in options.peers:
        for name, ours, theirs in zip(names, runs["ours"](), runs[peer](), strict=True):
            what = f"{layer.name}, {name}, against {peer}"
            common.check_agreement(what, ours, theirs, common.tolerance(dtype))
    return timing.measure(runs, options.seconds, warm=bool(options.peers))


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.parser(__doc__)
    add_file_option(parser)
    parser.add_argument("--dtype", choices=common.DTYPES, default="f32")
    parser.add_argument("--passes", action="store_true", help="time each pass alone instead")
    options = parser.parse_args(argv)
    dtype = common.DTYPES[options.dtype]
    parts = {f" {name}": own for name, own in PASSES.items()} if options.passes else {"": TRAINING}
    rows = {x.name + part: (x, own) for x in read(options) for part, own in parts.items()}

    what = "Each pass" if options.passes else "Forward plus both gradients"
    common.heading(f"{what}, {options.dtype}, in milliseconds", options)
    ceilings = common.Ceilings.measure(dtype, options)
    peers = [common.PEERS[peer] for peer in options.peers]
    header = ["layer", "ours", *peers, *["speed-up"] * bool(peers), "floor", "ours / floor"]
    table = timing.Table(header, rows)
    ratios, distances = {}, {}
    for name, (layer, wanted) in rows.items():
        times = _times(layer, wanted, options)
        cells = [timing.milliseconds(times[who]) for who in ("ours", *options.peers)]
        if peers:
            ratios[name] = min(times[peer] for peer in options.peers) / times["ours"]
            cells.append(f"{ratios[name]:.2f}")
        moved_bytes = layer.elements * np.dtype(dtype).itemsize
        floor = sum(wanted) * ceilings.floor(layer.operations, moved_bytes)
        distances[name] = times["ours"] / floor
        table.row(name, *cells, timing.milliseconds(floor), f"{distances[name]:.2f}")
    if peers:
        timing.summary("Speed-up over the better peer", ratios)
    timing.summary("Time over the floor", distances, worst=max)
    print(ceilings)


if __name__ == "__main__":
    main()
