"""The pass that takes per-channel factors out of the sums in a normalization's gradient.

XLA's CPU reductions cannot absorb a broadcast, so each `sum(dy * scale)` first writes the product
out in full. `sum(dy) * scale` writes nothing, and several such sums turn out to be one.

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
from jax_xpu_dnn.transform import axes
from jax_xpu_dnn.transform.graph import Atom, Builder, Graph, aval

_WIDE_TYPES = (np.dtype(np.float32), np.dtype(np.float64))


@dataclasses.dataclass(frozen=True)
class _Scale:
    """A factor or a divisor, from before any broadcast."""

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
    scales: list[_Scale] = dataclasses.field(default_factory=list)


def _factorize(graph: Graph, total: JaxprEqn) -> tuple[_Terms, list[int]]:
    """The terms, and the summed axes along which all of their scales are constant."""
    shape = aval(total.invars[0]).shape
    terms, inner = _Terms(), [axis for axis in total.params["axes"] if shape[axis] != 1]

    def take_scale(atom: Atom, *, divides: bool = False) -> bool:
        scale = _Scale(*axes.before_broadcasts(graph, atom, len(shape)), divides)
        constant = [axis for axis in inner if scale.is_constant_along(axis)]
        if constant:
            inner[:] = constant
            terms.scales.append(scale)
        return bool(constant)

    def visit(atom: Atom, *, may_split: bool) -> None:
        eqn = graph.producer(atom)
        name = eqn.primitive.name if eqn else None
        operands = eqn.invars if eqn else []
        if name == "neg":
            terms.sign = -terms.sign
            visit(operands[0], may_split=may_split)
        elif name not in ("mul", "div") or any(aval(x).dtype != aval(atom).dtype for x in operands):
            terms.arrays.append(atom)
        elif aval(operands[0]).shape == shape and take_scale(operands[1], divides=name == "div"):
            visit(operands[0], may_split=may_split)
        elif name == "mul" and aval(operands[1]).shape == shape and take_scale(operands[0]):
            visit(operands[1], may_split=may_split)
        elif name == "mul" and may_split and all(aval(x).shape == shape for x in operands):
            for operand in operands:  # A reduction does absorb one product of full arrays.
                visit(operand, may_split=False)
        else:
            terms.arrays.append(atom)

    visit(total.invars[0], may_split=True)
    return terms, inner


def _sum(total: JaxprEqn, terms: _Terms, inner: list[int], *values: jax.Array) -> jax.Array:
    count = len(terms.arrays)
    result = functools.reduce(jnp.multiply, values[:count]).sum(inner, keepdims=True)
    for scale, value in zip(terms.scales, values[count:], strict=True):
        value = axes.apply(value, scale.move)
        result = result / value if scale.divides else result * value
    result = result.sum(total.params["axes"])
    return result if terms.sign > 0 else -result


def _is_gradient_sum(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name != "reduce_sum" or not compat.is_from_backward_pass(eqn):
        return False
    terms = aval(eqn.invars[0])
    return (
        terms.dtype in _WIDE_TYPES
        and terms.ndim >= 3
        and math.prod(terms.shape) != 0
        and not terms.weak_type
        and not compat.is_partitioned(terms)
    )


def hoist_scales(graph: Graph) -> Graph:
    if jax.default_backend() != "cpu":
        return graph
    builder = Builder(graph)
    for eqn in graph.eqns:
        terms, inner = _factorize(graph, eqn) if _is_gradient_sum(eqn) else (_Terms(), [])
        if any(aval(scale.source).ndim for scale in terms.scales):
            operands = [*terms.arrays, *(scale.source for scale in terms.scales)]
            builder.replace(eqn, functools.partial(_sum, eqn, terms, inner), operands)
        else:
            builder.keep(eqn)
    return builder.finish()
