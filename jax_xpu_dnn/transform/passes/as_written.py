"""The convolutions and matmuls that "auto" does not touch.

A call of ours can still go to XLA at lowering, but in a canonical form. What XLA makes of a thin
operation depends on the order of its axes and on its neighbours, so only the user's own equation
is sure to be as fast as under `jax.jit`. On an NVIDIA GPU that holds for every matmul.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jax_xpu_dnn import compat
from jax_xpu_dnn.backends import cpu_choice
from jax_xpu_dnn.core.call import Call
from jax_xpu_dnn.core.permutations import inverse, permuted
from jax_xpu_dnn.core.types import BYTE_TYPES, Shape
from jax_xpu_dnn.operations.convolution import Convolution, channels_last
from jax_xpu_dnn.operations.matmul import Matmul, from_dimension_numbers
from jax_xpu_dnn.transform.context import Context
from jax_xpu_dnn.transform.graph import axes
from jax_xpu_dnn.transform.graph.graph import Atom, Graph, aval

# From this depth on, the sums take much longer than writing the result and reading it again.
_DEEP = 128


def _is_computed(graph: Graph, operand: Atom) -> bool:
    """Whether XLA can compute this array element by element, and need not store it."""
    eqn = next((eqn for eqn in graph.ancestors(operand) if axes.of(eqn) is None), None)
    fusible = ("broadcast_in_dim", "concatenate", "dynamic_slice", "iota", "pad", "rev", "slice")
    return eqn is not None and eqn.primitive.name in compat.ELEMENTWISE.union(fusible)


def _is_only_reduced(graph: Graph, eqn: JaxprEqn) -> bool:
    """Whether the result passes through a few elementwise operations into a reduction, alone."""
    for _ in range(8):
        users = {id(user): user for user in graph.users(eqn.outvars[0])}
        if len(users) != 1 or (user := users.popitem()[1]) is None:
            return False
        if user.primitive.name not in compat.ELEMENTWISE:
            return user.primitive.name in compat.REDUCTIONS
        eqn = user
    return False


def _product_is_fused(graph: Graph, eqn: JaxprEqn, depth: int, factors: Sequence[Atom]) -> bool:
    lhs, rhs = map(aval, factors)
    if sum(size != 1 for size in aval(eqn.outvars[0]).shape) <= 1:
        return _is_computed(graph, factors[lhs.size < rhs.size])
    is_wide = min(lhs.dtype.itemsize, rhs.dtype.itemsize) >= 4
    return is_wide and depth < _DEEP and _is_only_reduced(graph, eqn)


def _widens_as_it_reads(problem: Matmul, lhs: Any, rhs: Any, result: Any) -> bool:
    """Whether this is a vector times contiguous 16-bit rows, which XLA's own loop reads fastest."""
    labels, matrix = (problem.lhs, lhs) if lhs.size > rhs.size else (problem.rhs, rhs)
    return (
        (matrix.dtype.itemsize, result.dtype) == (2, np.float32)
        and np.float32 in (lhs.dtype, rhs.dtype)
        and sum(size != 1 for size in result.shape) == 1
        and labels[-1] not in problem.result
        and matrix.shape[-1] < 4096  # With a longer vector it writes the widened matrix out.
    )


def _needs_our_form(problem: Convolution) -> bool:
    """Whether lax's form of any of the layer's passes is one that `backends.xla` avoids.

    XLA spreads a NaN across groups, and fails on some negative paddings and double dilations.
    """
    return (
        problem.groups > 1
        or bool(problem.sparse_axes)
        or any(
            not 0 <= low < size for low, size in zip(problem.padding, problem.extent, strict=True)
        )
        or problem.is_strided_and_dilated
    )


def _is_our_choice(backend: str, platform: str, arrays: Sequence[Any]) -> bool:
    is_symbolic = any(jax.export.is_symbolic_dim(size) for x in arrays for size in x.shape)
    return backend == "auto" and platform == "cpu" and not is_symbolic


def always_stays(eqn: JaxprEqn, context: Context) -> bool:
    return context.runs_on_cuda_by_choice and eqn.primitive.name == "dot_general"


def is_possible(eqn: JaxprEqn, context: Context) -> bool:
    """Whether the choice is ours to make, and the sizes are known."""
    arrays = list(map(aval, (*eqn.invars, *eqn.outvars)))
    return _is_our_choice(context.backend, context.platform, arrays)


def is_left_to_xla(call: Call, factors: Sequence[Any], platform: str) -> bool:
    """Whether a CPU is known to run this call faster without our kernels."""
    is_our_choice = _is_our_choice(call.backend, platform, factors)
    return is_our_choice and bool(cpu_choice.left_to_xla(call, factors))


def _as_stored(graph: Graph, factor: Atom, source: Atom, labels: Shape) -> tuple[Shape, Any]:
    """A factor's labels and type before its transposes, which our kernels would read through."""
    shape = aval(factor).shape
    for eqn in graph.ancestors(factor):
        if eqn.primitive.name == "transpose":
            back = inverse(eqn.params["permutation"])
            labels, shape = permuted(labels, back), permuted(shape, back)
        elif eqn.primitive.name != "convert_element_type":
            break
    return labels, jax.ShapeDtypeStruct(shape, aval(source).dtype)


def is_faster(
    graph: Graph,
    eqn: JaxprEqn,
    call: Call,
    types: Sequence[Any],
    sources: Sequence[Atom],
    context: Context,
) -> bool:
    """Whether lax's `eqn` should stay, and not become `call` on operands of these `types`.

    `sources` are the values of the graph that those operands would be made from.
    """
    problem: Any = call.problem
    params = eqn.params
    if eqn.primitive.name == "dot_general":
        if all(map(graph.is_constant, eqn.invars)):
            return True  # XLA may multiply them once, while it compiles.
        written = {aval(atom).dtype for atom in eqn.invars}
        if np.dtype(jnp.bfloat16) in written and not written.isdisjoint(BYTE_TYPES):
            sizes = [aval(atom).size for atom in eqn.invars]
            if problem.multiply_adds(*(x.shape for x in types)) > 16 * max(sizes):
                return True  # With this many rows bf16 instructions pay, and we would use f32.
        sides = zip(eqn.invars, sources, (problem.lhs, problem.rhs), strict=True)
        (lhs, lhs_type), (rhs, rhs_type) = (_as_stored(graph, *side) for side in sides)
        stored = Matmul(lhs, rhs, problem.result)
        is_fused = _product_is_fused(graph, eqn, problem.depth(*(x.shape for x in types)), sources)
        is_fused |= _widens_as_it_reads(stored, lhs_type, rhs_type, aval(eqn.outvars[0]))
        return is_fused or is_left_to_xla(
            dataclasses.replace(call, problem=stored), (lhs_type, rhs_type), context.platform
        )
    if _needs_our_form(problem) or any(high < 0 for _, high in params["padding"]):
        return False
    # Inside a loop or a branch, XLA calls its library only for what is already channels-last.
    is_channels_last = params["dimension_numbers"] == channels_last(types[0].ndim - 2)
    is_direct = context.in_control_flow and not is_channels_last
    return bool(
        cpu_choice.thin_layer(problem, *types, in_direct_loop=is_direct)
        or (is_direct and problem.multiply_adds(*(x.shape for x in types)) < 1 << 16)
    )


def reason(eqn: JaxprEqn, platform: str) -> str:
    """Why an equation stayed as it was written, for `explain`."""
    lhs, rhs, result = map(aval, (*eqn.invars, *eqn.outvars))
    if eqn.primitive.name != "dot_general":
        return "with so few channels or pixels, XLA's loop is faster than our kernels"
    if platform == "cuda":
        return "XLA is faster at a matmul"
    problem = from_dimension_numbers(eqn.params["dimension_numbers"], lhs.ndim, rhs.ndim)
    call = Call(problem, result.dtype, "auto", lax.Precision.DEFAULT)
    return cpu_choice.left_to_xla(call, (lhs, rhs)) or "XLA is faster at it as it is written"
