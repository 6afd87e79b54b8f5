"""The pass that moves the elementwise operations after one of our calls into its epilogue.

    before:  y = relu(matmul(x, w) + bias)
    after:   y = matmul(x, w, bias, steps=[add, relu])

The steps apply to a call's first result. Any others are passed on as they are.
"""

from __future__ import annotations

import dataclasses
import functools

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from jax_xpu_dnn import primitives
from jax_xpu_dnn.core.call import Call
from jax_xpu_dnn.core.permutations import inverse
from jax_xpu_dnn.core.problem import Problem
from jax_xpu_dnn.core.types import FLOAT_TYPES, Shape
from jax_xpu_dnn.transform.context import Context
from jax_xpu_dnn.transform.graph import axes
from jax_xpu_dnn.transform.graph.graph import Graph, Replacement, rebuild
from jax_xpu_dnn.transform.passes import as_written, chains
from jax_xpu_dnn.transform.passes.chains import Chain
from jax_xpu_dnn.transform.passes.contractions import call_of


def _takes_steps(call: Call) -> bool:
    # In f64 our activations take one element at a time, and XLA's take a vector.
    is_slower = call.out_dtype == np.float64 and call.backend == "auto"
    return call.out_dtype in FLOAT_TYPES and call.problem.takes_steps and not is_slower


def _with_free_transpose(chain: Chain, call: Call) -> tuple[Problem, Shape] | None:
    """The problem that writes its axes in the order of the chain's end, and that order."""
    kept = [axis for axis in chain.move if axis is not None]
    order = (*kept, *(axis for axis in range(chain.call_type.ndim) if axis not in kept))
    problem = call.problem.with_axes(2, order)
    return None if problem is None else (problem, order)


def _run(platform: str, chain: Chain, call: Call, *values: jax.Array) -> list[jax.Array]:
    """Takes the call's operands, then the chain's sources."""
    count = len(chain.eqns[0].invars)
    given, sources = values[:count], values[count:]
    problem, move = call.problem, chain.move
    order = axes.identity(chain.call_type.ndim)
    if not call.is_fused and (transposed := _with_free_transpose(chain, call)):
        # The transpose is not free if it leaves too few columns for the kernels' vectors.
        transposed_call = dataclasses.replace(call, problem=transposed[0])
        if not as_written.is_left_to_xla(transposed_call, given, platform):
            problem, order = transposed
            move = axes.compose(inverse(order), move)
    operands = chain.step_operands(sources, call.real_type(given), order)
    call = dataclasses.replace(call, problem=problem, steps=call.steps + chain.steps)
    first, *others = primitives.bind_all(call, *given, *operands)
    return [axes.apply(first, move), *others]


def _deadline(graph: Graph, eqn: JaxprEqn) -> int:
    """The position at which one of the call's further results is first needed."""
    first_users = (user for var in eqn.outvars[1:] for user in graph.users(var)[:1])
    return min(map(graph.position, first_users), default=len(graph.eqns))


def fuse(graph: Graph, context: Context) -> Graph:
    """Without `context.fuses`, it only folds transposes into the results of matmuls."""
    taken: set[int] = set()
    replacements = []
    # Backwards, so that the sum of two contractions goes to the later one, which reads the other.
    for eqn in reversed(graph.eqns):
        call = call_of(eqn)
        if call is None or call.keep_accumulator:
            continue
        room = chains.MAX_STEPS - len(call.steps) if context.fuses and _takes_steps(call) else 0
        deadline = _deadline(graph, eqn)
        chain = chains.longest(graph, Chain.of(eqn), taken, room, deadline)
        if chain.steps or (len(chain.eqns) > 1 and _with_free_transpose(chain, call)):
            taken.update(map(id, chain.eqns))
            # The call moves down, to where the operands of all its steps exist.
            place = graph.eqns[min(graph.position(chain.eqns[-1]), deadline)]
            run = functools.partial(_run, context.platform, chain, call)
            operands, results = [*eqn.invars, *chain.sources], [chain.result, *eqn.outvars[1:]]
            replacements.append(Replacement(place, run, operands, results))
    return rebuild(graph, replacements)
