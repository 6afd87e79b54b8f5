"""The pass that lets XLA run a training step's many tiny loops in a few GPU kernels.

    before:  w.astype(bf16)                      0.9 * mean + 0.1 * batch_mean
    after:   where(yes, w, 0).astype(bf16)       where(yes, 0.9 * mean + 0.1 * batch_mean, 0)

The cast of a layer's weights, and the update of a small array of state, each take a kernel that is
all launch. XLA joins independent loops of one size only if they read a common array. `yes` is one,
which is true behind a barrier, so no bit changes.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jax_xpu_dnn import compat
from jax_xpu_dnn.transform.context import Context
from jax_xpu_dnn.transform.graph.graph import Graph, Replacement, aval, rebuild, variables
from jax_xpu_dnn.transform.passes.contractions import is_layer

# A longer loop hides its launch. Joined updates also wait for each other, with their operands.
_LARGEST_CAST, _LARGEST_UPDATE = 1 << 21, 1 << 13

_FEWEST_LOOPS = 8  # `yes` takes a kernel too.

_LONGEST_UPDATE = 3  # In equations, from the old value to the new.


def _is_small(value: Var, largest: int) -> bool:
    array = aval(value)
    if not isinstance(array, jax.core.ShapedArray) or not jnp.issubdtype(array.dtype, jnp.floating):
        return False
    if (
        array.weak_type
        or compat.defers_a_sum(array)
        or array.memory_space != jax.memory.Space.Device
    ):
        return False
    return all(isinstance(size, int) for size in array.shape) and 1 < array.size <= largest


def _casts(graph: Graph) -> list[JaxprEqn]:
    """Those of the weights that both passes read, and beside such those of the biases.

    XLA folds any other cast into the one operation that reads it.
    """
    users = (eqn for array in graph.inputs for eqn in graph.users(array) if eqn)
    weights, biases = [], []
    for eqn in (eqn for eqn in users if compat.known_name(eqn) == "convert_element_type"):
        (cast,) = eqn.outvars
        readers = list(filter(None, graph.users(cast)))
        if len(readers) > 1 and any(map(is_layer, readers)) and _is_small(cast, _LARGEST_CAST):
            weights.append(eqn)
        elif readers and _is_small(cast, _LARGEST_UPDATE) and aval(cast).dtype.itemsize == 2:
            biases.append(eqn)
    return weights and weights + biases


def _updates_state(graph: Graph, value: Var, inputs: set[Var], steps: int) -> bool:
    eqn = graph.producer(value)
    if eqn is None or not steps or compat.known_name(eqn) not in compat.ELEMENTWISE:
        return value in inputs
    alike = (x for x in variables(eqn.invars) if aval(x).shape == aval(value).shape)
    return any(_updates_state(graph, x, inputs, steps - 1) for x in alike)


def _updates(graph: Graph) -> Iterator[JaxprEqn]:
    inputs = set(graph.inputs)
    for value in dict.fromkeys(variables(graph.outputs)):
        eqn = graph.producer(value)
        is_loop = not any(graph.users(value)) and _is_small(value, _LARGEST_UPDATE)
        if eqn and is_loop and _updates_state(graph, value, inputs, _LONGEST_UPDATE):
            yield eqn


def _yes() -> jax.Array:
    """It has two elements, since XLA does not count a scalar as a common array."""
    return lax.optimization_barrier(jnp.ones(2, bool))  # type: ignore[no-any-return]


def _tied(primitive: Any, params: Any, yes: jax.Array, *operands: jax.Array) -> jax.Array:
    (result,) = compat.bind(primitive, *operands, **dict(params))
    return jnp.where(yes[0], result, jnp.zeros_like(result))


def share(graph: Graph, context: Context) -> Graph:
    if not (context.fuses and context.runs_on_cuda_by_choice) or context.in_control_flow:
        return graph
    loops = [*_casts(graph), *_updates(graph)]
    if len(loops) < _FEWEST_LOOPS:
        return graph
    first = min(loops, key=graph.position)
    with compat.settings_of(first):
        yes = Var(jax.make_jaxpr(_yes)().out_avals[0])
    tied = (
        Replacement(
            eqn,
            functools.partial(_tied, eqn.primitive, tuple(eqn.params.items())),
            [yes, *eqn.invars],
        )
        for eqn in loops
    )
    return rebuild(graph, [Replacement(first, _yes, [], [yes]), *tied])
