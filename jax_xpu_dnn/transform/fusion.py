"""The pass that moves the elementwise operations after a contraction into its epilogue."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from jax_xpu_dnn import compat, primitives
from jax_xpu_dnn.epilogue import Step
from jax_xpu_dnn.problem import FLOAT_TYPES, Call, Convolution, Matmul, Pass, accumulator_type
from jax_xpu_dnn.transform import activations, axes
from jax_xpu_dnn.transform.contractions import call_of
from jax_xpu_dnn.transform.graph import Atom, Builder, Graph, aval

_COMMUTATIVE = {"add": "add", "add_any": "add", "mul": "mul", "max": "max", "min": "min"}
_ORDERED = {"sub": "sub", "div": "div"}

# A bias, a batch norm, a residual and an activation are seven steps.
_MAX_STEPS = 8


@dataclasses.dataclass(frozen=True)
class _Operand:
    source: Atom | float
    move: axes.Move  # To the axes of the contraction's result.


@dataclasses.dataclass(frozen=True)
class _Chain:
    """A contraction, and the equations after it of which each alone uses the one before."""

    eqns: tuple[JaxprEqn, ...]
    move: axes.Move  # From the contraction's result to the last equation's.
    steps: tuple[Step, ...] = ()
    operands: tuple[_Operand, ...] = ()

    @property
    def result(self) -> Var:
        return self.eqns[-1].outvars[0]

    @property
    def contraction_type(self) -> Any:
        return aval(self.eqns[0].outvars[0])

    def then(self, eqns: Sequence[JaxprEqn], step: str, *operands: _Operand) -> _Chain:
        return _Chain(
            (*self.eqns, *eqns), self.move, (*self.steps, Step(step)), self.operands + operands
        )

    def operand(self, graph: Graph, atom: Atom) -> _Operand:
        """An operand of the chain's next equation, from before any broadcast made it large."""
        atom, move = axes.before_broadcasts(graph, atom, aval(self.result).ndim)
        back = axes.invert(self.move, self.contraction_type.ndim)
        return _Operand(atom, axes.compose(move, back))


def _same_place(before: Any, after: Any) -> bool:
    """Whether an elementwise operation keeps a value's shape and its spread over devices."""
    return (
        before.shape == after.shape
        and compat.varying_axes(before) == compat.varying_axes(after)
        and (before.sharding == after.sharding or not compat.is_partitioned(after))
    )


def _with_step(graph: Graph, chain: _Chain) -> _Chain | None:
    value = chain.result
    if match := activations.find(graph, value):
        scalar = (None,) * chain.contraction_type.ndim
        alpha = [] if match.alpha is None else [_Operand(match.alpha, scalar)]
        return chain.then(match.eqns[::-1], match.name, *alpha)
    eqn = _only_user(graph, value)
    if eqn is None or not eqn.outvars:
        return None
    name, result = eqn.primitive.name, aval(eqn.outvars[0])
    if name == "convert_element_type":
        # Mixed precision widens a result for its normalization, and narrows it again.
        own = chain.contraction_type.dtype
        if result.dtype in (own, accumulator_type(own)) and _same_place(aval(value), result):
            return dataclasses.replace(chain, eqns=(*chain.eqns, eqn))
    first = eqn.invars[0] is value
    step = _COMMUTATIVE.get(name) or (first and _ORDERED.get(name))
    if not step or not _same_place(aval(value), result) or result.dtype != aval(value).dtype:
        return None
    return chain.then([eqn], step, chain.operand(graph, eqn.invars[1 if first else 0]))


def _with_move(graph: Graph, chain: _Chain) -> _Chain | None:
    eqn = _only_user(graph, chain.result)
    if eqn is None or (move := axes.of(eqn)) is None:
        return None
    return dataclasses.replace(chain, eqns=(*chain.eqns, eqn), move=axes.compose(chain.move, move))


def _only_user(graph: Graph, var: Var) -> JaxprEqn | None:
    users = graph.users(var)
    return users[0] if len(users) == 1 else None


def _takes_steps(call: Call) -> bool:
    is_weight_gradient = isinstance(call.problem, Convolution) and call.problem.kind is Pass.WEIGHTS
    return call.out_dtype in FLOAT_TYPES and not is_weight_gradient


def _longest_chain(
    graph: Graph, eqn: JaxprEqn, call: Call, taken: set[int], with_steps: bool
) -> _Chain:
    best = chain = _Chain((eqn,), axes.identity(aval(eqn.outvars[0]).ndim))
    with_steps = with_steps and _takes_steps(call)
    while True:
        longer = _with_move(graph, chain)
        if longer is None and with_steps and len(call.steps + chain.steps) < _MAX_STEPS:
            longer = _with_step(graph, chain)
        if longer is None or id(longer.eqns[-1]) in taken:
            return best
        chain = longer
        # Another chain may take an operand from before a broadcast, so that value has to remain.
        result, last = aval(chain.result), chain.eqns[-1].primitive.name
        if result.dtype == call.out_dtype and not result.weak_type and last != "broadcast_in_dim":
            best = chain


def _run(chain: _Chain, call: Call, *values: jax.Array) -> jax.Array:
    """Takes the contraction's operands, then those of the chain's that are not constants."""
    count = len(chain.eqns[0].invars)
    own, others = values[:count], iter(values[count:])
    real_type = accumulator_type(own[0].dtype, own[1].dtype)
    problem, move = call.problem, chain.move
    order = axes.identity(chain.contraction_type.ndim)
    if isinstance(problem, Matmul) and not call.is_fused:
        # A matmul writes its axes in any order, so a transpose of its result is free.
        kept = [axis for axis in move if axis is not None]
        labels = [*kept, *axes.dropping(kept, len(order))]
        order = tuple(labels)
        result = tuple(problem.result[axis] for axis in labels if axis is not None)
        problem = dataclasses.replace(problem, result=result)
        move = axes.compose(axes.invert(order, len(order)), move)
    operands = [
        axes.apply(
            jnp.asarray(each.source, real_type) if isinstance(each.source, float) else next(others),
            axes.compose(each.move, order),
        )
        for each in chain.operands
    ]
    call = dataclasses.replace(call, problem=problem, steps=call.steps + chain.steps)
    return axes.apply(primitives.bind(call, *own, *operands), move)


def fuse(graph: Graph, *, with_steps: bool) -> Graph:
    """Without `with_steps`, it only folds transposes into the results of matmuls."""
    taken: set[int] = set()
    ending_at: dict[int, tuple[_Chain, Call]] = {}
    # Last first: of two contractions that meet in a sum, the earlier has then been stored anyway.
    for eqn in reversed(graph.eqns):
        call = call_of(eqn)
        if call is None or call.keep_accumulator:
            continue
        chain = _longest_chain(graph, eqn, call, taken, with_steps)
        if chain.steps or (len(chain.eqns) > 1 and isinstance(call.problem, Matmul)):
            taken.update(map(id, chain.eqns))
            ending_at[id(chain.eqns[-1])] = chain, call

    # A fused call stands where its last equation stood, so that all its operands exist. The
    # equations that it absorbed are then dead.
    builder = Builder(graph)
    for eqn in graph.eqns:
        if id(eqn) not in ending_at:
            builder.keep(eqn)
            continue
        chain, call = ending_at[id(eqn)]
        others = [each.source for each in chain.operands if not isinstance(each.source, float)]
        builder.replace(eqn, functools.partial(_run, chain, call), [*chain.eqns[0].invars, *others])
    return builder.finish()
