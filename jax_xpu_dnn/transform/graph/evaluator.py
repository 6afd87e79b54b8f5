"""Runs a graph, on arrays or on tracers."""

from __future__ import annotations

from typing import Any

from jax.extend.core import Literal

from jax_xpu_dnn import compat
from jax_xpu_dnn.transform.graph.graph import Atom, Graph


def evaluate(graph: Graph, *arguments: Any) -> tuple[Any, ...]:
    values = graph.constants | dict(zip(graph.inputs, arguments, strict=True))

    def read(atom: Atom) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for eqn in graph.eqns:
        with compat.source_of(eqn), compat.settings_of(eqn):
            results = compat.bind(eqn.primitive, *map(read, eqn.invars), **eqn.params)
        values.update(zip(eqn.outvars, results, strict=True))
    return tuple(map(read, graph.outputs))
