"""Finds patterns in a graph. A pattern is a JAX function, and matches whatever computes the same.

    def softmax(x):
        e = jnp.exp(either(x - x.max(-1, keepdims=True), x))
        return e / e.sum(-1, keepdims=True)

    Pattern(softmax, x="rows columns")

Both sides are read as the terms of `terms.py`, operands may commute, and copies and roundings are
seen through. Each name of an axis stands for any number of the graph's axes, in any order.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Primitive, Var
from jax.typing import DTypeLike

from jax_xpu_dnn import compat
from jax_xpu_dnn.core.permutations import inverse
from jax_xpu_dnn.transform.graph import axes, dimensions, terms
from jax_xpu_dnn.transform.graph.graph import Atom, Graph, aval
from jax_xpu_dnn.transform.graph.terms import Constant, Operand, Term

# In place of a parameter's axes: it matches a number that is known while tracing.
SCALAR = None

_either_p = Primitive("either")
_either_p.def_abstract_eval(
    lambda *types: types[0].update(shape=jnp.broadcast_shapes(*(x.shape for x in types)))
)


def either(*alternatives: jax.Array) -> jax.Array:
    """In a pattern, any of these. Wherever the result is used, it must be the same one."""
    return _either_p.bind(*alternatives)  # type: ignore[no-any-return]


@dataclasses.dataclass(frozen=True, eq=False)
class _Node:
    """A term of a pattern, or one of "either", "array", "scalar" and "constant"."""

    name: Any
    operands: tuple[_Node, ...] = ()
    label: Any = None  # A parameter's name, a `Constant`, or the name of the axis that is reduced.

    @functools.cached_property
    def may_vanish(self) -> bool:
        """Whether it adds a scalar, which may be 0, or multiplies by one, which may be 1."""
        return self.name in ("add", "mul") and any(x.name == "scalar" for x in self.operands)

    @functools.cached_property
    def required(self) -> dict[Any, int]:
        """The names of the terms that every match has, each with its greatest distance."""
        below = [operand.required for operand in self.operands]
        if self.name == "either":
            shared = (name for name in below[0] if all(name in each for each in below))
            return {name: max(each[name] for each in below) for name in shared}
        names = (name for each in below for name in each)
        found = {name: 1 + min(each.get(name, sys.maxsize) for each in below) for name in names}
        return found | {self.name: 0} if below and not self.may_vanish else found


class Pattern:
    """A function that returns the root of a match, and perhaps further values within it."""

    def __init__(
        self, function: Callable[..., Any], dtype: DTypeLike = np.float32, **parameters: str | None
    ) -> None:
        """Gives each of the function's parameters the names of its axes, or `SCALAR`.

        The first is the main input. `dtype` only decides how constants are rounded.
        """
        self._function, self._dtype = function, dtype
        self.axis_names = {key: (text or "").split() for key, text in parameters.items()}
        self.parameters = {
            key: _Node("scalar" if text is SCALAR else "array", label=key)
            for key, text in parameters.items()
        }

    @functools.cached_property
    def results(self) -> tuple[_Node, ...]:
        # An axis is told from the others by its size.
        names = dict(enumerate(dict.fromkeys(itertools.chain(*self.axis_names.values())), start=2))
        sizes = {name: size for size, name in names.items()}
        types = [
            jax.ShapeDtypeStruct([sizes[name] for name in each], self._dtype)
            for each in self.axis_names.values()
        ]

        def function(*values: jax.Array) -> Any:
            return self._function(**dict(zip(self.parameters, values, strict=True)))

        with jax.numpy_rank_promotion("allow"):
            graph = Graph.of(jax.make_jaxpr(function)(*types))
        nodes: dict[Any, _Node] = dict(zip(graph.inputs, self.parameters.values(), strict=True))

        def node(operand: Operand) -> _Node:
            *_, (source, _) = terms.origins(graph, operand, through_rounding=True)
            term, _ = terms.read(graph, source)
            if isinstance(term, Constant):
                return _Node("constant", label=term)
            if source in nodes:
                return nodes[source]
            eqn, label = graph.producer(source) if isinstance(source, Var) else None, None
            if eqn and eqn.primitive is _either_p:
                term = Term("either", tuple(eqn.invars))
            elif term.name is None:
                raise NotImplementedError(f"a pattern cannot have the equation {eqn}")
            elif term.name == "mean" or term.name in compat.REDUCTIONS:
                (axis,) = term.eqns[-1].params["axes"]
                label = names[aval(term.eqns[-1].invars[0]).shape[axis]]
            nodes[source] = _Node(term.name, tuple(map(node, term.operands)), label)
            return nodes[source]

        return tuple(map(node, graph.outputs))


@dataclasses.dataclass(frozen=True)
class Match:
    """What the alternatives taken do not use is absent from `arrays`, `scalars` and `reduced`."""

    eqns: tuple[JaxprEqn, ...]  # In the graph's order. Other equations may use their values too.
    results: tuple[Atom | None, ...]
    arrays: dict[str, Atom]  # In the order of the pattern's parameters.
    scalars: dict[str, float]
    reduced: dict[str, tuple[int, ...]]  # For the name of a reduced axis, its dimensions.
    dimensions: dict[Atom, dimensions.Dimensions]

    @property
    def result(self) -> Var:
        return self.eqns[-1].outvars[0]

    def move(self, name: str) -> axes.Move:
        """From the axes of this array to those of the result."""
        array = self.arrays[name]
        labels = self.dimensions[array] if aval(array).ndim else ()
        return inverse(labels, aval(self.result).ndim)


class _State(NamedTuple):
    """A match so far."""

    values: dict[_Node, Any]  # A parameter's value, or the operand that a term has matched.
    choices: dict[_Node, _Node]
    eqns: tuple[JaxprEqn, ...] = ()
    reductions: tuple[tuple[str, JaxprEqn], ...] = ()

    def having(self, node: _Node, value: Any, eqns: tuple[JaxprEqn, ...] = ()) -> _State:
        return _State({node: value} | self.values, self.choices, self.eqns + eqns, self.reductions)


def _array(graph: Graph, node: _Node, operand: Operand, state: _State) -> Iterator[_State]:
    """An array is taken from before all its copies, or else from any that has several users.

    One that is filled with a known number does not count, since its axes belong to no dimension.
    """
    origins = list(terms.origins(graph, operand, through_rounding=False))
    first = origins[-1][0]
    if isinstance(first, (Term, Constant)) or (
        aval(first).ndim and graph.scalar(first) is not None
    ):
        return
    for source, between in reversed(origins):
        if node in state.values:
            fits = source is state.values[node]
        else:
            fits = source is first or (isinstance(source, Var) and len(graph.users(source)) > 1)
        if fits:
            yield state.having(node, source, between)


def _operands(graph: Graph, pairs: list[tuple[_Node, Operand]], state: _State) -> Iterator[_State]:
    if not pairs:
        yield state
        return
    for longer in _node(graph, *pairs[0], state):
        yield from _operands(graph, pairs[1:], longer)


def _node(graph: Graph, node: _Node, operand: Operand, state: _State) -> Iterator[_State]:
    """Every way to extend `state` so that `node` matches `operand`."""
    if node.name == "array":
        yield from _array(graph, node, operand, state)
        return
    if node.name == "either":
        for option in [state.choices[node]] if node in state.choices else node.operands:
            chosen = state._replace(choices=state.choices | {node: option})
            for longer in _node(graph, option, operand, chosen):
                yield longer.having(node, operand)
        return
    term, between = terms.read(graph, operand)
    if isinstance(term, Constant):
        wanted = node.label if node.name == "constant" else state.values.get(node, term)
        if node.name in ("constant", "scalar") and term.agrees_with(wanted):
            yield state.having(node, term, between)
    elif term.name == node.name and len(term.operands) == len(node.operands):
        longer = state.having(node, operand, between + term.eqns)
        if node.label:
            longer = longer._replace(reductions=(*state.reductions, (node.label, term.eqns[-1])))
        commutes = node.name in terms.COMMUTATIVE and term.operands[0] is not term.operands[1]
        for operands in (term.operands, term.operands[::-1])[: 1 + commutes]:
            pairs = list(zip(node.operands, operands, strict=True))
            # An array matches anything, so it comes last.
            pairs.sort(key=lambda pair: pair[0].name == "array")
            yield from _operands(graph, pairs, longer)
    if node.may_vanish:
        neutral = Constant(terms.NEUTRAL[node.name], np.dtype(np.float64))
        pairs = [(x, neutral if x.name == "scalar" else operand) for x in node.operands]
        yield from _operands(graph, pairs, state.having(node, operand))


def _keeps_precision(eqns: tuple[JaxprEqn, ...], main: Atom) -> bool:
    """Whether the equations round no more than to the type of the main input or of the result,
    and compute no more finely than in f32 or one of those. Our kernels then differ by rounding."""
    ends = aval(main).dtype, aval(eqns[-1].outvars[0]).dtype
    return all(
        any(terms.holds(dtype, end) for end in ends)
        and any(terms.holds(widest, dtype) for widest in (np.dtype(np.float32), *ends))
        for dtype in {aval(eqn.outvars[0]).dtype for eqn in eqns} - {np.dtype(np.bool_)}
    )


def _finished(graph: Graph, pattern: Pattern, root: Var, state: _State) -> Match | None:
    """The match, if its types and axes agree with the pattern."""
    eqns = tuple(sorted({id(eqn): eqn for eqn in state.eqns}.values(), key=graph.position))
    given = [
        (node, state.values[node]) for node in pattern.parameters.values() if node in state.values
    ]
    arrays = {node.label: value for node, value in given if node.name == "array"}
    scalars = {node.label: value.value for node, value in given if node.name == "scalar"}
    if not eqns or not _keeps_precision(eqns, next(iter(arrays.values()))):
        return None
    if (labels := dimensions.of_values(graph, eqns, root)) is None:
        return None
    reduced: dict[str, tuple[int, ...]] = {}
    for name, eqn in state.reductions:
        found = (labels.get(eqn.invars[0], ())[axis] for axis in eqn.params["axes"])
        these = tuple(sorted(each for each in found if each is not None))
        if reduced.setdefault(name, these) != these:
            return None
    if any(set(a) & set(b) for a, b in itertools.combinations(reduced.values(), 2)):
        return None
    for (name, array), axis in itertools.product(arrays.items(), reduced):
        is_missing = axis not in pattern.axis_names[name] and isinstance(array, Var)
        if is_missing and set(labels[array]) & set(reduced[axis]):
            return None
    values = (state.values.get(node) for node in pattern.results)
    results = tuple(None if isinstance(x, (Term, Constant)) else x for x in values)
    return Match(eqns, results, arrays, scalars, reduced, labels)


def matches(graph: Graph, pattern: Pattern, root: Var, **arrays: Atom) -> Iterator[Match]:
    """The ways in which `root` is the pattern's first result, earlier alternatives first.

    `arrays` fixes some of its parameters.
    """
    seen = set()
    values = {pattern.parameters[name]: array for name, array in arrays.items()}
    for state in _node(graph, pattern.results[0], root, _State(values, {})):
        key = frozenset(map(id, state.eqns))
        if key not in seen and (match := _finished(graph, pattern, root, state)):
            seen.add(key)
            yield match


def possible_roots(graph: Graph, pattern: Pattern) -> set[Var]:
    """The values that follow soon enough after the rarest term that the pattern needs."""
    required = pattern.results[0].required
    found = {var: terms.read(graph, var)[0] for eqn in graph.eqns for var in eqn.outvars[:1]}
    places: dict[Any, list[Var]] = {name: [] for name in required}
    for var, term in found.items():
        for part in (term, *term.operands) if isinstance(term, Term) else ():
            if isinstance(part, Term) and part.name in places:
                places[part.name].append(var)
    rarest = min(places, key=lambda name: (len(places[name]), required[name]))
    distances = dict.fromkeys(places[rarest], 0)
    for var, term in found.items():
        if var not in distances and isinstance(term, Term):
            operands = (x.operands[0] if isinstance(x, Term) else x for x in term.operands)
            near = [distances[x] for x in operands if isinstance(x, Var) and x in distances]
            if near and min(near) < required[rarest]:
                distances[var] = min(near) + 1
    return set(distances)
