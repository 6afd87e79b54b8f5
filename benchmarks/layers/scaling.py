"""How our time and memory grow with ten times the batch, and with ten times the image area."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from benchmarks import common
from benchmarks.layers import memory
from benchmarks.layers.layer import TRAINING, Layer, parse_options, passes, read
from models import timing

_FACTOR = 10


def _enlarged(layer: Layer) -> dict[str, Layer]:
    per_axis = _FACTOR ** (1 / len(layer.spatial))
    spatial = tuple(round(size * per_axis) for size in layer.spatial)
    return {
        "as listed": layer,
        "batch": dataclasses.replace(layer, batch=_FACTOR * layer.batch),
        "area": dataclasses.replace(layer, spatial=spatial),
    }


def main(argv: Sequence[str] | None = None) -> None:
    options = parse_options(__doc__, argv)
    layers = read(options)
    common.heading(f"Forward plus both gradients at ten times the work, {options.dtype}", options)
    print("Time per operation over that of the listed size; extra memory in megabytes.\n")
    header = ["layer", "time, batch", "time, area", "memory", "memory, batch", "memory, area"]
    table = timing.Table(header, (layer.name for layer in layers))
    ratios = {"batch": {}, "area": {}}
    for layer in layers:
        sizes, step = _enlarged(layer), passes(layer.ours, TRAINING)
        extra = [memory.extra_bytes(each, options) for each in sizes.values()]
        dtype = common.DTYPES[options.dtype]
        runs = {
            name: common.compiled(step, *each.operands(dtype), backend=options.backend)
            for name, each in sizes.items()
        }
        times = timing.measure(runs, options.seconds / 2)
        rates = {name: times[name] / each.operations for name, each in sizes.items()}
        for name, by_layer in ratios.items():
            by_layer[layer.name] = rates[name] / rates["as listed"]
        cells = (f"{by_layer[layer.name]:.2f}" for by_layer in ratios.values())
        table.row(layer.name, *cells, *map(memory.megabytes, extra))
    for name, by_layer in ratios.items():
        timing.summary(f"Time per operation at ten times the {name}", by_layer, worst=max)


if __name__ == "__main__":
    main()
