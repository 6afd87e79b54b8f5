"""What the first call of ResNet-50's training step costs, beside `jax.jit`."""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

import jax_xpu_dnn as xdnn
from models import flax_networks, timing


def _stages(wrap: Callable[..., Any], arguments: Sequence[Any]) -> list[float]:
    """The seconds that tracing, lowering and compiling take, with nothing cached."""
    jax.clear_caches()
    step = wrap(flax_networks.training_step(flax_networks.ResNet50()))
    start = time.perf_counter()
    traced = step.trace(*arguments)
    after_tracing = time.perf_counter()
    lowered = traced.lower()
    after_lowering = time.perf_counter()
    lowered.compile()
    return list(np.diff([start, after_tracing, after_lowering, time.perf_counter()]))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3, help="of which the fastest counts")
    options = parser.parse_args(argv)
    variables = jax.eval_shape(lambda: flax_networks.seeded_variables(flax_networks.ResNet50()))
    images = jax.ShapeDtypeStruct((options.batch, 224, 224, 3), np.float32)
    arguments = variables, images, jax.ShapeDtypeStruct((options.batch,), np.int32)

    rounds = [
        [_stages(wrap, arguments) for wrap in (xdnn.accelerate, jax.jit)]
        for _ in range(options.rounds)
    ]
    ours, stock = ([*best, sum(best)] for best in np.min(rounds, axis=0))
    print(
        f"\n### Compiling ResNet-50's training step, in seconds\n\n{timing.processor()}; ", end=""
    )
    print(f"jax {jax.__version__}; batch {options.batch}.\n")
    names = ["tracing", "lowering", "compiling", "all three"]
    table = timing.Table(["stage", "ours", "jax.jit", "ours / jax.jit"], names)
    for name, mine, theirs in zip(names, ours, stock, strict=True):
        table.row(name, f"{mine:.2f}", f"{theirs:.2f}", f"{mine / theirs:.2f}")


if __name__ == "__main__":
    main()
