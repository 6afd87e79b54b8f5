"""The pass that spares the sums in a normalization's gradient their full-sized temporaries.

    before:  sum(dy * scale)     sum(dy * (x - mean)), with `x - mean` kept from the forward pass
    after:   sum(dy) * scale     the same, with `x - mean` computed again

On a CPU, XLA writes the terms of the first sum out before it adds them up. The new form writes
nothing, and several such sums turn out to be one. The stored `x - mean` is a third of a training
step's temporary memory.

Only sums that JAX wrote for a backward pass change. In a user's own, the order may be there to
prevent an overflow.
"""

from __future__ import annotations

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jax_xpu_dnn import compat
from jax_xpu_dnn.transform.context import Context
from jax_xpu_dnn.transform.graph import axes
from jax_xpu_dnn.transform.graph.graph import Atom, Graph, Replacement, aval, rebuild

_WIDE_TYPES = (np.dtype(np.float32), np.dtype(np.float64))

# A normalization has a handful. Each sum repeats all the factors that it takes, so following a
# chain of any length would make the program grow with that length's square.
_MOST_FACTORS = 12


@dataclasses.dataclass(frozen=True)
class _Statistic:
    """A factor, a divisor or a mean, from before any broadcast."""

    source: Atom
    move: axes.Move  # To the axes of the terms.
    divides: bool = False

    def is_constant_along(self, axis: int) -> bool:
        source_axis = self.move[axis]
        return source_axis is None or aval(self.source).shape[source_axis] == 1


@dataclasses.dataclass
class _Terms:
    """What a sum adds up, as the product of a sign, full arrays and scales."""

    sign: int = 1
    arrays: list[Atom] = dataclasses.field(default_factory=list)
    scales: list[_Statistic] = dataclasses.field(default_factory=list)
    mean: _Statistic | None = None  # To subtract from the second of two arrays.


@dataclasses.dataclass(frozen=True)
class _Sum:
    """The new form of a sum. It names no variables, so equal layers share one trace."""

    sign: int
    scales: tuple[tuple[axes.Move, bool], ...]  # The move of each, and whether it divides.
    mean: axes.Move | None
    first_axes: tuple[int, ...]  # Summed before the scales are applied.
    all_axes: tuple[int, ...]


def _factorize(graph: Graph, total: JaxprEqn) -> tuple[_Terms, list[int]] | None:
    """The terms, and the summed axes along which all of their scales are constant."""
    shape = aval(total.invars[0]).shape
    terms, inner = _Terms(), [axis for axis in total.params["axes"] if shape[axis] != 1]

    def take_scale(atom: Atom, *, divides: bool = False) -> bool:
        scale = _Statistic(*axes.before_broadcasts(graph, atom, len(shape)), divides)
        constant = [axis for axis in inner if scale.is_constant_along(axis)]
        if constant:
            inner[:] = constant
            terms.scales.append(scale)
        return bool(constant)

    # Each with whether it may still be split: a reduction does absorb one product of full arrays.
    pending = [(total.invars[0], True)]
    for _ in range(_MOST_FACTORS):
        atom, may_split = pending.pop()
        eqn = graph.producer(atom)
        name = compat.known_name(eqn)
        operands = eqn.invars if eqn else []
        if name == "neg":
            terms.sign = -terms.sign
            pending.append((operands[0], may_split))
        elif name not in ("mul", "div") or any(aval(x).dtype != aval(atom).dtype for x in operands):
            terms.arrays.append(atom)
        elif aval(operands[0]).shape == shape and take_scale(operands[1], divides=name == "div"):
            pending.append((operands[0], may_split))
        elif name == "mul" and aval(operands[1]).shape == shape and take_scale(operands[0]):
            pending.append((operands[1], may_split))
        elif name == "mul" and may_split and all(aval(x).shape == shape for x in operands):
            pending += [(operand, False) for operand in reversed(operands)]
        else:
            terms.arrays.append(atom)
        if not pending:
            break
    else:
        return None

    for other, centred in (terms.arrays, terms.arrays[::-1]) if len(terms.arrays) == 2 else ():
        eqn = graph.producer(centred)
        if eqn and compat.known_name(eqn) == "sub" and aval(eqn.invars[0]).shape == shape:
            mean = _Statistic(*axes.before_broadcasts(graph, eqn.invars[1], len(shape)))
            if inner and all(map(mean.is_constant_along, inner)):
                terms.arrays, terms.mean = [other, eqn.invars[0]], mean
                break
    return terms, inner


def _compute(total: _Sum, *values: jax.Array) -> jax.Array:
    """Takes the scales, then the full arrays, then the mean if there is one."""
    scales, arrays = values[: len(total.scales)], list(values[len(total.scales) :])
    if total.mean is not None:
        # Where sum(dy) is NaN the result is not finite anyway. The point is the dependence on dy,
        # which stops XLA from merging this subtraction with that of the forward pass.
        mean = axes.apply(arrays.pop(), total.mean)
        plain = arrays[0].sum(total.first_axes, keepdims=True)
        arrays[1] -= jnp.where(jnp.isnan(plain), plain, mean)
    result = functools.reduce(jnp.multiply, arrays).sum(total.first_axes, keepdims=True)
    for (move, divides), scale in zip(total.scales, scales, strict=True):
        scale = axes.apply(scale, move)
        result = result / scale if divides else result * scale
    result = result.sum(total.all_axes)
    return result if total.sign > 0 else -result


def _is_gradient_sum(eqn: JaxprEqn) -> bool:
    if compat.known_name(eqn) != "reduce_sum" or not compat.is_from_backward_pass(eqn):
        return False
    terms = aval(eqn.invars[0])
    return (
        terms.dtype in _WIDE_TYPES
        and terms.ndim >= 3
        and math.prod(terms.shape) != 0
        and not terms.weak_type
        and not compat.is_partitioned(terms)
    )


def factor_out(graph: Graph, context: Context) -> Graph:
    if context.platform != "cpu":
        return graph
    replacements = []
    for eqn in graph.eqns:
        if not _is_gradient_sum(eqn) or (factorized := _factorize(graph, eqn)) is None:
            continue
        terms, inner = factorized
        scales = [scale.source for scale in terms.scales]
        means = [terms.mean.source] if terms.mean else []
        if any(aval(source).ndim for source in scales + means):
            moves = tuple((scale.move, scale.divides) for scale in terms.scales)
            mean = terms.mean.move if terms.mean else None
            total = _Sum(terms.sign, moves, mean, tuple(inner), tuple(eqn.params["axes"]))
            operands = [*scales, *terms.arrays, *means]
            replacements.append(Replacement(eqn, functools.partial(_compute, total), operands))
    return rebuild(graph, replacements)
