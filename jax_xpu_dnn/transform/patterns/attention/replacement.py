"""From a match of attention to the function that replaces it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from jax_xpu_dnn import compat, primitives
from jax_xpu_dnn.api import attention
from jax_xpu_dnn.backends import selection
from jax_xpu_dnn.core.precision import Level, precision_level
from jax_xpu_dnn.transform.graph import masks
from jax_xpu_dnn.transform.graph.conditions import Condition
from jax_xpu_dnn.transform.graph.dimensions import Layout
from jax_xpu_dnn.transform.graph.graph import Atom, Graph, aval, distinct, variables
from jax_xpu_dnn.transform.graph.matcher import Match
from jax_xpu_dnn.transform.patterns.attention import spellings
from jax_xpu_dnn.transform.patterns.attention.arrangement import Arrangement, View, arrange
from jax_xpu_dnn.transform.patterns.attention.call import Attention, Dropout, Input, Scores
from jax_xpu_dnn.transform.patterns.attention.masking import Masking, Part
from jax_xpu_dnn.transform.patterns.block import WithOperands
from jax_xpu_dnn.transform.patterns.norms import KERNEL_TYPES
from jax_xpu_dnn.transform.patterns.softmax import is_usable_scale

_F32 = np.dtype(np.float32)

# Conditions, each with the name of the array on whose axes it is.
_Named = list[tuple[str, Condition]]


def _conditions(graph: Graph, match: Match, values: dict[str, bool]) -> _Named:
    return [
        (name, condition)
        for name, holds in values.items()
        if name in match.arrays
        for condition in masks.conditions(graph, match.arrays[name], holds=holds)
    ]


def _positions(match: Match, conditions: _Named) -> Iterator[int]:
    """The dimensions whose positions these conditions compare."""
    for name, condition in conditions:
        steps = enumerate(condition.position.steps if condition.position else ())
        yield from match.layout(name).dimensions_of(axis for axis, step in steps if step)


class _Reader:
    """Reads the arrays of a match in one arrangement, and collects the operands that it needs."""

    def __init__(self, match: Match, arrangement: Arrangement) -> None:
        self.match, self.arrangement = match, arrangement
        self.operands: list[Atom] = []

    def _operand(self, atom: Atom) -> int:
        if atom not in self.operands:
            self.operands.append(atom)
        return self.operands.index(atom)

    def _view(self, name: str, role: str) -> View:
        return View.of(self.match.layout(name), self.arrangement.order(role))

    def input(self, name: str, role: str) -> Input:
        return Input(self._operand(self.match.arrays[name]), self._view(name, role))

    def parts(self, conditions: _Named) -> tuple[Part, ...]:
        found = (
            Part(
                each if each.array is None else each._replace(array=self._operand(each.array)),
                aval(self.match.arrays[name]).shape,
                self._view(name, "scores"),
            )
            for name, each in conditions
        )
        return tuple(dict.fromkeys(found))

    def product(self, names: Iterable[str]) -> float:
        return math.prod(self.match.scalars.get(name, 1.0) for name in names)

    def shape(self, role: str) -> tuple[int, ...]:
        """The query and the result have every batch axis, and the others only their own."""
        layouts = [self.match.layout(role)] if role != "result" else []
        if role in ("query", "result"):
            layouts.append(self.match.layouts[self.match.result])
        sizes = {x: size for each in layouts for size, x in zip(*each[:2], strict=True)}
        return tuple(1 if x is None else sizes.get(x, 1) for x in self.arrangement.order(role))


def _following(match: Match, first: JaxprEqn, last: JaxprEqn) -> list[np.dtype[Any]]:
    """The types of the values that follow from one equation of the match, until another."""
    values = {first.outvars[0]: None}
    for eqn in match.eqns[match.eqns.index(first) : match.eqns.index(last)]:
        if not values.keys().isdisjoint(variables(eqn.invars)):
            values[eqn.outvars[0]] = None
    return [aval(var).dtype for var in values]


def _has_late_bias(match: Match) -> bool:
    return not match.arrays.keys().isdisjoint(spellings.LATE_BIASES)


def _fill(graph: Graph, match: Match) -> float | None:
    """The score of a masked key, if there is one that our operation can be given."""
    fill = match.scalars.get("fill", -math.inf)
    # Softmax's own mask comes after all others, and fills with -inf.
    is_last_step = fill == -math.inf and not _has_late_bias(match)
    if not fill < math.inf or (match.arrays.keys() & {"included", "chosen"} and not is_last_step):
        return None
    if fill == -math.inf:
        return fill
    # A selection by a constant is a copy, and may come anywhere.
    chosen = (
        x for x in match.eqns if x.primitive.name != "select_n" or graph.scalar(x.invars[0]) is None
    )
    first = {eqn.primitive.name: eqn for eqn in reversed([*chosen])}
    rounded = np.asarray(fill * match.scalars["temperature"])
    with np.errstate(over="ignore"):  # The minimum of f32 is -inf in 16 bits.
        for dtype in _following(
            match, first["select_n"], first.get("reduce_max") or first["custom_jvp_call"]
        ):
            rounded = rounded.astype(dtype)
    return float(rounded)


def _types(match: Match, products: Sequence[JaxprEqn]) -> tuple[np.dtype[Any], ...]:
    """Those of the kernel's result and of the match's.

    With 16 bits in and out, a kernel may round the weights, so the program must do that too.
    """
    rounds_weights = any(dtype != _F32 for dtype in _following(match, *products))
    ends = aval(products[1].outvars[0]).dtype, aval(match.result).dtype
    return min(ends, key=lambda each: each.itemsize) if rounds_weights else _F32, ends[1]


def _fits(match: Match, products: Sequence[JaxprEqn]) -> bool:
    query, key, value = (aval(match.arrays[name]) for name in ("query", "key", "value"))
    result, summed = aval(match.result), aval(products[1].outvars[0])
    widest_factor = max(aval(x).dtype.itemsize for x in products[0].invars)
    return (
        {x.dtype for x in (query, key, value, summed, result)} <= KERNEL_TYPES
        and 0 not in (*query.shape, *key.shape, *result.shape)
        and math.prod(result.shape) == math.prod(summed.shape)
        # A scale that comes before a rounding is left where it is.
        and max(query.dtype.itemsize, key.dtype.itemsize) <= widest_factor
        and match.scalars["temperature"] > 0
    )


def _precision(products: Sequence[JaxprEqn]) -> Level:
    return precision_level([eqn.params["precision"] or "default" for eqn in products])


def _dropout(graph: Graph, reader: _Reader, selecting: tuple[Part, ...]) -> Dropout | None:
    multiplying: _Named = []
    scale, arrays = reader.product(spellings.KEEP_SCALES), reader.match.arrays
    for name in filter(arrays.__contains__, spellings.MULTIPLIERS):
        if (found := masks.of_factor(graph, arrays[name])) is None:
            return None
        multiplying += ((name, condition) for condition in found[0])
        scale *= found[1]
    fits = is_usable_scale(scale) if selecting or multiplying else scale == 1
    return Dropout(selecting, reader.parts(multiplying), scale) if fits else None


def _masks(
    reader: _Reader, allowed: Sequence[Part], selecting: Sequence[Part], fill: float
) -> tuple[Masking, tuple[Part, ...]]:
    """How the scores are masked, and which parts are still needed to select weights."""
    masking, axis = Masking.of(allowed, reader.arrangement), reader.arrangement.length_axis
    if not selecting or fill > -math.inf:
        return masking, tuple(selecting)
    if masking.may_empty_a_row(reader.shape("query")[axis], reader.shape("key")[axis]):
        return Masking(others=tuple(allowed)), tuple(selecting)  # The call widens this mask.
    # The weights outside the window are 0 already.
    return masking, tuple(part for part in selecting if part not in allowed)


def _suits_cudnn(function: Attention, types: Sequence[Any]) -> bool:
    """Unlike our kernels, cuDNN takes only some masks. For the rest, the program's form is best."""
    eqns = distinct(jax.make_jaxpr(function)(*types).eqns)
    call, eqn = next(
        (x, eqn) for eqn in eqns if (x := primitives.call_of(eqn.primitive, eqn.params))
    )
    operands = list(map(aval, eqn.invars))
    target = selection.Target("cuda", max(map(compat.automatic_devices, operands)))
    return selection.select(call, operands, target).has_kernel


def replacement(graph: Graph, match: Match, platform: str) -> WithOperands | None:
    products = [eqn for eqn in match.eqns if eqn.primitive.name == "dot_general"]
    if len(products) != 2 or not _fits(match, products) or (fill := _fill(graph, match)) is None:
        return None
    allowed = _conditions(graph, match, spellings.MASKS)
    if (arrangement := arrange(match, set(_positions(match, allowed)))) is None:
        return None
    reader = _Reader(match, arrangement)
    query, key, value = (
        jax.ShapeDtypeStruct(reader.shape(name), aval(match.arrays[name]).dtype)
        for name in ("query", "key", "value")
    )
    if not attention.has_kernels(query, key, value, platform, length_axis=arrangement.length_axis):
        return None

    selecting = reader.parts(_conditions(graph, match, spellings.KEEPS))
    masking, selecting = _masks(reader, reader.parts(allowed), selecting, fill)
    scale = reader.product((*spellings.SCALES, "temperature"))
    if (dropout := _dropout(graph, reader, selecting)) is None or not is_usable_scale(scale):
        return None
    rows: tuple[Part, ...] = ()
    # cuDNN needs no table for padded queries, or for padded keys, as long as they come apart.
    if platform == "cuda" and fill > -math.inf and not (_has_late_bias(match) or dropout.drops):
        rows = tuple(part for part in masking.others if not part.varies_along(arrangement.keys))
        masking = dataclasses.replace(
            masking, others=tuple(x for x in masking.others if x not in rows)
        )
    signs = spellings.BIASES | spellings.LATE_BIASES
    scores = Scores(
        reader.input("query", "query"),
        reader.input("key", "key"),
        reader.shape("query"),
        scale,
        reader.input("factor", "query") if "factor" in match.arrays else None,
        tuple((signs[x], reader.input(x, "scores")) for x in signs if x in match.arrays),
        _has_late_bias(match),
        match.scalars["temperature"],
        masking,
        fill,
    )
    order = arrangement.order("result")
    computed = Layout(reader.shape("result"), order, tuple(range(len(order))))
    function = Attention(
        scores,
        dropout,
        reader.input("value", "value"),
        arrangement.length_axis,
        _precision(products),
        _types(match, products),
        View.of(computed, match.layouts[match.result].dimensions),
        aval(match.result).shape,
        rows,
    )
    if platform == "cuda" and not _suits_cudnn(function, tuple(map(aval, reader.operands))):
        return None
    biases = [reader.operands[bias.operand] for _, bias in scores.biases]
    return WithOperands(function, reader.operands, costly=biases)
