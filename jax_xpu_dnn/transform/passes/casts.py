"""Lets a matmul read a factor from before the cast that widened it: no wide copy is written.

before:  dot_general(x, w.T.astype(f32))
after:   matmul(x, w.T)
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jax_xpu_dnn import compat
from jax_xpu_dnn.api.from_lax import Equation, translate
from jax_xpu_dnn.core.types import BYTE_TYPES, FLOAT_TYPES
from jax_xpu_dnn.operations.matmul import from_dimension_numbers
from jax_xpu_dnn.transform.context import Context
from jax_xpu_dnn.transform.graph import axes
from jax_xpu_dnn.transform.graph.graph import Atom, Graph, aval

# Up to this many rows, our kernels read the other factor in place, whatever its type.
_FEW_ROWS = 16

# A smaller copy stays in the cache, and costs next to nothing.
_FEWEST_ELEMENTS = 1 << 18


def _is_backward_product(forward: JaxprEqn | None, backward: JaxprEqn | None, var: Var) -> bool:
    """Whether `backward` is what reverse mode writes for the other factor of `forward`.

    That is the product of the result's cotangent with `var` itself, over the axes that `var` gave
    the result.
    """
    if not (forward and backward and forward.primitive is backward.primitive is lax.dot_general_p):
        return False
    side = int(forward.invars[1] is var)
    summed, batch = (pair[side] for pair in forward.params["dimension_numbers"])
    kept = set(range(aval(var).ndim)) - {*summed, *batch}
    return (
        backward.invars[1] is var
        and set(backward.params["dimension_numbers"][0][1]) == kept
        and aval(backward.invars[0]).size == aval(forward.outvars[0]).size
    )


def _has_several_uses(graph: Graph, var: Var) -> bool:
    """A product and its backward pass count as one: that has been differentiated already."""
    users = graph.users(var)
    return len(users) > 2 or (len(users) == 2 and not _is_backward_product(users[0], users[1], var))


def _before_widening(graph: Graph, factor: Atom) -> tuple[Atom, axes.Move] | None:
    """The array that `factor` is an exact, wider copy of, and its move to the factor's axes."""
    move, is_shared = axes.identity(aval(factor).ndim), False
    for eqn in graph.ancestors(factor):
        is_shared |= _has_several_uses(graph, eqn.outvars[0])
        if compat.known_name(eqn) == "convert_element_type":
            narrow, wide = aval(eqn.invars[0]), aval(factor)
            # The gradients of several uses must be added up before they are rounded.
            is_half = narrow.dtype in (jnp.bfloat16, jnp.float16) and not is_shared
            is_exact = narrow.dtype in BYTE_TYPES or (is_half and wide.dtype == np.float32)
            return (eqn.invars[0], move) if is_exact and not narrow.weak_type else None
        if (step := axes.of(eqn)) is None:
            break
        move = axes.compose(step, move)
    return None


def _multiply(equation: Equation, moves: Sequence[axes.Move], *sources: jax.Array) -> jax.Array:
    lhs, rhs = map(axes.apply, sources, moves)
    return translate(equation, lhs, rhs)


def see_through(
    graph: Graph, eqn: JaxprEqn, context: Context
) -> tuple[Callable[..., jax.Array], Sequence[Atom]] | None:
    """A function and its operands that compute `eqn` from a narrower factor, if it has one.

    Only the larger factor changes, so the sums keep their type.
    """
    lhs, rhs, result = arrays = list(map(aval, (*eqn.invars, *eqn.outvars)))
    if (
        eqn.primitive.name != "dot_general"
        or context.platform != "cpu"
        or not lhs.dtype == rhs.dtype == result.dtype
        or result.dtype not in FLOAT_TYPES
        or result.dtype == np.float64
        or any(map(compat.is_partitioned, arrays))
        or any(jax.export.is_symbolic_dim(size) for array in arrays for size in array.shape)
    ):
        return None
    side = int(lhs.size <= rhs.size)
    problem = from_dimension_numbers(eqn.params["dimension_numbers"], lhs.ndim, rhs.ndim)
    # Mixed types are multiplied in f32, which would give up the instructions for 16 bits.
    has_few_rows = problem.multiply_adds(lhs.shape, rhs.shape) <= _FEW_ROWS * arrays[side].size
    found = _before_widening(graph, eqn.invars[side])
    pays = arrays[side].size >= _FEWEST_ELEMENTS and (result.dtype == np.float32 or has_few_rows)
    if found is None or not pays:
        return None
    sources, moves = list(eqn.invars), [axes.identity(lhs.ndim), axes.identity(rhs.ndim)]
    sources[side], moves[side] = found
    return functools.partial(_multiply, Equation.of(eqn), tuple(moves)), sources
