"""The pass that puts calibrated layers into integers.

before:  y = convolution(x, w, steps=[add, relu]);  z = convolution(max_pool(y), v)
after:   y8 = convolution(round(x), w8, steps=[mul, add, relu, quantize])
         z = convolution(max_pool(y8), v8, steps=[mul, add])
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jax_xpu_dnn import compat, primitives
from jax_xpu_dnn.core.call import Call
from jax_xpu_dnn.freezing.calibrated import storage
from jax_xpu_dnn.freezing.calibrated.formats import Format
from jax_xpu_dnn.freezing.calibrated.layers import InIntegers, Layer, stored_in
from jax_xpu_dnn.freezing.calibrated.observations import Seen
from jax_xpu_dnn.freezing.passes import inlining
from jax_xpu_dnn.freezing.weights import Weights
from jax_xpu_dnn.operations.concatenation import Concatenation
from jax_xpu_dnn.transform.context import Context
from jax_xpu_dnn.transform.graph.graph import Atom, Builder, Graph, aval
from jax_xpu_dnn.transform.passes.contractions import call_of


def without_derivative_rules(graph: Graph, weights: Weights, context: Context) -> Graph:
    """The pass that shows what is inside pools and activations. Integers have no derivative."""
    return inlining.inline(graph, compat.CUSTOM_RULES, "call_jaxpr")


def _select(eqn: JaxprEqn, *operands: jax.Array) -> Any:
    if call := call_of(eqn):
        if isinstance(call.problem, Concatenation):
            return lax.concatenate(operands, call.problem.axis)
        return primitives.bind(dataclasses.replace(call, out_dtype=operands[0].dtype), *operands)
    if eqn.primitive.name == "pad":
        # With a constant there, XLA's loop for a max-pool of bytes takes five times as long.
        operands = operands[0], lax.optimization_barrier(operands[1])
    return compat.bind(eqn.primitive, *operands, **eqn.params)


def _rounded(result: Format, call: Call, rank: int, *operands: jax.Array) -> Any:
    call, arrays = stored_in(result, call, operands, rank)
    return primitives.bind_all(call, *arrays)


def _with_mean(layer: InIntegers, weights: Weights, mean: int, *operands: jax.Array) -> Any:
    return layer(weights.bind(mean), *operands)


def quantize(
    graph: Graph, weights: Weights, layers: Mapping[int, tuple[Layer, Seen]], largest_weight: int
) -> Graph:
    """`layers` has those to quantize, by the id of their equation."""
    formats, builder = storage.formats(graph, weights, layers), Builder(graph)
    copies: dict[tuple[Var, Format], Atom] = {}

    def in_bytes(user: JaxprEqn, atom: Atom, wanted: Format) -> Atom:
        if not isinstance(atom, Var):
            return builder.emit(user, wanted.round, [atom])[0]
        if (atom, wanted) not in copies:
            (copies[atom, wanted],) = builder.emit(user, wanted.round, [atom])
        return copies[atom, wanted]

    for eqn in graph.eqns:
        result, operands = formats.get(eqn.outvars[0]) if eqn.outvars else None, list(eqn.invars)
        function: Any
        if id(eqn) in layers:
            layer, seen = layers[id(eqn)]
            x = storage.input_format(formats, layer, seen)
            operands[0] = in_bytes(eqn, operands[0], x)
            residual = None if layer.residual is None else formats.get(layer.residual)
            if layer.residual and residual:
                operands[2 + layer.has_bias] = copies[layer.residual, residual]
            in_integers = InIntegers(
                layer.call, layer.has_bias, largest_weight, x, residual, result
            )
            function = functools.partial(
                _with_mean, in_integers, weights, weights.constant(seen.mean)
            )
        elif result and storage.only_selects(eqn):
            operands = [in_bytes(eqn, operand, result) for operand in operands]
            function = functools.partial(_select, eqn)
        elif result:
            rank = aval(eqn.outvars[0]).ndim
            function = functools.partial(_rounded, result, eqn.params["call"], rank)
        else:
            builder.keep(eqn)
            continue
        (value,) = builder.emit(eqn, function, operands)
        if result:
            copies[eqn.outvars[0], result] = value
        else:
            builder.substitute(eqn.outvars, [value])
    return builder.finish()
