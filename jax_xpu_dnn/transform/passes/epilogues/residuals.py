"""The pass that moves a sum into the call that reads it, for operations that can add as they read.

    before:  total = x + branch;  y = layer_norm(total, scale, bias)
    after:   y, total = layer_norm(x, scale, bias, residual=branch)

It follows `fusion`, since a sum costs even less as a step of the matmul that gives the branch.
This module also tells `fusion` which step a norm may get on an NVIDIA GPU.
"""

from __future__ import annotations

import dataclasses
import functools

from jax.extend.core import JaxprEqn

from jax_xpu_dnn import compat, primitives
from jax_xpu_dnn.backends import cuda_norms
from jax_xpu_dnn.core.call import Call
from jax_xpu_dnn.transform.context import Context
from jax_xpu_dnn.transform.graph.graph import Atom, Graph, Replacement, aval, rebuild
from jax_xpu_dnn.transform.passes.contractions import call_of
from jax_xpu_dnn.transform.passes.epilogues.chains import Chain


def takes_only_a_sum(call: Call, context: Context) -> bool:
    """Whether it is a norm that any other step would cost its tuned CUDA kernel."""
    return context.runs_on_cuda_by_choice and isinstance(call.problem, cuda_norms.NORMS)


def sum_after(call: Call, chain: Chain) -> Chain:
    """For such a call: the chain if the kernel applies it, or else an empty one."""
    fused = dataclasses.replace(call, steps=call.steps + chain.steps)
    is_fused = cuda_norms.fuses(fused, [*map(aval, chain.sources)], chain.call_type.shape)
    return chain if is_fused else Chain.of(chain.eqns[0])


def _is_stored(graph: Graph, addend: Atom) -> bool:
    """False for a value that XLA would compute within the sum's own loop."""
    producer = graph.producer(addend)
    if producer is None or compat.known_name(producer) not in compat.ELEMENTWISE:
        return True
    return len(graph.users(producer.outvars[0])) > 1


def _replacement(graph: Graph, eqn: JaxprEqn, call: Call, context: Context) -> Replacement | None:
    addition = graph.producer(eqn.invars[0])
    if addition is None or compat.known_name(addition) != "add":
        return None
    (total,) = addition.outvars
    # The sum will come from the call, so nothing may need it earlier.
    is_first_use = graph.users(total)[0] is eqn and total not in eqn.invars[1:]
    if not is_first_use or any(aval(addend) != aval(total) for addend in addition.invars):
        return None
    if aval(total).weak_type:  # No result of a call has a weak type.
        return None
    if takes_only_a_sum(call, context) and not all(_is_stored(graph, x) for x in addition.invars):
        return None
    inputs, step_operands = call.split(eqn.invars)
    if (fused := call.problem.after_sum(inputs, *addition.invars)) is None:
        return None
    call, operands = dataclasses.replace(call, problem=fused[0]).join(fused[1], step_operands)
    results = [eqn.outvars[0], total, *eqn.outvars[1:]]
    return Replacement(eqn, functools.partial(primitives.bind_all, call), operands, results)


def fuse(graph: Graph, context: Context) -> Graph:
    calls = ((eqn, call) for eqn in graph.eqns if context.fuses and (call := call_of(eqn)))
    return rebuild(
        graph, list(filter(None, (_replacement(graph, *each, context) for each in calls)))
    )
