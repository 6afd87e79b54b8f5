"""Terms: equations in the one spelling that the matcher compares.

    written                                     term
    square(a), a**2                             mul(a, a)
    a / b                                       mul(a, reciprocal(b))
    a / 4                                       mul(a, 0.25)
    rsqrt(a), a**-0.5, 1 / sqrt(a)              reciprocal(sqrt(a))
    sum(a) / n, sum(a) * (1 / n)                mean(a)
    add_any(a, b)                               add(a, b)
    a move, a broadcast, a widening cast,       copy(a)
        a + 0, a * 1, where(True, a, b)
    a narrowing cast between floats             rounded(a)

A term is made when it is first asked for, and the graph does not change.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from jax_xpu_dnn import compat
from jax_xpu_dnn.transform.graph import axes
from jax_xpu_dnn.transform.graph.derivative_rules import known_function
from jax_xpu_dnn.transform.graph.graph import Atom, Graph, aval

COMMUTATIVE = frozenset({"add", "mul", "max", "min"})

# For each operation, the constant that leaves its other operand unchanged.
NEUTRAL = {"add": 0.0, "sub": 0.0, "mul": 1.0, "div": 1.0}

# Without a limit, many searches of one long chain would take time in the square of its length.
_MOST_COPIES = 8


@dataclasses.dataclass(frozen=True)
class Constant:
    """An array whose elements all have one known value."""

    value: float
    dtype: np.dtype[Any]

    def agrees_with(self, other: Constant) -> bool:
        """Whether the two, or their reciprocals, round to one number in the coarser type."""
        if self.value == other.value:
            return True
        floats = [x.dtype for x in (self, other) if jnp.issubdtype(x.dtype, np.floating)]
        dtype = min(floats, key=lambda each: jnp.finfo(each).nmant, default=np.dtype(np.float64))
        with np.errstate(all="ignore"):
            values = np.array([self.value, other.value])
            pairs = np.stack([values, 1 / values]).astype(dtype)
        return any(a == b and a != 0 and math.isfinite(a) for a, b in pairs)


@dataclasses.dataclass(frozen=True, eq=False)
class Term:
    name: Any  # An operation's name, or the function that a `custom_jvp_call` is.
    operands: tuple[Operand, ...] = ()
    eqns: tuple[JaxprEqn, ...] = ()  # Those that spell it. A reduction comes last.


# A value of the graph, or one that only a term's spelling has, such as the reciprocal in `a / b`.
Operand = Atom | Term | Constant

_OPAQUE = Term(None)


def holds(wide: np.dtype[Any], narrow: np.dtype[Any]) -> bool:
    """Whether both are floats, and the first has every value of the second."""
    if not (jnp.issubdtype(wide, np.floating) and jnp.issubdtype(narrow, np.floating)):
        return False
    a, b = jnp.finfo(wide), jnp.finfo(narrow)
    return bool(wide == narrow or (a.nmant >= b.nmant and a.nexp >= b.nexp and a.bits > b.bits))


def _has_one_type(eqn: JaxprEqn) -> bool:
    return all(aval(atom).dtype == aval(eqn.outvars[0]).dtype for atom in eqn.invars)


def _stays_in_place(eqn: JaxprEqn) -> bool:
    before, after = aval(eqn.invars[0]), aval(eqn.outvars[0])
    return before == after or not (compat.is_partitioned(before) or compat.is_partitioned(after))


def _passed_on(graph: Graph, eqn: JaxprEqn) -> Term | None:
    """The term of an equation that passes a value on, with at most a rounding."""
    name = compat.known_name(eqn)
    if axes.of_copy(eqn) is not None or (name == "reshard" and _stays_in_place(eqn)):
        return Term("copy", (eqn.invars[0],), (eqn,))
    if name == "convert_element_type":
        before, after = aval(eqn.invars[0]).dtype, aval(eqn.outvars[0]).dtype
        if all(jnp.issubdtype(dtype, np.floating) for dtype in (before, after)):
            return Term("copy" if holds(after, before) else "rounded", (eqn.invars[0],), (eqn,))
    if name == "select_n" and (case := graph.scalar(eqn.invars[0])) in (0, 1):
        return Term("copy", (eqn.invars[1:][int(case)],), (eqn,)) if eqn.invars[2:] else None
    if name in NEUTRAL and _has_one_type(eqn):
        for value, other in (eqn.invars, eqn.invars[::-1])[: 1 + (name in COMMUTATIVE)]:
            if graph.scalar(other) == NEUTRAL[name]:
                return Term("copy", (value,), (eqn,))
    return None


def origins(
    graph: Graph, operand: Operand, *, through_rounding: bool
) -> Iterator[tuple[Operand, tuple[JaxprEqn, ...]]]:
    """`operand` and each value that it is a copy of, with the equations that lie between."""
    between: tuple[JaxprEqn, ...] = ()
    for _ in range(_MOST_COPIES):
        yield operand, between
        if not isinstance(operand, Var) or graph.scalar(operand) is not None:
            return
        if (key := (_passed_on, operand)) not in graph.cache:
            eqn = graph.producer(operand)
            graph.cache[key] = eqn and _passed_on(graph, eqn)
        term = graph.cache[key]
        if term is None or (term.name == "rounded" and not through_rounding):
            return
        operand, between = term.operands[0], between + term.eqns


def _constant(graph: Graph, atom: Atom) -> Constant | None:
    value = graph.scalar(atom)
    return None if value is None else Constant(value, aval(atom).dtype)


def _product(graph: Graph, eqn: JaxprEqn, value: Atom, factor: Constant) -> Term:
    """`value * factor`, which may be a mean."""
    *_, (source, between) = origins(graph, value, through_rounding=True)
    total = graph.producer(source) if isinstance(source, Var) else None
    if total is not None and compat.known_name(total) == "reduce_sum":
        count = math.prod(aval(total.invars[0]).shape[axis] for axis in total.params["axes"])
        share = 1 / count if isinstance(count, int) and count else math.nan
        if factor.agrees_with(Constant(share, np.dtype(np.float64))):
            return Term("mean", (total.invars[0],), (eqn, *between, total))
    return Term("mul", (value, factor), (eqn,))


def _power(eqn: JaxprEqn, exponent: float | None) -> Term:
    base = eqn.invars[0]
    if exponent == 2:
        return Term("mul", (base, base), (eqn,))
    if exponent == 0.5:
        return Term("sqrt", (base,), (eqn,))
    if exponent in (-1, -0.5):
        return Term("reciprocal", (base if exponent == -1 else Term("sqrt", (base,)),), (eqn,))
    if exponent is None:
        return Term("pow", tuple(eqn.invars), (eqn,))
    return Term("pow", (base, Constant(exponent, np.dtype(np.float64))), (eqn,))


def _spelled(graph: Graph, eqn: JaxprEqn) -> Term:
    name = compat.known_name(eqn)
    if name == "custom_jvp_call":
        return Term(known_function(eqn), tuple(eqn.invars), (eqn,))
    is_plain = name in compat.ELEMENTWISE or name in compat.REDUCTIONS
    if not is_plain or not compat.set_parameters(eqn).keys() <= {"y", "axes", "out_sharding"}:
        return _OPAQUE
    if name in ("pow", "integer_pow", "square", "rsqrt"):
        fixed = {"square": 2, "rsqrt": -0.5}.get(name, eqn.params.get("y"))
        return _power(eqn, graph.scalar(eqn.invars[1]) if name == "pow" else fixed)
    if name in ("mul", "div"):
        a, b = eqn.invars
        first, second = _constant(graph, a), _constant(graph, b)
        if name == "mul" and (factor := second or first):
            return _product(graph, eqn, a if second else b, factor)
        if name == "div" and second and second.value:
            return _product(graph, eqn, a, Constant(1 / second.value, second.dtype))
        if name == "div" and first and first.value == 1:
            return Term("reciprocal", (b,), (eqn,))
        if name == "div":
            return Term("mul", (a, Term("reciprocal", (b,))), (eqn,))
    return Term("add" if name == "add_any" else name, tuple(eqn.invars), (eqn,))


def read(graph: Graph, operand: Operand) -> tuple[Term | Constant, tuple[JaxprEqn, ...]]:
    """What computes `operand`, and the equations that then only copy or round it."""
    if isinstance(operand, (Term, Constant)):
        return operand, ()
    if not isinstance(operand, Var):
        return _constant(graph, operand) or _OPAQUE, ()
    if (key := (read, operand)) not in graph.cache:
        *_, (source, between) = origins(graph, operand, through_rounding=True)
        assert not isinstance(source, (Term, Constant))
        eqn = graph.producer(source)
        term = _constant(graph, source) or (_spelled(graph, eqn) if eqn else _OPAQUE)
        graph.cache[key] = term, between
    return graph.cache[key]  # type: ignore[no-any-return]
