"""Our bf16 against our f32, forward plus both gradients."""

from __future__ import annotations

from collections.abc import Sequence

from benchmarks import common
from benchmarks.layers.layer import TRAINING, add_file_option, passes, read
from models import timing


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.parser(__doc__, peers=False)
    add_file_option(parser)
    options = parser.parse_args(argv)
    layers = read(options)
    common.heading("Forward plus both gradients, bf16 against f32, in milliseconds", options)
    table = timing.Table(["layer", "bf16", "f32", "speed-up"], (x.name for x in layers))
    ratios = {}
    for layer in layers:
        step = passes(layer.ours, TRAINING)
        runs = {
            name: common.compiled(step, *layer.operands(dtype), backend=options.backend)
            for name, dtype in reversed(common.DTYPES.items())
        }
        times = timing.measure(runs, options.seconds)
        ratios[layer.name] = times["f32"] / times["bf16"]
        table.row(
            layer.name, *map(timing.milliseconds, times.values()), f"{ratios[layer.name]:.2f}"
        )
    timing.summary("Speed-up of bf16", ratios)


if __name__ == "__main__":
    main()
