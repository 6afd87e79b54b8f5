"""Small operations inside `scan` under "auto", beside stock JAX: what a call costs."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import jax_xpu_dnn as xdnn
from benchmarks import common
from benchmarks.layers.layer import Layer, Shape
from models import timing

_STEPS = 100


@dataclasses.dataclass(frozen=True)
class Recurrence:
    """`x = tanh(stock(x, w))`, again and again."""

    name: str
    x: Shape
    w: Shape
    stock: Callable[[jax.Array, jax.Array], jax.Array]

    def loop(self, x: jax.Array, w: jax.Array) -> jax.Array:
        return lax.scan(lambda x, _: (jnp.tanh(self.stock(x, w)), None), x, length=_STEPS)[0]

    def gradient(self, x: jax.Array, w: jax.Array) -> Any:
        return jax.grad(lambda w: self.loop(x, w).sum())(w)


def _recurrences() -> Iterator[Recurrence]:
    for rows in (1, 8, 64):
        for width in (4, 16, 64, 128, 256, 512):
            shapes = (rows, width), (width, width)
            yield Recurrence(f"dense_{rows}x{width}", *shapes, jnp.matmul)
            yield Recurrence(f"transposed_{rows}x{width}", *shapes, lambda x, w: x @ w.T)
    for width in (4, 16, 32, 64):
        yield Recurrence(f"batched_8x{width}x{width}", *[(8, width, width)] * 2, jnp.matmul)
    for size in ((4,), (64,), (4, 4), (16, 16), (64, 64)):
        for channels, groups in ((1, 1), (4, 1), (16, 1), (4, 4), (16, 16)):
            kind = "depthwise" if groups > 1 else "convolution"
            name = "x".join(map(str, (*size, channels)))
            layer = Layer(f"{kind}_{name}", 1, size, channels, channels, 3, 1, 1, groups, 0)
            yield Recurrence(layer.name, *layer.shapes[:2], layer.stock)


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.parser(__doc__, peers=False)
    parser.add_argument("--dtype", choices=common.DTYPES, default="f32")
    options = parser.parse_args(argv)
    dtype = common.DTYPES[options.dtype]
    rows = common.select(list(_recurrences()), options.rows)
    common.heading(f"A step of a scan, {options.dtype}, in microseconds", options)
    columns = ("ours", "JAX", "speed-up")
    header = ["operation", *columns, *(f"gradient, {column}" for column in columns)]
    table = timing.Table(header, (row.name for row in rows))
    ratios = {}
    for row in rows:
        # Of about norm 1, so that the values neither saturate nor become subnormal.
        terms = row.w[-1] if row.name.startswith("batched") else math.prod(row.w[:-1])
        operands = common.normal(row.x, dtype), common.normal(row.w, dtype, 1) / math.sqrt(terms)
        cells = []
        for name, function in ((row.name, row.loop), (f"gradient of {row.name}", row.gradient)):
            runs = {
                "ours": common.compiled(
                    xdnn.accelerate(function), *operands, backend=options.backend
                ),
                "jax": common.compiled(function, *operands),
            }
            times = timing.measure(runs, options.seconds / 10)
            ratios[name] = times["jax"] / times["ours"]
            cells += [f"{time / _STEPS * 1e6:.2f}" for time in times.values()]
            cells.append(f"{ratios[name]:.2f}")
        table.row(row.name, *cells)
    timing.summary("Speed-up over stock JAX", ratios)


if __name__ == "__main__":
    main()
