"""The pass that moves masks and constants into the loops and checkpoints that read them.

    before:  scan(lambda x: attention(x, mask, fill), mask=tril(ones), fill=full(-inf))
    after:   scan(lambda x: attention(x, tril(ones), full(-inf)))

Models make a causal mask once for all layers, and JAX moves whatever it can out of a loop that it
differentiates. Within the body, a pattern could then no longer tell what these arrays hold.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jax_xpu_dnn import compat
from jax_xpu_dnn.transform.context import Context
from jax_xpu_dnn.transform.graph import masks
from jax_xpu_dnn.transform.graph.conditions import Mask
from jax_xpu_dnn.transform.graph.evaluator import evaluate
from jax_xpu_dnn.transform.graph.graph import Atom, Graph, aval, distinct

_Known = tuple[Mask | None, ...]  # For each operand.


def _known(graph: Graph, operand: Atom) -> Mask | None:
    kind = aval(operand)
    if not isinstance(kind, jax.core.ShapedArray) or not graph.is_constant(operand):
        return None
    is_plain = not (kind.weak_type or compat.is_partitioned(kind) or compat.varying_axes(kind))
    return masks.of_positions(graph, operand) if is_plain else None


def _computed(mask: Mask, like: jax.Array) -> jax.Array:
    inside, outside = (lax.full(like.shape, x, like.dtype) for x in (mask.inside, mask.outside))
    if not mask.conditions:
        return inside
    holds = (condition.evaluate(None, like.shape) for condition in mask.conditions)
    return jnp.where(functools.reduce(jnp.logical_and, holds), inside, outside)


def _with_known_inputs(jaxpr: Any, known: _Known) -> Any:
    """A program of the same type, which ignores the inputs that it can compute."""

    def body(*inputs: Any) -> Any:
        pairs = zip(known, inputs, strict=True)
        return evaluate(Graph.of(jaxpr), *(_computed(mask, x) if mask else x for mask, x in pairs))

    return compat.traced_like(jaxpr, body)


def _may_have_attention(jaxpr: Any) -> bool:
    return {eqn.primitive.name for eqn in distinct(jaxpr.eqns)} >= {"dot_general", "reduce_max"}


def move_in(graph: Graph, context: Context) -> Graph:
    """A backward loop gets them too, so that it still computes with what the forward loop does."""
    callers = [eqn for eqn in graph.eqns if compat.invariant_operands(eqn)]
    bodies = {eqn.params["jaxpr"] for eqn in callers}
    has_kernels = context.platform in ("cpu", "cuda") or context.runs_on_sycl_kernels
    if not has_kernels or not any(map(_may_have_attention, bodies)):
        return graph
    program = functools.cache(_with_known_inputs)
    changed: dict[int, JaxprEqn] = {}
    for eqn in callers:
        count = compat.invariant_operands(eqn)
        known = tuple(_known(graph, x) if i < count else None for i, x in enumerate(eqn.invars))
        if any(known):
            with compat.settings_of(eqn):
                jaxpr = program(eqn.params["jaxpr"], known)
            changed[id(eqn)] = eqn.replace(params=eqn.params | {"jaxpr": jaxpr})
    if not changed:
        return graph
    live, traced = (
        [changed.get(id(eqn), eqn) for eqn in eqns] for eqns in (graph.eqns, graph.traced_eqns)
    )
    return dataclasses.replace(graph, eqns=live, traced_eqns=traced)
