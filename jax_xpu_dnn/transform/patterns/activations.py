"""Recognises the activations of `jax.nn` in a graph.

The patterns are traced from the epilogue's own formulas. A match is thus the very expression that
the fused step is differentiated as, whichever version of JAX spelled it.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from jax_xpu_dnn import compat
from jax_xpu_dnn.core import epilogue
from jax_xpu_dnn.transform.graph.graph import Atom, Graph, aval

# The elementwise functions with a derivative rule of their own, by the names in their equations.
_WITH_RULES: dict[str, tuple[epilogue.Formula, int]] = {
    "relu": (jax.nn.relu, 1),
    "relu6": (jax.nn.relu6, 1),
    "logaddexp": (jnp.logaddexp, 2),
    "_logaddexp": (jnp.logaddexp, 2),
}

# "round" is left out: it would turn the fused step's finer rounding into a jump of 1.
_PLAIN = tuple(name for name in epilogue.UNARY if name != "round")
_WITH_ALPHA = ("leaky_relu", "elu")


def _traced(formula: epilogue.Formula, dtype: np.dtype[Any], *shapes: tuple[int, ...]) -> Graph:
    return Graph.of(jax.make_jaxpr(formula)(*(jax.ShapeDtypeStruct(s, dtype) for s in shapes)))


def _settings(eqn: JaxprEqn) -> Hashable:
    unknown = tuple(compat.unknown_parameters(eqn).items())
    return eqn.primitive.name, eqn.params.get("y"), eqn.params.get("accuracy"), unknown


def _expression(jaxpr: Any) -> Hashable:
    """An elementwise jaxpr as a list of numbered operations, the same for every shape."""
    if compat.open_jaxpr(jaxpr)[0].constvars:
        return None
    graph = Graph.of(jaxpr)
    names: dict[Atom, Hashable] = {var: ("input", i) for i, var in enumerate(graph.inputs)}
    operations: list[Hashable] = []

    def name(atom: Atom) -> Hashable:
        value = graph.scalar(atom)
        return names.get(atom) if value is None and isinstance(atom, Var) else value

    for eqn in graph.eqns:
        if compat.known_name(eqn) == "pvary":
            names[eqn.outvars[0]] = name(eqn.invars[0])
        elif not eqn.outvars or graph.scalar(eqn.outvars[0]) is None:
            body = eqn.params.get("call_jaxpr")
            operations.append((_settings(eqn), body and _expression(body), *map(name, eqn.invars)))
            names.update(dict.fromkeys(eqn.outvars, ("operation", len(operations))))
    return *operations, *map(name, graph.outputs)


@functools.cache
def _known_expressions(name: str, dtype: np.dtype[Any]) -> tuple[Hashable, Hashable]:
    formula, count = _WITH_RULES[name]
    eqn = _traced(formula, dtype, *[(2,)] * count).eqns[-1]
    return _expression(eqn.params["call_jaxpr"]), _expression(compat.custom_jvp_rule(eqn))


def known_function(eqn: JaxprEqn) -> Callable[..., jax.Array] | None:
    """The function of JAX's that a `custom_jvp_call` is, in both its value and its derivative."""
    if compat.known_name(eqn) != "custom_jvp_call":
        return None
    body = eqn.params["call_jaxpr"]
    name = compat.open_jaxpr(body)[0].debug_info.func_name
    if name not in _WITH_RULES or len(eqn.invars) != _WITH_RULES[name][1] or not eqn.outvars:
        return None
    dtype = aval(eqn.outvars[0]).dtype
    if not jnp.issubdtype(dtype, jnp.floating):
        return None
    value, rule = _known_expressions(name, dtype)
    same = _expression(body) == value and _expression(compat.custom_jvp_rule(eqn)) == rule
    return _WITH_RULES[name][0] if same else None


@functools.cache
def _patterns(dtype: np.dtype[Any]) -> list[tuple[str, Graph]]:
    patterns = [(name, _traced(epilogue.UNARY[name], dtype, (2,))) for name in _PLAIN]
    for name in _WITH_ALPHA:
        patterns.append((name, _traced(epilogue.PARAMETRIC[name][0], dtype, (2,), ())))
    return [*patterns, ("square", _traced(lambda v: v**2, dtype, (2,)))]


@dataclasses.dataclass
class Match:
    """An activation's equations, the last one first, and its alpha if it takes one."""

    name: str
    eqns: list[JaxprEqn] = dataclasses.field(default_factory=list)
    alpha: float | None = None


def _match(graph: Graph, source: Var, root: Var, name: str, pattern: Graph) -> Match | None:
    match = Match(name)

    def same(wanted: Atom, atom: Atom) -> bool:
        if wanted is pattern.inputs[0]:
            return atom is source
        if wanted is pattern.inputs[-1]:
            value = graph.scalar(atom)
            match.alpha = value if match.alpha is None else match.alpha
            return value is not None and value == match.alpha
        if (value := pattern.scalar(wanted)) is not None:
            return value == graph.scalar(atom)
        model, eqn = pattern.producer(wanted), graph.producer(atom)
        if model is None or eqn is None or _settings(model) != _settings(eqn):
            return False
        match.eqns.append(eqn)
        return (
            len(model.invars) == len(eqn.invars)
            and aval(atom).shape == aval(source).shape
            and aval(atom).dtype == aval(wanted).dtype
            and all(map(same, model.invars, eqn.invars))
            and known_function(model) is known_function(eqn)
        )

    if not same(pattern.outputs[0], root):
        return None
    inside = set(map(id, match.eqns))
    between = [source, *(eqn.outvars[0] for eqn in match.eqns[1:])]
    private = all(id(user) in inside for var in between for user in graph.users(var))
    return match if private else None


def find(graph: Graph, source: Var) -> Match | None:
    """The longest activation of `source`, if nothing else uses it or a value within."""
    patterns = _patterns(aval(source).dtype)
    # Any path from the source leads to the activation's last equation, so one is enough.
    path = [source]
    for _ in range(max(len(pattern.eqns) for _, pattern in patterns)):
        user = next(iter(graph.users(path[-1])), None)
        if user is None or len(user.outvars) != 1:
            break
        path.append(user.outvars[0])
    matches = (_match(graph, source, root, *entry) for root in path[:0:-1] for entry in patterns)
    return next(filter(None, matches), None)
