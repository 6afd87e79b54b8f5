"""The pass that gives our kernels the forward half of a batch norm in training.

    before:  y = convolution(x, w);  relu((y - mean(y)) * scale + bias)
    after:   y = convolution(x, w);  elementwise(y, steps=[sub mean(y), mul scale, add bias, relu])

The statistics stay with XLA. The gain is in memory: the result lives until the backward pass, so it
lands on fresh pages, and our kernels ask for huge ones. The backward pass keeps the equations that
it needs, which XLA recomputes inside its own loops.
"""

from __future__ import annotations

import functools

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from jax_xpu_dnn import compat, primitives
from jax_xpu_dnn.backends import cpu_choice
from jax_xpu_dnn.core.call import Call
from jax_xpu_dnn.operations.elementwise import Elementwise
from jax_xpu_dnn.transform.context import Context
from jax_xpu_dnn.transform.graph import axes
from jax_xpu_dnn.transform.graph.graph import Graph, Replacement, aval, rebuild
from jax_xpu_dnn.transform.passes import chains
from jax_xpu_dnn.transform.passes.chains import Chain
from jax_xpu_dnn.transform.passes.contractions import call_of, is_lax_contraction


def _forward_part(graph: Graph) -> Graph | None:
    """What the forward contractions depend on, if the graph has backward ones too."""
    contractions = [eqn for eqn in graph.eqns if call_of(eqn) or is_lax_contraction(eqn)]
    forward = [eqn for eqn in contractions if not compat.is_from_backward_pass(eqn)]
    operands = [atom for eqn in forward for atom in eqn.invars]
    return graph.computing(operands) if len(forward) < len(contractions) else None


def _is_large_layer(eqn: JaxprEqn, call: Call) -> bool:
    result = aval(eqn.outvars[0])
    return (
        call.problem.gives_images
        and call.backend in ("auto", "native")
        and result.dtype == np.float32
        and all(isinstance(size, int) for size in result.shape)
        and result.size >= cpu_choice.FEWEST_FOR_ELEMENTWISE
        and not compat.is_partitioned(result)
    )


def _centred(graph: Graph, layer: JaxprEqn) -> Chain | None:
    """The chain up to the subtraction of a statistic from the layer's result."""
    chain = Chain.of(layer)
    while longer := chains.with_move(graph, chain):
        chain = longer
    for user in graph.users(chain.result):
        if user and user.primitive.name == "sub" and user.invars[0] is chain.result:
            return chains.with_arithmetic(graph, chain, user)
    return None


def _run(chain: Chain, layer: Call, x: jax.Array, *sources: jax.Array) -> jax.Array:
    problem = Elementwise(of_images=True)
    call = Call(problem, layer.out_dtype, layer.backend, steps=chain.steps, recognised=True)
    call, operands = call.join((x,), chain.step_operands(sources, x.dtype, axes.identity(x.ndim)))
    return axes.apply(primitives.bind(call, *operands), chain.move)


def fuse_forward_half(graph: Graph, context: Context) -> Graph:
    if context.platform != "cpu" or not context.fuses or (forward := _forward_part(graph)) is None:
        return graph
    # Their gradients compare the result with an operand, which XLA may round otherwise than we do.
    taken = {id(eqn) for eqn in forward.eqns if eqn.primitive.name in ("max", "min")}
    replacements = []
    for eqn in reversed(forward.eqns):
        call = call_of(eqn)
        if call and _is_large_layer(eqn, call) and (start := _centred(forward, eqn)):
            chain = chains.longest(forward, start, taken, chains.MAX_STEPS)
            # A subtraction with no further step is not worth a call, and another chain may want it.
            if len(chain.steps) > 1:
                taken.update(map(id, chain.eqns))
                run = functools.partial(_run, chain, call)
                replacements.append(
                    Replacement(chain.eqns[-1], run, [eqn.outvars[0], *chain.sources])
                )
    return rebuild(graph, replacements)
