"""The pass that puts our primitives in place of lax's convolutions and matmuls.

    before:  conv_general_dilated(x, w), channels-first
    after:   to_nchw(convolution(to_nhwc(x), to_hwio(w)))

`convolution_gradients` finds the backward passes among them, `casts` reads a factor from before its
cast, and `as_written` decides which are faster in XLA.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from jax_xpu_dnn import compat, primitives
from jax_xpu_dnn.api import from_lax
from jax_xpu_dnn.backends import request
from jax_xpu_dnn.core.call import Call
from jax_xpu_dnn.operations.convolution import Convolution
from jax_xpu_dnn.transform.context import Context
from jax_xpu_dnn.transform.graph.graph import Builder, Graph, aval, distinct
from jax_xpu_dnn.transform.passes import as_written, casts
from jax_xpu_dnn.transform.patterns import convolution_gradients


def is_layer(eqn: JaxprEqn) -> bool:
    """Whether it is one of our calls, or a convolution or matmul of lax's."""
    return bool(call_of(eqn)) or is_lax_contraction(eqn)


def unquantized_convolutions(graph: Graph) -> Iterator[tuple[JaxprEqn, Call]]:
    """Those among our calls, in any of the three passes."""
    for eqn in graph.eqns:
        call = call_of(eqn)
        if call and isinstance(call.problem, Convolution) and not call.is_quantized:
            yield eqn, call


def call_of(eqn: JaxprEqn) -> Call | None:
    """The call, if `eqn` binds one of our primitives."""
    return primitives.call_of(eqn.primitive, eqn.params)


def is_lax_contraction(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in compat.CONTRACTIONS


def why_lax_keeps(eqn: JaxprEqn) -> str | None:
    return from_lax.why_lax_keeps(from_lax.Equation.of(eqn))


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


def call_within(jaxpr: Any) -> tuple[Call, list[Any]]:
    """The one call of ours in a jaxpr, and the types of its factors."""
    eqn = next(filter(call_of, distinct(jaxpr.eqns)))
    return eqn.params["call"], list(map(aval, eqn.invars))


def translation(eqn: JaxprEqn) -> Callable[..., jax.Array]:
    """The function that computes one of lax's contractions with our primitive, as it is written."""
    plain = functools.partial(from_lax.translate, from_lax.Equation.of(eqn))
    return functools.partial(_with_type, aval(eqn.outvars[0]), plain)


def _try_to_replace(builder: Builder, graph: Graph, eqn: JaxprEqn, context: Context) -> bool:
    if reason := why_lax_keeps(eqn):
        request.require_fallback(reason)
        return False
    if as_written.always_stays(eqn, context):
        return False
    special = convolution_gradients.recognise(graph, eqn) or casts.see_through(graph, eqn, context)
    typed, operands = translation(eqn), list(eqn.invars)
    if special:
        typed, operands = (
            functools.partial(_with_type, aval(eqn.outvars[0]), special[0]),
            list(special[1]),
        )
    if as_written.is_possible(eqn, context):
        call, types = call_within(builder.trace(eqn, typed, operands))
        if as_written.is_faster(graph, eqn, call, types, operands, context):
            return False
    builder.replace(eqn, typed, operands)
    return True


def replace(graph: Graph, context: Context) -> Graph:
    builder, changed = Builder(graph), False
    for eqn in graph.eqns:
        if is_lax_contraction(eqn) and _try_to_replace(builder, graph, eqn, context):
            changed = True
        else:
            builder.keep(eqn)
    return builder.finish() if changed else graph
