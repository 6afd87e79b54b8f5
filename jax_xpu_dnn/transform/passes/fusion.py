"""The pass that moves the elementwise operations after a contraction into its epilogue."""

from __future__ import annotations

import dataclasses
import functools

import jax
import numpy as np

from jax_xpu_dnn import primitives
from jax_xpu_dnn.core.call import Call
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
    order = (*kept, *(axis for axis in range(chain.contraction_type.ndim) if axis not in kept))
    problem = call.problem.with_axes(2, order)
    return None if problem is None else (problem, order)


def _run(platform: str, chain: Chain, call: Call, *values: jax.Array) -> jax.Array:
    """Takes the contraction's operands, then the chain's sources."""
    count = len(chain.eqns[0].invars)
    own, others = values[:count], values[count:]
    real_type = call.real_type(own)
    problem, move = call.problem, chain.move
    order = axes.identity(chain.contraction_type.ndim)
    if not call.is_fused and (transposed := _with_free_transpose(chain, call)):
        # The transpose is not free if it leaves too few columns for the kernels' vectors.
        transposed_call = dataclasses.replace(call, problem=transposed[0])
        if not as_written.is_left_to_xla(transposed_call, own, platform):
            problem, order = transposed
            move = axes.compose(axes.invert(order, len(order)), move)
    operands = chain.step_operands(others, real_type, order)
    call = dataclasses.replace(call, problem=problem, steps=call.steps + chain.steps)
    return axes.apply(primitives.bind(call, *own, *operands), move)


def fuse(graph: Graph, context: Context) -> Graph:
    """Without `context.fuses`, it only folds transposes into the results of matmuls."""
    taken: set[int] = set()
    replacements = []
    # Backwards, so that the sum of two contractions goes to the later one, which reads the other.
    for eqn in reversed(graph.eqns):
        call = call_of(eqn)
        if call is None or len(eqn.outvars) > 1:
            continue
        room = chains.MAX_STEPS - len(call.steps) if context.fuses and _takes_steps(call) else 0
        chain = chains.longest(graph, Chain.of(eqn), taken, room)
        if chain.steps or (len(chain.eqns) > 1 and _with_free_transpose(chain, call)):
            taken.update(map(id, chain.eqns))
            # The call stands where its last equation stood, so that all its operands exist.
            run = functools.partial(_run, context.platform, chain, call)
            replacements.append(Replacement(chain.eqns[-1], run, [*eqn.invars, *chain.sources]))
    return rebuild(graph, replacements)
