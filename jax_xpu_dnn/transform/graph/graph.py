"""A jaxpr as a flat list of equations, which the passes read and rebuild."""

from __future__ import annotations

import collections
import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var, jaxprs_in_params

from jax_xpu_dnn import compat

Atom = Var | Literal

_LONGEST_PATTERN = 8

# What `Graph.scalar` computes. The last two are how `jnp.var` checks its degrees of freedom.
_FOLDED: dict[str | None, Callable[..., float]] = {
    "broadcast_in_dim": float,
    "convert_element_type": float,
    "pvary": float,
    "reshape": float,
    "reshard": float,
    "sub": operator.sub,
    "gt": operator.gt,
}


@dataclasses.dataclass(frozen=True)
class Graph:
    """Plain `jit` calls are inlined, so patterns show across them. It has no dead equations."""

    inputs: Sequence[Var]
    constants: dict[Var, Any]
    eqns: Sequence[JaxprEqn]
    outputs: Sequence[Atom]
    traced_eqns: Sequence[JaxprEqn] = ()  # Until a pass changes the graph: the dead ones too.

    @classmethod
    def of(cls, jaxpr: Any) -> Graph:
        inputs = [Var(var.aval) for var in jaxpr.invars]
        builder = Builder(cls(inputs, {}, [], []))
        graph = builder.finish(builder.inline(jaxpr, inputs))
        return dataclasses.replace(graph, traced_eqns=builder._eqns)

    @functools.cached_property
    def with_dead_code(self) -> Graph:
        """The graph as it was traced. Its live equations are the very same objects."""
        return Graph(self.inputs, self.constants, self.traced_eqns or self.eqns, self.outputs)

    @functools.cached_property
    def cache(self) -> dict[Hashable, Any]:
        """For what other modules derive from the graph, which never changes."""
        return {}

    @functools.cached_property
    def _positions(self) -> dict[int, int]:
        return {id(eqn): index for index, eqn in enumerate(self.eqns)}

    def position(self, eqn: JaxprEqn | None) -> int:
        """None stands for the graph's caller, who comes last."""
        return len(self.eqns) if eqn is None else self._positions[id(eqn)]

    def defined_at(self, atom: Atom) -> int:
        """The position of its producer, or -1."""
        return -1 if (eqn := self.producer(atom)) is None else self.position(eqn)

    @functools.cached_property
    def _producers(self) -> dict[Var, JaxprEqn]:
        return {var: eqn for eqn in self.eqns for var in eqn.outvars}

    @functools.cached_property
    def _users(self) -> dict[Var, list[JaxprEqn | None]]:
        users: dict[Var, list[JaxprEqn | None]] = collections.defaultdict(list)
        for eqn in (*self.eqns, None):
            for var in variables(self.outputs if eqn is None else eqn.invars):
                users[var].append(eqn)
        return users

    def producer(self, atom: Atom) -> JaxprEqn | None:
        return self._producers.get(atom) if isinstance(atom, Var) else None

    def ancestors(self, atom: Atom) -> Iterator[JaxprEqn]:
        """The producer of `atom`, that of its first operand, and so on for a few steps.

        No pattern is longer, and without a limit many searches of one long chain would take time
        in the square of its length.
        """
        for _ in range(_LONGEST_PATTERN):
            if (eqn := self.producer(atom)) is None:
                return
            yield eqn
            if not eqn.invars:
                return
            atom = eqn.invars[0]

    def users(self, var: Var) -> list[JaxprEqn | None]:
        """One entry for each use; None stands for the graph's caller."""
        return self._users[var]

    def computing(self, outputs: Sequence[Atom]) -> Graph:
        """The graph of these outputs, with the very equations that they and any effects need."""
        needed = set(variables(outputs))
        live = []
        for eqn in reversed(self.eqns):
            if eqn.effects or not needed.isdisjoint(eqn.outvars):
                live.append(eqn)
                needed.update(variables(eqn.invars))
        return Graph(self.inputs, self.constants, live[::-1], outputs)

    @functools.cached_property
    def _varying(self) -> set[Var]:
        traced = (var for var, x in self.constants.items() if isinstance(x, jax.core.Tracer))
        varying = {*self.inputs, *traced}
        for eqn in self.eqns:
            if eqn.effects or not varying.isdisjoint(variables(eqn.invars)):
                varying.update(eqn.outvars)
        return varying

    def is_constant(self, atom: Atom) -> bool:
        """Whether the value is the same in every call."""
        return isinstance(atom, Literal) or atom not in self._varying

    @functools.cached_property
    def _scalars(self) -> dict[Var, float]:
        known: dict[Var, float] = {}
        for eqn in (eqn for eqn in self.eqns if eqn.primitive.name in _FOLDED):
            dtype, values = aval(eqn.outvars[0]).dtype, [_scalar(known, x) for x in eqn.invars]
            if None in values or not (dtype == np.bool_ or jnp.issubdtype(dtype, np.floating)):
                continue
            if fold := _FOLDED.get(compat.known_name(eqn)):
                with np.errstate(over="ignore"):
                    known[eqn.outvars[0]] = float(np.asarray(fold(*values)).astype(dtype))
        return known

    def scalar(self, atom: Atom) -> float | None:
        """The value of every element, if that is one known real number."""
        return _scalar(self._scalars, atom)


def _scalar(known: dict[Var, float], atom: Atom) -> float | None:
    if isinstance(atom, Var):
        return known.get(atom)
    is_real = np.ndim(atom.val) == 0 and not np.iscomplexobj(atom.val)
    return float(atom.val) if is_real else None


class Builder:
    """Makes a graph from another, whose equations it keeps or replaces in their order."""

    def __init__(self, source: Graph) -> None:
        self._source = source
        self._constants = dict(source.constants)
        self._eqns: list[JaxprEqn] = []
        self._replaced: dict[Var, Atom] = {}
        self._inlined_sizes: dict[Any, int] = {}
        self._traces: dict[Hashable, Any] = {}

    def _inlined_size(self, jaxpr: Any) -> int:
        if jaxpr not in self._inlined_sizes:
            self._inlined_sizes[jaxpr] = sum(
                self._inlined_size(eqn.params["jaxpr"]) if compat.is_plain_jit(eqn) else 1
                for eqn in jaxpr.eqns
            )
        return self._inlined_sizes[jaxpr]

    def _repeats_itself(self, jaxpr: Any) -> bool:
        """Calls that each call the next several times would grow exponentially if inlined."""
        size = self._inlined_size(jaxpr)
        return size > 256 and size > 32 * sum(1 for _ in distinct(jaxpr.eqns))

    def keep(self, eqn: JaxprEqn) -> None:
        self._eqns.append(eqn.replace(invars=_renamed(self._replaced, eqn.invars)))

    def replace(
        self, eqn: JaxprEqn, function: Callable[..., jax.Array], operands: Sequence[Atom]
    ) -> None:
        """Computes the one result of `eqn` as `function(*operands)`."""
        self.substitute(eqn.outvars, self.emit(eqn, function, operands))

    def substitute(self, values: Sequence[Var], replacements: Sequence[Atom]) -> None:
        """From here on, every use of one of the source's `values` reads its replacement."""
        self._replaced.update(zip(values, replacements, strict=True))

    def emit(
        self, eqn: JaxprEqn, function: Callable[..., Any], operands: Sequence[Atom]
    ) -> list[Atom]:
        """Appends the equations of `function(*operands)` in the name of `eqn`, for its results."""
        jaxpr = self.trace(eqn, function, operands)
        return self.inline(jaxpr, _renamed(self._replaced, operands), eqn, replaces_caller=True)

    def trace(self, eqn: JaxprEqn, function: Callable[..., Any], operands: Sequence[Atom]) -> Any:
        """The jaxpr of a function that is to stand in the place of `eqn`.

        Networks repeat their layers, so partial applications of one function to equal, hashable
        arguments are traced once for each list of types.
        """
        types = tuple(map(aval, operands))
        key = _identity(function), types, compat.settings_key(eqn)
        if key not in self._traces:
            with compat.settings_of(eqn):
                self._traces[key] = jax.make_jaxpr(function)(*types)
        return self._traces[key]

    def inline(
        self,
        jaxpr: Any,
        operands: Sequence[Atom],
        caller: JaxprEqn | None = None,
        *,
        replaces_caller: bool = False,
    ) -> list[Atom]:
        """Appends a copy of a jaxpr's equations, and returns its results."""
        jaxpr, constants = compat.open_jaxpr(jaxpr)
        names: dict[Var, Atom] = dict(zip(jaxpr.invars, operands, strict=True))
        for var, value in zip(jaxpr.constvars, constants, strict=True):
            names[var] = copy = Var(var.aval)
            self._constants[copy] = value
        for eqn in jaxpr.eqns:
            info = eqn.source_info
            if caller is not None:
                info = compat.source_within(caller, eqn, replaces_caller=replaces_caller)
            outvars = [Var(var.aval) for var in eqn.outvars]
            copied = eqn.replace(_renamed(names, eqn.invars), outvars, source_info=info)
            results: Sequence[Atom] = outvars
            if compat.is_plain_jit(eqn) and not self._repeats_itself(eqn.params["jaxpr"]):
                results = self.inline(
                    eqn.params["jaxpr"], copied.invars, copied, replaces_caller=replaces_caller
                )
            else:
                self._eqns.append(copied)
            names.update(zip(eqn.outvars, results, strict=True))
        return _renamed(names, jaxpr.outvars)

    def finish(self, outputs: Sequence[Atom] | None = None) -> Graph:
        outputs = _renamed(self._replaced, self._source.outputs if outputs is None else outputs)
        return Graph(self._source.inputs, self._constants, self._eqns, []).computing(outputs)


class Replacement(NamedTuple):
    """From the place of `eqn` on, `function(*operands)` stands for `results`.

    Those are the equation's, unless they are given: any values that are not used before it, or
    new variables that later replacements take as operands. Equations that are still in use stay.
    """

    eqn: JaxprEqn
    function: Callable[..., Any]
    operands: Sequence[Atom]
    results: Sequence[Var] | None = None


def rebuild(graph: Graph, replacements: Sequence[Replacement]) -> Graph:
    """Replacements that share a place are made in their order."""
    if not replacements:
        return graph
    builder, by_place = Builder(graph), collections.defaultdict(list)
    for replacement in replacements:
        by_place[id(replacement.eqn)].append(replacement)
    for eqn in graph.eqns:
        replaced: set[Var] = set()
        for _, function, operands, results in by_place.get(id(eqn), ()):
            builder.substitute(results or eqn.outvars, builder.emit(eqn, function, operands))
            replaced.update(results or eqn.outvars)
        if replaced.isdisjoint(eqn.outvars):
            builder.keep(eqn)
    return builder.finish()


def _identity(function: Any) -> Hashable:
    """Equal for partial applications of one function to equal arguments."""
    if not isinstance(function, functools.partial):
        return function  # type: ignore[no-any-return]
    parts = function.func, *map(_identity, function.args), tuple(function.keywords.items())
    try:
        hash(parts)
    except TypeError:
        return function
    return parts


def aval(atom: Atom) -> Any:
    return atom.aval


def variables(atoms: Sequence[Atom]) -> Iterator[Var]:
    return (atom for atom in atoms if isinstance(atom, Var))


def _renamed(names: dict[Var, Atom], atoms: Sequence[Atom]) -> list[Atom]:
    return [names.get(atom, atom) if isinstance(atom, Var) else atom for atom in atoms]


def nested(eqn: JaxprEqn, callers: tuple[JaxprEqn, ...] = ()) -> Iterator[tuple[JaxprEqn, ...]]:
    """`eqn` and every equation within it, each as the last of the calls that lead to it."""
    path = (*callers, eqn)
    yield path
    for jaxpr in jaxprs_in_params(eqn.params):
        for inner in jaxpr.eqns:
            yield from nested(inner, path)


def distinct(eqns: Sequence[JaxprEqn]) -> Iterator[JaxprEqn]:
    """These equations and all within them. A program that is called many times counts once."""
    pending, seen = list(eqns), set()
    while pending:
        yield (eqn := pending.pop())
        for jaxpr in jaxprs_in_params(eqn.params):
            if jaxpr not in seen:
                seen.add(jaxpr)
                pending += jaxpr.eqns
