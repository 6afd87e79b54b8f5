"""The pass that moves the elementwise operations after a contraction into its epilogue."""

from __future__ import annotations

import dataclasses
import functools

import jax
import numpy as np

from jax_xpu_dnn import primitives
from jax_xpu_dnn.problem import FLOAT_TYPES, Call, Convolution, Matmul, Pass, accumulator_type
from jax_xpu_dnn.transform import as_written, axes, chains
from jax_xpu_dnn.transform.chains import Chain
from jax_xpu_dnn.transform.contractions import call_of
from jax_xpu_dnn.transform.graph import Graph, Replacements, rebuild


def _takes_steps(call: Call) -> bool:
    is_weight_gradient = isinstance(call.problem, Convolution) and call.problem.kind is Pass.WEIGHTS
    # In f64 our activations take one element at a time, and XLA's take a vector.
    is_slower = call.out_dtype == np.float64 and call.backend == "auto"
    return call.out_dtype in FLOAT_TYPES and not (is_weight_gradient or is_slower)


def _run(chain: Chain, call: Call, *values: jax.Array) -> jax.Array:
    """Takes the contraction's operands, then the chain's sources."""
    count = len(chain.eqns[0].invars)
    own, others = values[:count], values[count:]
    real_type = accumulator_type(own[0].dtype, own[1].dtype)
    problem, move = call.problem, chain.move
    order = axes.identity(chain.contraction_type.ndim)
    if isinstance(problem, Matmul) and not call.is_fused:
        # A matmul writes its axes in any order, so a transpose of its result is free.
        kept = [axis for axis in move if axis is not None]
        labels = [*kept, *axes.dropping(kept, len(order))]
        result = tuple(problem.result[axis] for axis in labels if axis is not None)
        transposed = dataclasses.replace(problem, result=result)
        # Unless that leaves too few columns for the kernels' vectors.
        if not as_written.is_left_to_xla(dataclasses.replace(call, problem=transposed), own):
            problem, order = transposed, tuple(labels)
            move = axes.compose(axes.invert(order, len(order)), move)
    operands = chain.step_operands(others, real_type, order)
    call = dataclasses.replace(call, problem=problem, steps=call.steps + chain.steps)
    return axes.apply(primitives.bind(call, *own, *operands), move)


def fuse(graph: Graph, *, with_steps: bool) -> Graph:
    """Without `with_steps`, it only folds transposes into the results of matmuls."""
    taken: set[int] = set()
    replacements: Replacements = {}
    # Last first: of two contractions that meet in a sum, the earlier has then been stored anyway.
    for eqn in reversed(graph.eqns):
        call = call_of(eqn)
        if call is None or call.keep_accumulator:
            continue
        room = chains.MAX_STEPS - len(call.steps) if with_steps and _takes_steps(call) else 0
        chain = chains.longest(graph, Chain.of(eqn), taken, room)
        if chain.steps or (len(chain.eqns) > 1 and isinstance(call.problem, Matmul)):
            taken.update(map(id, chain.eqns))
            # The call stands where its last equation stood, so that all its operands exist.
            run = functools.partial(_run, chain, call)
            replacements[id(chain.eqns[-1])] = run, [*eqn.invars, *chain.sources]
    return rebuild(graph, replacements)
