"""The pass that gives our kernel the large sums and means over pixels, tokens or examples.

    before:  (dy * x).sum((1, 2))
    after:   column_sums(dy, x)

They are global average pools, and the gradients of whatever is broadcast: gates, scales, positions.
XLA sums 16-bit arrays some thirty times more slowly than it reads them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Var

from jax_xpu_dnn import compat, primitives
from jax_xpu_dnn.backends import selection
from jax_xpu_dnn.core.call import Call
from jax_xpu_dnn.operations.column_sums import ColumnSums
from jax_xpu_dnn.transform.context import Context
from jax_xpu_dnn.transform.graph import terms
from jax_xpu_dnn.transform.graph.graph import Atom, Graph, Replacement, aval, rebuild

_FEWEST_ELEMENTS = 1 << 15
_FEWEST_ROWS = 8
_FEWEST_COLUMNS = 8


def _before_widening(graph: Graph, x: Atom) -> Atom:
    cast = graph.producer(x)
    if cast is None or compat.known_name(cast) != "convert_element_type":
        return x
    narrow = aval(cast.invars[0]).dtype
    return cast.invars[0] if narrow.itemsize > 1 and terms.holds(aval(x).dtype, narrow) else x


def _factors(graph: Graph, x: Atom) -> Sequence[Atom]:
    """What the kernel reads in place of x: two factors, if nothing else needs their product."""
    source = _before_widening(graph, x)
    product = graph.producer(source)
    if product is None or compat.known_name(product) != "mul":
        return [source]
    is_only_summed = all(
        len(graph.users(each)) == 1 for each in (x, source) if isinstance(each, Var)
    )
    if not is_only_summed or any(aval(each) != aval(source) for each in product.invars):
        return [source]
    narrow = [_before_widening(graph, factor) for factor in product.invars]
    return narrow if aval(narrow[0]) == aval(narrow[1]) else product.invars


def _is_stored(graph: Graph, x: Atom) -> bool:
    """Whether XLA would write x to memory anyway, rather than compute it within the sum."""
    eqn = graph.producer(x)
    if eqn is None or not isinstance(x, Var):
        return True
    if eqn.primitive.name == "broadcast_in_dim":
        return False
    return eqn.primitive.name not in compat.ELEMENTWISE or len(graph.users(x)) > 1


def _division(graph: Graph, sums: JaxprEqn, rows: int) -> JaxprEqn | None:
    """The equation that turns these sums into means, if nothing else needs them."""
    (user, *others), result = graph.users(sums.outvars[0]) or [None], aval(sums.outvars[0])
    if user is None or others or len(user.outvars) != 1:
        return None
    after, name = aval(user.outvars[0]), compat.known_name(user)
    if (after.size, after.dtype) != (result.size, result.dtype) or compat.is_partitioned(after):
        return None
    if name == "broadcast_in_dim":  # For `keepdims`.
        places = list(user.params["broadcast_dimensions"])
        return _division(graph, user, rows) if places == sorted(places) else None
    is_mean = name == "div" and user.invars[0] is sums.outvars[0]
    return user if is_mean and graph.scalar(user.invars[1]) == rows else None


def _run(call: Call, shape: tuple[int, ...], *operands: jax.Array) -> jax.Array:
    return primitives.bind(call, *operands).reshape(shape)


def _replacement(graph: Graph, eqn: JaxprEqn, context: Context) -> Replacement | None:
    x, result = aval(eqn.invars[0]), aval(eqn.outvars[0])
    if compat.is_partitioned(x) or x.weak_type:
        return None
    if any(map(jax.export.is_symbolic_dim, x.shape[min(eqn.params["axes"], default=0) :])):
        return None  # Only the leading axes that are kept may be open, as a saved model's batch is.
    shape = compat.known_shape(x.shape)
    summed = [axis for axis in eqn.params["axes"] if shape[axis] > 1]
    axes = range(min(summed, default=0), max(summed, default=-1) + 1)
    rows = math.prod(shape[axis] for axis in axes)
    if (
        math.prod(shape) < _FEWEST_ELEMENTS
        or rows < _FEWEST_ROWS
        or rows * result.size != x.size  # An axis between the summed ones is kept.
        or math.prod(shape[axes.stop :]) < _FEWEST_COLUMNS
        or not terms.holds(np.dtype(np.float32), x.dtype)
        or x.dtype.itemsize == 1
    ):
        return None
    factors = _factors(graph, eqn.invars[0])
    if x.dtype.itemsize > 2 and not all(_is_stored(graph, factor) for factor in factors):
        return None
    last = _division(graph, eqn, rows) or eqn
    problem = ColumnSums(axes, 1 if last is eqn else rows)
    call = Call(problem, result.dtype, context.backend, recognised=True)
    call, types = call.join((*map(aval, factors), None)[:2])
    if selection.select(call, types, selection.Target(context.platform)).kernels is None:
        return None
    return Replacement(last, functools.partial(_run, call, aval(last.outvars[0]).shape), factors)


def replace(graph: Graph, context: Context) -> Graph:
    sums = (eqn for eqn in graph.eqns if context.fuses and compat.known_name(eqn) == "reduce_sum")
    return rebuild(graph, list(filter(None, (_replacement(graph, eqn, context) for eqn in sums))))
