"""The pass that splits a layer's weights instead of its result, as in a gated linear unit.

    before:  a, b = split(x @ w + bias);                 dx = concatenate([da, db]) @ w.T
    after:   a = x @ w1 + bias1;  b = x @ w2 + bias2;    dx = da @ w1.T + db @ w2.T

No large array is then copied, and what follows each part can be fused into that part's matmul.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jax_xpu_dnn import compat
from jax_xpu_dnn.core.types import FLOAT_TYPES, Shape, accumulator_type
from jax_xpu_dnn.operations.matmul import Matmul, from_dimension_numbers
from jax_xpu_dnn.transform.context import Context
from jax_xpu_dnn.transform.graph.graph import Graph, Replacement, aval, rebuild
from jax_xpu_dnn.transform.passes import contractions

# Narrower parts leave our vectors empty, and a smaller array is copied within the cache.
_FEWEST_COLUMNS = 32
_FEWEST_ELEMENTS = 1 << 16

# Each part reads the layer's input again.
_MOST_PARTS = 4


def _product(eqn: JaxprEqn | None) -> Matmul | None:
    """The problem, if `eqn` is a matmul of floats that our kernels could run."""
    if eqn is None or eqn.primitive is not lax.dot_general_p or contractions.why_lax_keeps(eqn):
        return None
    lhs, rhs, result = arrays = [aval(atom) for atom in (*eqn.invars, *eqn.outvars)]
    is_plain = lhs.dtype == rhs.dtype and result.dtype in FLOAT_TYPES and not result.weak_type
    if not is_plain or any(map(compat.is_partitioned, arrays)):
        return None
    return from_dimension_numbers(eqn.params["dimension_numbers"], lhs.ndim, rhs.ndim)


def _has_wide_parts(whole: Any, axis: int, sizes: Shape) -> bool:
    if compat.is_partitioned(whole) or any(map(jax.export.is_symbolic_dim, sizes)):
        return False
    return min(sizes) >= _FEWEST_COLUMNS and axis == whole.ndim - 1 and len(sizes) <= _MOST_PARTS


def _pays(whole: Any, copied: Any) -> bool:
    """Whether to copy the one array, so that the `whole` need not be."""
    is_known = isinstance(whole.size, int) and isinstance(copied.size, int)
    return is_known and whole.size >= max(_FEWEST_ELEMENTS, 2 * copied.size)


def _dot(params: Any, lhs: jax.Array, rhs: jax.Array, **changes: Any) -> jax.Array:
    return lax.dot_general_p.bind(lhs, rhs, **dict(params) | changes)  # type: ignore[no-any-return]


def _forward(
    params: Any, axis: int, sizes: Shape, x: jax.Array, w: jax.Array, *biases: jax.Array
) -> list[jax.Array]:
    parts = [_dot(params, x, part) for part in lax.split(w, sizes, axis)]
    for bias in biases:
        parts = [*map(lax.add, parts, lax.split(bias, sizes, bias.ndim - 1))]
    return parts


def _before_split(graph: Graph, split: JaxprEqn) -> list[Replacement]:
    (whole,), axis, biases = split.invars, split.params["axis"], []
    sizes = tuple(aval(part).shape[axis] for part in split.outvars)
    if not isinstance(whole, Var) or not _has_wide_parts(aval(whole), axis, sizes):
        return []
    eqn = graph.producer(whole)
    if eqn and compat.known_name(eqn) == "add" and len(graph.users(whole)) == 1:
        bias, product = sorted(eqn.invars, key=lambda atom: aval(atom).size)
        if aval(bias).shape[-1:] != (sum(sizes),) or aval(bias).size != sum(sizes):
            return []
        eqn, biases = graph.producer(product), [bias]
    if eqn is None or (problem := _product(eqn)) is None or len(graph.users(eqn.outvars[0])) > 1:
        return []
    label, w = problem.result[-1], eqn.invars[1]
    # Constant weights are copied only once. A gate's are split whatever the input's size, so that
    # a frozen model's programs share them.
    is_fixed_gate = len(sizes) == 2 and graph.is_constant(w)
    pays = is_fixed_gate or _pays(aval(whole), aval(w))
    if label in problem.lhs or not pays or aval(eqn.outvars[0]) != aval(whole):
        return []
    run = functools.partial(_forward, tuple(eqn.params.items()), problem.rhs.index(label), sizes)
    return [Replacement(split, run, [*eqn.invars, *biases], source=eqn)]


def _summed(axes: Shape, *parts: jax.Array) -> jax.Array:
    sums = [lax.reduce_sum(part, axes) for part in parts]
    return lax.concatenate(sums, sums[0].ndim - 1)


def _side_by_side(params: Any, side: int, axis: int, other: jax.Array, *parts: jax.Array) -> Any:
    pairs = ((other, part) if side else (part, other) for part in parts)
    return lax.concatenate([_dot(params, *pair) for pair in pairs], axis)


def _added_up(params: Any, dtype: Any, axis: int, w: jax.Array, *parts: jax.Array) -> jax.Array:
    """The partial sums are not rounded to a narrower type."""
    pieces = lax.split(w, [part.shape[-1] for part in parts], axis)
    multiply = functools.partial(_dot, params, preferred_element_type=accumulator_type(dtype))
    return functools.reduce(lax.add, map(multiply, parts, pieces)).astype(dtype)


def _from_parts(eqn: JaxprEqn | None, whole: Var, parts: Sequence[Any]) -> Replacement | None:
    """A user of the concatenated array, as a function of its parts."""
    if eqn is None or eqn.invars.count(whole) > 1:
        return None
    last, params = aval(whole).ndim - 1, tuple(eqn.params.items())
    if compat.known_name(eqn) == "reduce_sum" and last not in eqn.params["axes"]:
        run = functools.partial(_summed, tuple(eqn.params["axes"]))
        return Replacement(eqn, run, parts) if _pays(aval(whole), aval(eqn.outvars[0])) else None
    if (problem := _product(eqn)) is None:
        return None
    side, result = eqn.invars.index(whole), aval(eqn.outvars[0])
    labels, other = (problem.lhs, problem.rhs), eqn.invars[1 - side]
    label = labels[side][last]
    if label not in labels[1 - side] and _pays(aval(whole), result):
        run = functools.partial(_side_by_side, params, side, problem.result.index(label))
    elif label not in problem.result and side == 0 and _pays(aval(whole), aval(other)):
        run = functools.partial(_added_up, params, result.dtype, problem.rhs.index(label))
    else:
        return None
    return Replacement(eqn, run, [other, *parts])


def _after_concatenation(graph: Graph, eqn: JaxprEqn) -> list[Replacement]:
    """All its users or none, since only then is it no longer written."""
    (whole,), axis = eqn.outvars, eqn.params["dimension"]
    sizes = tuple(aval(part).shape[axis] for part in eqn.invars)
    if not _has_wide_parts(aval(whole), axis, sizes):
        return []
    found = [_from_parts(user, whole, eqn.invars) for user in graph.users(whole)]
    return [each for each in found if each] if all(found) else []


def split_weights(graph: Graph, context: Context) -> Graph:
    if not (context.fuses and context.runs_on_cpu_kernels):
        return graph
    for name, find in (("split", _before_split), ("concatenate", _after_concatenation)):
        eqns = (eqn for eqn in graph.eqns if compat.known_name(eqn) == name)
        # A product of two concatenated arrays takes the parts of only one.
        found = {id(each.eqn): each for eqn in eqns for each in find(graph, eqn)}
        graph = rebuild(graph, list(found.values()))
    return graph
