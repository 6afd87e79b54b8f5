"""Runs a graph, on arrays or on tracers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jax.extend import source_info_util
from jax.extend.core import Literal, Primitive

from jax_xpu_dnn.transform.graph.graph import Atom, Graph


def bind(primitive: Primitive, /, *operands: Any, **params: Any) -> Sequence[Any]:
    """The results of a primitive, given its parameters as an equation holds them."""
    results = primitive.bind(*operands, **primitive.get_bind_params(params))
    return list(results) if primitive.multiple_results else [results]


def evaluate(graph: Graph, *arguments: Any) -> tuple[Any, ...]:
    values = graph.constants | dict(zip(graph.inputs, arguments, strict=True))

    def read(atom: Atom) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    outer_names = source_info_util.current_name_stack()
    for eqn in graph.eqns:
        traceback, names = eqn.source_info.traceback, outer_names + eqn.source_info.name_stack
        with source_info_util.user_context(traceback, name_stack=names), eqn.ctx.manager:
            results = bind(eqn.primitive, *map(read, eqn.invars), **eqn.params)
        values.update(zip(eqn.outvars, results, strict=True))
    return tuple(map(read, graph.outputs))
