"""The pass that gives our threads the gates between our calls, as in squeeze-and-excitation.

    before:  convolution(convolution(x, w) * gate[:, None, None, :], v)
    after:   convolution(elementwise(convolution(x, w), gate, steps=[mul]), v)

XLA cannot fuse such a product with anything. It wakes threads of its own for it, while ours wait.
"""

from __future__ import annotations

import functools
import math

import jax
from jax.extend.core import JaxprEqn

from jax_xpu_dnn import compat, primitives
from jax_xpu_dnn.core.epilogue import Step
from jax_xpu_dnn.core.types import FLOAT_TYPES
from jax_xpu_dnn.operations.elementwise import one_step
from jax_xpu_dnn.transform.context import Context
from jax_xpu_dnn.transform.graph import axes
from jax_xpu_dnn.transform.graph.graph import Graph, Replacement, aval, rebuild
from jax_xpu_dnn.transform.passes.contractions import call_of

_FEWEST_ELEMENTS = 1 << 15
_FEWEST_COLUMNS = 16


def _run(move: axes.Move, x: jax.Array, gate: jax.Array) -> jax.Array:
    # "auto" would leave a product to XLA, since it cannot see that nothing fuses with this one.
    call, operands = one_step(Step("mul"), "native", x, axes.apply(gate, move))
    return primitives.bind(call, *operands)


def _replacement(graph: Graph, eqn: JaxprEqn) -> Replacement | None:
    result = aval(eqn.outvars[0])
    shape = compat.known_shape(result.shape)
    if (
        result.dtype not in FLOAT_TYPES
        or math.prod(shape) < _FEWEST_ELEMENTS
        or shape[-1] < _FEWEST_COLUMNS
        or any(compat.is_partitioned(aval(x)) or aval(x).dtype != result.dtype for x in eqn.invars)
        or not all(user and call_of(user) for user in graph.users(eqn.outvars[0]))
    ):
        return None
    for x, other in eqn.invars, eqn.invars[::-1]:
        producer = graph.producer(x)
        gate, move = axes.before_broadcasts(graph, other, result.ndim)
        is_small = 1 < math.prod(compat.known_shape(aval(gate).shape)) < math.prod(shape)
        if producer and call_of(producer) and aval(x) == result and is_small:
            return Replacement(eqn, functools.partial(_run, move), [x, gate])
    return None


def replace(graph: Graph, context: Context) -> Graph:
    if not (context.fuses and context.runs_on_cpu_kernels):
        return graph
    products = (eqn for eqn in graph.eqns if compat.known_name(eqn) == "mul")
    return rebuild(graph, list(filter(None, (_replacement(graph, eqn) for eqn in products))))
