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
from jax_xpu_dnn.transform.graph import ordering

Atom = Var | Literal

_LONGEST_PATTERN = 8

# What `Graph.scalar` computes. `jnp.var` checks its degrees of freedom with "sub" and "gt".
_FOLDED: dict[str | None, Callable[..., Any]] = {
    "broadcast_in_dim": float,
    "convert_element_type": float,
    "pvary": float,
    "reshape": float,
    "reshard": float,
    "squeeze": float,
    "stop_gradient": float,
    "neg": operator.neg,
    "mul": operator.mul,
    "div": np.divide,
    "pow": np.power,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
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
    known_inputs: dict[Var, float] = dataclasses.field(default_factory=dict)  # See `scalar`.

    @classmethod
    def of(cls, jaxpr: Any) -> Graph:
        inputs = [Var(var.aval) for var in jaxpr.invars]
        builder = Builder(cls(inputs, {}, [], []))
        return builder.finish_with_dead_code(builder.inline(jaxpr, inputs))

    @functools.cached_property
    def with_dead_code(self) -> Graph:
        """The graph as it was traced. Its live equations are the very same objects."""
        return dataclasses.replace(self, eqns=self.traced_eqns or self.eqns, traced_eqns=())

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
        return dataclasses.replace(self, eqns=live[::-1], outputs=outputs, traced_eqns=())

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
        known = dict(self.known_inputs)
        for eqn in (eqn for eqn in self.eqns if eqn.primitive.name in _FOLDED):
            dtype, values = aval(eqn.outvars[0]).dtype, [_scalar(known, x) for x in eqn.invars]
            is_exact = dtype == np.bool_ or eqn.primitive.name == "pvary"
            if None in values or not (is_exact or jnp.issubdtype(dtype, np.floating)):
                continue
            if fold := _FOLDED.get(compat.known_name(eqn)):
                with np.errstate(all="ignore"):
                    known[eqn.outvars[0]] = float(np.asarray(fold(*values)).astype(dtype))
        return known

    def scalar(self, atom: Atom) -> float | None:
        """The value of every element, if that is one known real number."""
        return _scalar(self._scalars, atom)


def _scalar(known: dict[Var, float], atom: Atom) -> float | None:
    if isinstance(atom, Var):
        return known.get(atom)
    is_real = np.ndim(atom.val) == 0 and not np.iscomplexobj(atom.val)
    # The tangent of a boolean or an integer has no value at all.
    return float(atom.val) if is_real and aval(atom).dtype != jax.float0 else None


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
        graph = dataclasses.replace(self._source, constants=self._constants, eqns=self._eqns)
        return graph.computing(outputs)

    def finish_with_dead_code(self, outputs: Sequence[Atom]) -> Graph:
        return dataclasses.replace(self.finish(outputs), traced_eqns=self._eqns)

    def substitute_earlier_uses(self) -> None:
        """Has the equations so far read the replacements too, and so moves them down. Nothing
        changes if a replacement needs one of those equations."""
        renamed = [eqn.replace(invars=_renamed(self._replaced, eqn.invars)) for eqn in self._eqns]
        self._eqns = ordering.in_order(renamed) or self._eqns


class Replacement(NamedTuple):
    """From the place of `eqn` on, `function(*operands)` stands for `results`.

    Those are the equation's, unless they are given: any values, or new variables that later
    replacements take as operands. Equations that are still in use stay, and those that used one of
    the results earlier move down where they can. The new equations get the line and the layer's
    name of `source`, or else of `eqn`.
    """

    eqn: JaxprEqn
    function: Callable[..., Any]
    operands: Sequence[Atom]
    results: Sequence[Var] | None = None
    source: JaxprEqn | None = None


def rebuild(graph: Graph, replacements: Sequence[Replacement]) -> Graph:
    """Replacements that share a place are made in their order."""
    if not replacements:
        return graph
    builder, by_place = Builder(graph), collections.defaultdict(list)
    for replacement in replacements:
        by_place[id(replacement.eqn)].append(replacement)
    for eqn in graph.eqns:
        stays = True
        for _, function, operands, results, source in by_place.get(id(eqn), ()):
            named = eqn if source is None else eqn.replace(source_info=source.source_info)
            builder.substitute(results or eqn.outvars, builder.emit(named, function, operands))
            if not results or not {*results}.isdisjoint(eqn.outvars):
                stays = False
        if stays:
            builder.keep(eqn)
    if any(
        graph.position(user) < graph.position(eqn)
        for eqn, _, _, results, _ in replacements
        for var in results or ()
        for user in graph.users(var)[:1]
    ):
        builder.substitute_earlier_uses()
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


def distinct(eqns: Sequence[JaxprEqn]) -> Iterator[JaxprEqn]:
    """These equations and all within them. A program that is called many times counts once."""
    pending, seen = list(eqns), set()
    while pending:
        yield (eqn := pending.pop())
        for jaxpr in jaxprs_in_params(eqn.params):
            if jaxpr not in seen:
                seen.add(jaxpr)
                pending += jaxpr.eqns
