"""The pass that joins the backward passes of layers that read one input, on an NVIDIA GPU.

    before:  dx = dq @ wq.T + dk @ wk.T + dv @ wv.T;  dwq = x.T @ dq;  dbq = dq.sum(0);  ...
    after:   d = concatenate([dq, dk, dv]);  dx = d @ concatenate([wq, wk, wv]).T
             dwq, dwk, dwv = split(x.T @ d);  dbq, dbk, dbv = split(d.sum(0))

XLA joins the forward products by itself, and makes this copy for the weight gradients in any case.
The other gradients then take two launches instead of seven, and dx is written once.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jax_xpu_dnn import compat
from jax_xpu_dnn.core.types import Shape
from jax_xpu_dnn.transform.context import Context
from jax_xpu_dnn.transform.graph.graph import Atom, Graph, Replacement, aval, rebuild, variables
from jax_xpu_dnn.transform.graph.numbering import addends, is_partial_sum, operation

# Every part must be kept until the last is there.
_MOST_PARTS = 4

# In a smaller product, the copy of the weights costs more than the launches that it saves.
_FEWEST_ELEMENTS = 1 << 19


def _is_whole(atom: Atom) -> bool:
    return compat.is_whole(aval(atom)) and not aval(atom).weak_type


def _is_product(eqn: JaxprEqn | None) -> bool:
    """Whether it multiplies floats of one type, without batch axes."""
    if eqn is None or compat.known_name(eqn) != "dot_general":
        return False
    summed, batch = eqn.params["dimension_numbers"]
    dtype, *others = {aval(atom).dtype for atom in (*eqn.invars, *eqn.outvars)}
    is_plain = len(summed[0]) > 0 and len(batch[0]) == 0 and all(map(_is_whole, eqn.invars))
    return is_plain and not others and jnp.issubdtype(dtype, jnp.floating)


def _joined_axes(product: JaxprEqn) -> tuple[int, int]:
    """The first summed axis of the cotangent, and that axis in the weights."""
    return min(zip(*product.params["dimension_numbers"][0], strict=True))


def _kind(product: JaxprEqn) -> Hashable:
    """Equal for products whose factors differ only along those axes."""
    shape, axis = aval(product.invars[0]).shape, _joined_axes(product)[0]
    return operation(product), shape[:axis], shape[axis + 1 :]


def _data_gradients(graph: Graph, total: Var) -> list[JaxprEqn]:
    """Products of one kind among the addends, whose first factors are no larger than the sum."""
    by_kind = collections.defaultdict(list)
    for addend in variables(addends(graph, total)):
        eqn = graph.producer(addend)
        if eqn and _is_product(eqn) and len(graph.users(addend)) == 1:
            cotangent, weights = map(aval, eqn.invars)
            if 2 * weights.size <= cotangent.size <= aval(total).size:
                by_kind[_kind(eqn)].append(eqn)
    return max(by_kind.values(), key=len, default=[])


def _axis_in_result(user: JaxprEqn, part: Var, axis: int) -> int | None:
    """For a sum or a product that keeps this axis of `part`."""
    if compat.known_name(user) == "reduce_sum":
        summed, before = user.params["axes"], 0
    elif _is_product(user) and user.invars.count(part) == 1:
        side, both = user.invars.index(part), user.params["dimension_numbers"][0]
        summed, before = both[side], side * (aval(user.invars[0]).ndim - len(both[0]))
    else:
        return None
    return None if axis in summed else before + axis - sum(each < axis for each in summed)


def _alike(graph: Graph, parts: Sequence[Var], axis: int) -> Iterator[list[JaxprEqn]]:
    """Lists with one user of each part, which differ in nothing else."""
    found: dict[Hashable, dict[Var, JaxprEqn]] = collections.defaultdict(dict)
    for part in parts:
        for user in filter(None, graph.users(part)):
            if _axis_in_result(user, part, axis) is not None:
                others = (None if atom is part else id(atom) for atom in user.invars)
                found[operation(user), *others][part] = user
    return (list(users.values()) for users in found.values() if len(users) == len(parts))


def _join(axis: int, *parts: jax.Array) -> jax.Array:
    """Without the barrier, XLA would join the parts again within each product."""
    return lax.optimization_barrier(lax.concatenate(parts, axis))  # type: ignore[no-any-return]


def _data_gradient(params: Any, axis: int, count: int, joined: jax.Array, *rest: jax.Array) -> Any:
    product = lax.dot_general_p.bind(joined, lax.concatenate(rest[:count], axis), **dict(params))
    return functools.reduce(lax.add, rest[count:], product)


def _in_parts(primitive: Any, params: Any, sizes: Shape, axis: int, *operands: jax.Array) -> Any:
    return lax.split(primitive.bind(*operands, **dict(params)), sizes, axis)


def _replacements(graph: Graph, eqn: JaxprEqn, taken: set[Var]) -> list[Replacement]:
    (total,) = eqn.outvars
    if is_partial_sum(graph, total) or not _is_whole(total) or aval(total).size < _FEWEST_ELEMENTS:
        return []
    products = _data_gradients(graph, total)
    parts = list(variables([each.invars[0] for each in products]))
    if not 2 <= len({*parts} - taken) == len(products) <= _MOST_PARTS:
        return []
    axis, weights_axis = _joined_axes(products[0])
    groups = list(_alike(graph, parts, axis))
    # A product of two parts could belong to another sum's groups as well.
    groups = [users for users in groups if taken.isdisjoint(x.outvars[0] for x in users)]
    if not any(_is_product(users[0]) for users in groups):
        return []
    taken.update(parts, (user.outvars[0] for users in groups for user in users))
    sizes, shape = tuple(aval(part).shape[axis] for part in parts), aval(parts[0]).shape
    joined = Var(aval(parts[0]).update(shape=(*shape[:axis], sum(sizes), *shape[axis + 1 :])))
    found = [Replacement(eqn, functools.partial(_join, axis), parts, [joined], products[0])]
    for first, *others in groups:
        place, params = _axis_in_result(first, parts[0], axis), tuple(first.params.items())
        if place is not None and max(map(graph.defined_at, first.invars)) < graph.position(eqn):
            run = functools.partial(_in_parts, first.primitive, params, sizes, place)
            operands = [joined if atom is parts[0] else atom for atom in first.invars]
            results = [user.outvars[0] for user in (first, *others)]
            found.append(Replacement(eqn, run, operands, results, first))
    params, summed = tuple(products[0].params.items()), [each.outvars[0] for each in products]
    run = functools.partial(_data_gradient, params, weights_axis, len(parts))
    rest = [atom for atom in addends(graph, total) if atom not in summed]
    operands = [joined, *(each.invars[1] for each in products), *rest]
    return [*found, Replacement(eqn, run, operands, source=products[0])]


def join(graph: Graph, context: Context) -> Graph:
    if not (context.fuses and context.runs_on_cuda_by_choice):
        return graph
    sums, taken = (eqn for eqn in graph.eqns if eqn.primitive.name == "add_any"), set[Var]()
    return rebuild(graph, [each for eqn in sums for each in _replacements(graph, eqn, taken)])
