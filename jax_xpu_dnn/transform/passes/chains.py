"""Chains: the elementwise operations after one of our calls, as steps of an epilogue."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from jax_xpu_dnn import compat
from jax_xpu_dnn.core.epilogue import Step
from jax_xpu_dnn.core.permutations import inverse
from jax_xpu_dnn.core.types import accumulator_type
from jax_xpu_dnn.transform.graph import axes
from jax_xpu_dnn.transform.graph.graph import Atom, Graph, aval
from jax_xpu_dnn.transform.patterns import activations

_COMMUTATIVE = {"add": "add", "add_any": "add", "mul": "mul", "max": "max", "min": "min"}
_ORDERED = {"sub": "sub", "div": "div"}

# A bias, a batch norm, a residual and an activation are seven steps.
MAX_STEPS = 8


@dataclasses.dataclass(frozen=True)
class Operand:
    source: Atom | float
    move: axes.Move  # To the axes of the call's result.


@dataclasses.dataclass(frozen=True)
class Chain:
    """A call, and the equations after it of which each alone uses the one before."""

    eqns: tuple[JaxprEqn, ...]
    move: axes.Move  # From the call's first result to the last equation's.
    steps: tuple[Step, ...] = ()
    operands: tuple[Operand, ...] = ()

    @classmethod
    def of(cls, call: JaxprEqn) -> Chain:
        return cls((call,), axes.identity(aval(call.outvars[0]).ndim))

    @property
    def result(self) -> Var:
        return self.eqns[-1].outvars[0]

    @property
    def call_type(self) -> Any:
        return aval(self.eqns[0].outvars[0])

    def then(self, eqns: Sequence[JaxprEqn], step: str, *operands: Operand) -> Chain:
        return Chain(
            (*self.eqns, *eqns), self.move, (*self.steps, Step(step)), self.operands + operands
        )

    def operand(self, graph: Graph, atom: Atom) -> Operand:
        """An operand of the chain's next equation, from before any broadcast made it large."""
        atom, move = axes.before_broadcasts(graph, atom, aval(self.result).ndim)
        back = inverse(self.move, self.call_type.ndim)
        return Operand(atom, axes.compose(move, back))

    @property
    def sources(self) -> list[Atom]:
        """Of the operands that are not constants."""
        return [each.source for each in self.operands if not isinstance(each.source, float)]

    def step_operands(
        self, sources: Sequence[jax.Array], real_type: Any, order: axes.Move
    ) -> list[jax.Array]:
        """For a call that writes its result's axes in this order."""
        given = iter(sources)
        return [
            axes.apply(
                jnp.asarray(x.source, real_type) if isinstance(x.source, float) else next(given),
                axes.compose(x.move, order),
            )
            for x in self.operands
        ]


def _same_place(before: Any, after: Any) -> bool:
    """Whether an elementwise operation keeps a value's shape and its spread over devices."""
    return (
        before.shape == after.shape
        and compat.varying_axes(before) == compat.varying_axes(after)
        and (before.sharding == after.sharding or not compat.is_partitioned(after))
    )


def _is_private(graph: Graph, source: Var, eqns: Sequence[JaxprEqn]) -> bool:
    """Whether only these equations use their source, and the values between them."""
    inside = set(map(id, eqns))
    between = [source, *(eqn.outvars[0] for eqn in eqns[:-1])]
    return all(id(user) in inside for var in between for user in graph.users(var))


def _with_step(graph: Graph, chain: Chain) -> Chain | None:
    value = chain.result
    if (found := activations.find(graph, value)) and _is_private(graph, value, found[1]):
        activation, eqns = found
        scalar = (None,) * chain.call_type.ndim
        alpha = [] if activation.alpha is None else [Operand(activation.alpha, scalar)]
        return chain.then(eqns, activation.name, *alpha)
    eqn = _only_user(graph, value)
    if eqn is None or not eqn.outvars:
        return None
    name, result = compat.known_name(eqn), aval(eqn.outvars[0])
    if name == "convert_element_type":
        # Mixed precision widens a result for its normalization, and narrows it again.
        types = chain.call_type.dtype, accumulator_type(chain.call_type.dtype)
        if result.dtype in types and _same_place(aval(value), result):
            return dataclasses.replace(chain, eqns=(*chain.eqns, eqn))
    return with_arithmetic(graph, chain, eqn)


def with_arithmetic(graph: Graph, chain: Chain, eqn: JaxprEqn) -> Chain | None:
    """`eqn` is a user of the chain's result."""
    value, name, result = chain.result, compat.known_name(eqn), aval(eqn.outvars[0])
    # A product with an `out_dtype` converts its factors first.
    if name is None or any(aval(atom).dtype != result.dtype for atom in eqn.invars):
        return None
    if name == "add_any" and not all(map(graph.producer, eqn.invars)):
        return None  # A loop's running gradient, which XLA adds to in place and we cannot.
    first = eqn.invars[0] is value
    step = _COMMUTATIVE.get(name) or (first and _ORDERED.get(name))
    if not step or not _same_place(aval(value), result):
        return None
    return chain.then([eqn], step, chain.operand(graph, eqn.invars[1 if first else 0]))


def with_move(graph: Graph, chain: Chain) -> Chain | None:
    eqn = _only_user(graph, chain.result)
    if eqn is None or (move := axes.of(eqn)) is None:
        return None
    return dataclasses.replace(chain, eqns=(*chain.eqns, eqn), move=axes.compose(chain.move, move))


def _only_user(graph: Graph, var: Var) -> JaxprEqn | None:
    users = graph.users(var)
    return users[0] if len(users) == 1 else None


def longest(
    graph: Graph, chain: Chain, taken: set[int], most_steps: int, deadline: float = math.inf
) -> Chain:
    """The longest extension of a chain that ends in a value of the call's type.

    It leaves alone the equations whose ids are `taken`, and takes only operands that are defined
    before the position `deadline` and are not the call's further results.
    """
    best = chain
    while True:
        longer = with_move(graph, chain)
        if longer is None and len(chain.steps) < most_steps:
            longer = _with_step(graph, chain)
        if longer is None or id(longer.eqns[-1]) in taken:
            return best
        if any(graph.defined_at(source) >= deadline for source in longer.sources):
            return best
        if any(source in chain.eqns[0].outvars for source in longer.sources):
            return best
        chain = longer
        # Another chain may take an operand from before a broadcast, so that value has to remain.
        result, last = aval(chain.result), chain.eqns[-1].primitive.name
        keeps_type = result.dtype == chain.call_type.dtype and not result.weak_type
        if keeps_type and last != "broadcast_in_dim":
            best = chain
