"""Extends a block by what follows it: a residual, an activation and a rounding.

`fusion` could not take these later, where the backward pass uses the values between them.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, Var

from jax_xpu_dnn import compat
from jax_xpu_dnn.transform.context import Context
from jax_xpu_dnn.transform.graph import terms
from jax_xpu_dnn.transform.graph.evaluator import evaluate
from jax_xpu_dnn.transform.graph.graph import Graph, aval
from jax_xpu_dnn.transform.graph.matcher import Match
from jax_xpu_dnn.transform.passes.epilogues import fusion
from jax_xpu_dnn.transform.patterns import activations, clips
from jax_xpu_dnn.transform.patterns.block import Absorbing, Function, WithOperands


class Candidate(NamedTuple):
    """Some equations, and what could replace them."""

    match: Match
    call: WithOperands

    def then(self, function: Function, *eqns: JaxprEqn, **arrays: Var) -> Candidate:
        match, call = self
        return Candidate(
            dataclasses.replace(match, eqns=(*match.eqns, *eqns), arrays=match.arrays | arrays),
            dataclasses.replace(
                call, function=function, operands=[*call.operands, *arrays.values()]
            ),
        )


@dataclasses.dataclass(frozen=True)
class _Activated:
    """A function with an activation fused into it as a step."""

    function: Function
    activation: activations.Activation
    context: Context

    def __call__(self, *arrays: jax.Array) -> Any:
        jaxpr = jax.make_jaxpr(lambda *xs: self.activation(self.function(*xs)))(*arrays)
        return evaluate(fusion.fuse(Graph.of(jaxpr), self.context), *arrays)[0]


def _only_user(graph: Graph, value: Var, name: str) -> JaxprEqn | None:
    users = graph.users(value)
    return users[0] if len(users) == 1 and compat.known_name(users[0]) == name else None


def _with_residual(graph: Graph, candidate: Candidate, _: Context) -> Candidate | None:
    result, function = candidate.match.result, candidate.call.function
    if not isinstance(function, Absorbing) or not (eqn := _only_user(graph, result, "add")):
        return None
    (other,) = (atom for atom in eqn.invars if atom is not result)
    if not isinstance(other, Var) or aval(other) != aval(result) or graph.scalar(other) is not None:
        return None
    longer = function.with_residual()
    return candidate.then(longer, eqn, residual=other) if longer else None


def _with_activation(graph: Graph, candidate: Candidate, context: Context) -> Candidate | None:
    result, function = candidate.match.result, candidate.call.function
    found = activations.find(graph, result)
    if not isinstance(function, Absorbing):
        return found and candidate.then(_Activated(function, found[0], context), *found[1])
    if (ending := clips.find(graph, result) or found) is None:
        return None
    longer = function.with_activation(ending[0])
    return candidate.then(longer, *ending[1]) if longer else None


def _with_rounding(graph: Graph, candidate: Candidate, _: Context) -> Candidate | None:
    result, function = candidate.match.result, candidate.call.function
    eqn = _only_user(graph, result, "convert_element_type")
    if not isinstance(function, Absorbing) or eqn is None:
        return None
    dtype = aval(eqn.outvars[0]).dtype
    longer = function.rounded_to(dtype) if terms.holds(aval(result).dtype, dtype) else None
    return candidate.then(longer, eqn) if longer else None


def extensions(
    graph: Graph, candidate: Candidate, context: Context, taken: set[int]
) -> Iterator[Candidate]:
    """Ever longer ones, without the equations whose ids are `taken`."""
    for extend in (_with_residual, _with_activation, _with_rounding) if context.fuses else ():
        longer = extend(graph, candidate, context)
        if longer and taken.isdisjoint(map(id, longer.match.eqns[len(candidate.match.eqns) :])):
            yield (candidate := longer)
