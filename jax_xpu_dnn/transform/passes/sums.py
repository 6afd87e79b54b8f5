"""The pass that spares the sums in a normalization's gradient their full-sized temporaries.

On CPU, XLA writes the terms of `sum(dy * scale)` out before it adds them up. `sum(dy) * scale`
writes nothing, and several such sums turn out to be one. And for `sum(dy * (x - mean))` it keeps
`x - mean` from the forward pass beside `x`: a third of a training step's temporary memory.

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
        own = self.move[axis]
        return own is None or aval(self.source).shape[own] == 1


@dataclasses.dataclass
class _Terms:
    """What a sum adds up, as the product of a sign, full arrays and scales."""

    sign: int = 1
    arrays: list[Atom] = dataclasses.field(default_factory=list)
    scales: list[_Statistic] = dataclasses.field(default_factory=list)
    mean: _Statistic | None = None  # To subtract from the second of two arrays.

    @property
    def statistics(self) -> list[_Statistic]:
        return self.scales + ([self.mean] if self.mean else [])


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


def _sum(total: JaxprEqn, terms: _Terms, inner: list[int], *values: jax.Array) -> jax.Array:
    arrays = list(values[: len(terms.arrays)])
    statistics = [
        axes.apply(value, statistic.move)
        for statistic, value in zip(terms.statistics, values[len(arrays) :], strict=True)
    ]
    if terms.mean:
        # Where sum(dy) is NaN the result is not finite anyway. The point is the dependence on dy,
        # which stops XLA from merging this subtraction with that of the forward pass.
        plain = arrays[0].sum(inner, keepdims=True)
        arrays[1] -= jnp.where(jnp.isnan(plain), plain, statistics.pop())
    result = functools.reduce(jnp.multiply, arrays).sum(inner, keepdims=True)
    for scale, value in zip(terms.scales, statistics, strict=True):
        result = result / value if scale.divides else result * value
    result = result.sum(total.params["axes"])
    return result if terms.sign > 0 else -result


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


def simplify(graph: Graph, context: Context) -> Graph:
    if context.platform != "cpu":
        return graph
    replacements = []
    for eqn in graph.eqns:
        if not _is_gradient_sum(eqn) or (factorized := _factorize(graph, eqn)) is None:
            continue
        terms, inner = factorized
        sources = [statistic.source for statistic in terms.statistics]
        if any(aval(source).ndim for source in sources):
            operands = [*terms.arrays, *sources]
            replacements.append(
                Replacement(eqn, functools.partial(_sum, eqn, terms, inner), operands)
            )
    return rebuild(graph, replacements)
