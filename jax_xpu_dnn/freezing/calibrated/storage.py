"""Which activations are stored in 8 bits, and in which format.

An array is, if all its users can read it so: quantized layers, as x or as a residual, and
operations that only move or select values, whose own result is stored in 8 bits. Rounding keeps the
order of values, so it may come before those. The arrays that they connect share one format.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Mapping

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal, Var

from jax_xpu_dnn import compat
from jax_xpu_dnn.freezing.calibrated.formats import Format, Range, joined
from jax_xpu_dnn.freezing.calibrated.layers import Layer
from jax_xpu_dnn.freezing.calibrated.observations import Seen
from jax_xpu_dnn.freezing.weights import Weights
from jax_xpu_dnn.operations.concatenation import Concatenation
from jax_xpu_dnn.operations.convolution import Convolution
from jax_xpu_dnn.operations.matmul import Matmul
from jax_xpu_dnn.operations.pool import Pool
from jax_xpu_dnn.transform.graph.graph import Graph, aval, variables
from jax_xpu_dnn.transform.passes.contractions import call_of

_SELECTING = frozenset(
    """broadcast_in_dim concatenate max min pad reduce_window_max reduce_window_min reshape rev
    slice squeeze transpose""".split()  # noqa: SIM905
)


def only_selects(eqn: JaxprEqn) -> bool:
    if len(eqn.outvars) != 1:
        return False
    if call := call_of(eqn):
        return isinstance(call.problem, (Concatenation, Pool))
    is_known = compat.known_name(eqn) in _SELECTING
    return is_known and bool(jnp.issubdtype(aval(eqn.outvars[0]).dtype, jnp.floating))


def rounds_as_it_stores(eqn: JaxprEqn | None) -> bool:
    """Whether this is a layer, in float or not, that can take one more step."""
    call = eqn and call_of(eqn)
    if not call or not isinstance(call.problem, (Convolution, Matmul)):
        return False
    return call.problem.takes_steps and not call.kept and call.out_dtype.itemsize <= 4


def _allows_channel_scales(eqn: JaxprEqn) -> bool:
    """Layers do, and pools, whole or in their parts, that leave the last axis alone."""
    name, call, shape = compat.known_name(eqn), call_of(eqn), aval(eqn.outvars[0]).shape
    if call and isinstance(call.problem, Pool):
        return len(shape) - 1 not in call.problem.axes
    if name in ("reduce_window_max", "reduce_window_min"):
        keys = "window_dimensions", "window_strides", "base_dilation", "padding"
        return [eqn.params[key][-1:] for key in keys] == [(1,), (1,), (1,), ((0, 0),)]
    if name in ("max", "min", "slice"):
        return all(aval(x).shape[-1:] == shape[-1:] for x in eqn.invars)
    if name == "pad":
        # These values round to the same byte on any scale.
        fill = eqn.invars[1]
        is_uniform = isinstance(fill, Literal) and abs(float(fill.val)) in (0, math.inf)
        return is_uniform and eqn.params["padding_config"][-1:] == ((0, 0, 0),)
    return not only_selects(eqn)


def formats(
    graph: Graph, weights: Weights, layers: Mapping[int, tuple[Layer, Seen]]
) -> dict[Var, Format]:
    """`layers` has those that are quantized, by the id of their equation."""
    ranges: dict[Var, Range] = {}  # Of the arrays in 8 bits: what their users need.
    neighbours = collections.defaultdict(list)

    def range_for(user: JaxprEqn | None, var: Var) -> Range | None:
        if user is not None and only_selects(user):
            return ranges.get(user.outvars[0])
        if user is None or id(user) not in layers:
            return None
        layer, seen = layers[id(user)]
        needs = [seen.range_for(layer)] * (user.invars[0] is var)
        if layer.residual is var and seen.residual:
            needs.append(seen.residual)
        return joined(*needs) if len(needs) == user.invars.count(var) else None

    for eqn in reversed(graph.eqns):
        var = eqn.outvars[0] if rounds_as_it_stores(eqn) or only_selects(eqn) else None
        if var is None or weights.is_fixed(graph, var):
            continue
        needs = [range_for(user, var) for user in graph.users(var)]
        if needs and all(needs):
            needed = joined(*filter(None, needs))
            ranges[var] = needed if _allows_channel_scales(eqn) else needed.whole()
            for operand in variables(eqn.invars if only_selects(eqn) else ()):
                neighbours[var].append(operand)
                neighbours[operand].append(var)

    found: dict[Var, Format] = {}
    for first in (var for var in ranges if var not in found):
        connected = {first: None}
        pending = [first]
        while pending:
            new = [x for x in neighbours[pending.pop()] if x in ranges and x not in connected]
            connected |= dict.fromkeys(new)
            pending += new
        found |= dict.fromkeys(connected, Format.covering(joined(*(ranges[x] for x in connected))))
    return found


def input_format(stored: Mapping[Var, Format], layer: Layer, seen: Seen) -> Format:
    """The one that the layer's x is stored in, or else the one that it is rounded to."""
    return stored.get(layer.eqn.invars[0]) or Format.covering(seen.range_for(layer))  # type: ignore[arg-type]
