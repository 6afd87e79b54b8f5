"""The pass that writes an enlargement by a whole factor without indices.

    before:  gather(x, [0, 0, 1, 1, ...])         scatter_add(zeros, [0, 0, 1, 1, ...], dy)
    after:   repeat(x, 2)                         dy[0::2] + dy[1::2]

`jax.image.resize` spells its "nearest" so, and XLA's scatter takes one core, or a GPU's atomics.
"""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jax_xpu_dnn import compat
from jax_xpu_dnn.core.types import FLOAT_TYPES, accumulator_type
from jax_xpu_dnn.transform.context import Context
from jax_xpu_dnn.transform.graph.graph import Graph, Replacement, aval, rebuild
from jax_xpu_dnn.transform.graph.indices import known_indices

_FEWEST_ELEMENTS = 1 << 15
_LARGEST_FACTOR = 8
_MOST_AXES = 5  # The gradient of a repeat is a sum, and jaxlib 0.10.2 crashes on some of 7 axes.


def _repeat(axis: int, factor: int, x: jax.Array) -> jax.Array:
    """The casts cost nothing, and keep the sums of a later gradient out of 16 bits."""
    return jnp.repeat(x.astype(accumulator_type(x.dtype)), factor, axis).astype(x.dtype)


def _sum_of_repeats(axis: int, factor: int, dy: jax.Array) -> jax.Array:
    wide = dy.astype(accumulator_type(dy.dtype))
    terms = (lax.slice_in_dim(wide, start, None, factor, axis) for start in range(factor))
    return functools.reduce(lax.add, terms).astype(dy.dtype)


def _replacement(graph: Graph, eqn: JaxprEqn) -> Replacement | None:
    is_gather, (x, indices) = eqn.primitive.name == "gather", eqn.invars[:2]
    small, large = aval(x), aval(eqn.outvars[0] if is_gather else eqn.invars[2])
    window, dropped, indexed, *batching = eqn.params["dimension_numbers"]
    if len(indexed) != 1 or dropped != indexed or any(batching) or small.ndim != large.ndim:
        return None
    (axis,) = indexed
    others = tuple(index for index in range(small.ndim) if index != axis)
    if (
        any(map(jax.export.is_symbolic_dim, (*small.shape, *large.shape)))
        or large.ndim > _MOST_AXES
        or large.size < _FEWEST_ELEMENTS
        or window != others
        or any(small.shape[index] != large.shape[index] for index in others)
        or small.dtype not in FLOAT_TYPES
        or any(compat.is_partitioned(x) or x.weak_type for x in (small, large))
        or not (is_gather or graph.scalar(x) == 0)
        or not 0 < small.shape[axis] < large.shape[axis] <= _LARGEST_FACTOR * small.shape[axis]
    ):
        return None
    factor = large.shape[axis] // small.shape[axis]
    wanted = np.arange(small.shape[axis]).repeat(factor)[:, None]
    if not np.array_equal(known_indices(graph, indices), wanted):
        return None
    function, operand = (_repeat, x) if is_gather else (_sum_of_repeats, eqn.invars[2])
    return Replacement(eqn, functools.partial(function, axis, factor), [operand])


def replace(graph: Graph, context: Context) -> Graph:
    if context.platform not in ("cpu", "cuda"):
        return graph
    found = (eqn for eqn in graph.eqns if compat.known_name(eqn) in ("gather", "scatter-add"))
    return rebuild(graph, list(filter(None, (_replacement(graph, eqn) for eqn in found))))
