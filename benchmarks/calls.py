"""What a call of an accelerated function costs in Python, beside the usual way to jit it."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from flax import nnx

import jax_xpu_dnn as xdnn
from models import timing

_LAYERS = 500  # Of two leaves each.


class _Stack(nnx.Module):
    def __init__(self) -> None:
        self.layers = nnx.List(nnx.Linear(2, 2, rngs=nnx.Rngs(0)) for _ in range(_LAYERS))


def _first(*args: Any) -> jax.Array:
    return args[0] + 1


def _increment(x: jax.Array, tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf + x, tree)


def _rows() -> Iterator[tuple[str, Any, Any, tuple[Any, ...]]]:
    """A name, the peer, the function, and the arguments after the first."""
    layers = {f"layer_{i}": {"w": jnp.ones(2), "b": jnp.ones(2)} for i in range(_LAYERS)}
    yield "one array", jax.jit, _first, ()
    yield "1000 leaves in", jax.jit, _first, (layers,)
    yield "1000 leaves in a list", jax.jit, _first, (jax.tree.leaves(layers),)
    yield "1000 leaves in and out", jax.jit, _increment, (layers,)
    flagged = functools.partial(jax.jit, static_argnums=3)
    yield "1000 leaves, a float and a flag", flagged, _first, (layers, 0.5, True)
    linear = [eqx.nn.Linear(2, 2, key=jax.random.key(0)) for _ in range(_LAYERS)]
    yield "Equinox layers, beside jax.jit", jax.jit, _first, (linear,)
    yield "Equinox, beside filter_jit", eqx.filter_jit, _first, (linear, jax.nn.relu)
    yield "nnx model, beside nnx.jit", nnx.jit, _first, (_Stack(),)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1.0, help="for each row and contender")
    options = parser.parse_args(argv)
    print(f"\n### A call, in microseconds\n\n{timing.processor()}; jax {jax.__version__}.\n")
    rows = list(_rows())
    table = timing.Table(["arguments", "ours", "peer", "ours / peer"], (row[0] for row in rows))
    for name, peer, function, args in rows:
        runs = {
            who: functools.partial(_timed, wrap(function), jnp.ones(2), *args)
            for who, wrap in (("ours", xdnn.accelerate), ("peer", peer))
        }
        ours, theirs = timing.measure(runs, options.seconds).values()
        table.row(name, f"{ours * 1e6:.0f}", f"{theirs * 1e6:.0f}", f"{ours / theirs:.2f}")


def _timed(function: Any, *args: Any) -> jax.Array:
    """Gives one array to wait for, since waiting for a thousand would be most of the time."""
    result = function(*args)
    return result["layer_0"]["w"] if isinstance(result, dict) else result


if __name__ == "__main__":
    main()
