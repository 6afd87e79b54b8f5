"""Layers that dequantize their weights, under `accelerate`: beside `jax.jit`, and our f32.

Each row runs over enough different weights to fill 256 MB in f32, as a model does.
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np

import jax_xpu_dnn as xdnn
from benchmarks import common
from models import timing

DEPTH, COLUMNS, GROUP, LAYERS = 2048, 2048, 32, 16


def in_groups(x, values, scale):
    groups = values.reshape(-1, GROUP, COLUMNS).astype(x.dtype)
    return x @ (groups * scale[:, None]).reshape(DEPTH, COLUMNS)


def outputs_first(x, values, scale):
    groups = values.reshape(COLUMNS, -1, GROUP).astype(x.dtype)
    return x @ (groups * scale.reshape(COLUMNS, -1, 1)).reshape(COLUMNS, DEPTH).T


def from_bytes(x, packed, scale):
    values = jnp.stack([packed & 15, packed >> 4], 1).astype(x.dtype) - 8
    return in_groups(x, values, scale)


# With the type of the values, and how many of them one element holds.
SPELLINGS = {
    "int8": (in_groups, np.int8, 1),
    "int4": (in_groups, jnp.int4, 1),
    "int4, outputs first": (outputs_first, jnp.int4, 1),
    "nibbles in uint8": (from_bytes, np.uint8, 2),
}


def network(layer, x, weights):
    for own in weights:
        x = layer(x, *own)
    return x


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 128])
    parser.add_argument("--seconds", type=float, default=0.5, help="for each row and contender")
    options = parser.parse_args()
    generator = np.random.default_rng(0)
    values = generator.integers(-8, 8, (DEPTH, COLUMNS), np.int8)
    scale = np.full((DEPTH // GROUP, COLUMNS), 0.2 / DEPTH**0.5, np.float32)
    floats = [(jnp.array(values * scale[0]),) for _ in range(LAYERS)]
    in_f32 = xdnn.accelerate(functools.partial(network, jnp.matmul))
    print(f"{timing.processor()}; {LAYERS} layers of {DEPTH}x{COLUMNS}. In ms.\n")
    header = ["weights, rows", "jax.jit", "our f32", "accelerate", "over jax.jit", "over our f32"]
    table = timing.Table(header, (f"{name}, {max(options.rows)}" for name in SPELLINGS))
    for name, (layer, dtype, count) in SPELLINGS.items():
        stored = values[: DEPTH // count].astype(dtype)
        weights = [(jnp.array(stored), jnp.array(scale)) for _ in range(LAYERS)]
        function = functools.partial(network, layer)
        for rows in options.rows:
            x = generator.standard_normal((rows, DEPTH), np.float32)
            stock, ours = (
                functools.partial(f(function), x, weights) for f in (jax.jit, xdnn.accelerate)
            )
            common.check_agreement(name, ours(), stock(), 1e-4)
            runs = {"stock": stock, "f32": functools.partial(in_f32, x, floats), "ours": ours}
            times = timing.measure(runs, options.seconds)
            ratios = (f"{times[other] / times['ours']:.2f}" for other in ("stock", "f32"))
            table.row(f"{name}, {rows}", *map(timing.milliseconds, times.values()), *ratios)


if __name__ == "__main__":
    main()
