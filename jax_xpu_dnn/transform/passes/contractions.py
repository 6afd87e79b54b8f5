"""The pass that puts our primitives in place of lax's convolutions and matmuls."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from jax_xpu_dnn import compat, primitives
from jax_xpu_dnn.api import drop_ins, lax_forms
from jax_xpu_dnn.backends import request
from jax_xpu_dnn.core.call import Call
from jax_xpu_dnn.transform.context import Context
from jax_xpu_dnn.transform.graph.graph import Builder, Graph, aval, distinct
from jax_xpu_dnn.transform.passes import as_written, casts
from jax_xpu_dnn.transform.patterns import convolution_gradients

DROP_INS: dict[str, Callable[..., jax.Array]] = {
    "conv_general_dilated": drop_ins.conv_general_dilated,
    "dot_general": drop_ins.dot_general,
}


def call_of(eqn: JaxprEqn) -> Call | None:
    """The call, if `eqn` binds one of our primitives."""
    return primitives.call_of(eqn.primitive, eqn.params)


def why_lax_keeps(eqn: JaxprEqn) -> str | None:
    if unknown := compat.unknown_parameters(eqn):
        settings = " and ".join(f"{name}={value!r}" for name, value in unknown.items())
        return f"it has {settings}, which only lax knows how to honour"
    lhs, rhs, result = map(aval, (*eqn.invars, *eqn.outvars))
    return lax_forms.why_lax_keeps(lhs, rhs, result, **eqn.params)


def _with_type(wanted: Any, function: Callable[..., jax.Array], *operands: Any) -> jax.Array:
    """The rest of the program was traced for lax's result, with its sharding and weak type."""
    result = function(*operands)
    given = jax.typeof(result)
    if any(map(compat.is_partitioned, (given, wanted))) and given.sharding != wanted.sharding:
        result = jax.sharding.reshard(result, wanted.sharding)
    if given.weak_type != wanted.weak_type:
        result = lax.convert_element_type_p.bind(
            result, new_dtype=wanted.dtype, weak_type=wanted.weak_type, sharding=None
        )
    return result


def _call_within(jaxpr: Any) -> tuple[Call, list[Any]]:
    """The one call of ours in a jaxpr, and the types of its factors."""
    eqn = next(filter(call_of, distinct(jaxpr.eqns)))
    return eqn.params["call"], list(map(aval, eqn.invars))


def _try_to_replace(builder: Builder, graph: Graph, eqn: JaxprEqn, context: Context) -> bool:
    if reason := why_lax_keeps(eqn):
        request.require_fallback(reason)
        return False
    plain = functools.partial(DROP_INS[eqn.primitive.name], **compat.set_parameters(eqn))
    special = convolution_gradients.recognise(graph, eqn) or casts.see_through(graph, eqn, context)
    function, operands = special or (plain, eqn.invars)
    typed = functools.partial(_with_type, aval(eqn.outvars[0]), function)
    if as_written.is_possible(eqn, context):
        call, types = _call_within(builder.trace(eqn, typed, operands))
        if as_written.is_faster(graph, eqn, call, types, operands, context):
            return False
    builder.replace(eqn, typed, operands)
    return True


def replace(graph: Graph, context: Context) -> Graph:
    builder, changed = Builder(graph), False
    for eqn in graph.eqns:
        if eqn.primitive.name in DROP_INS and _try_to_replace(builder, graph, eqn, context):
            changed = True
        else:
            builder.keep(eqn)
    return builder.finish() if changed else graph
