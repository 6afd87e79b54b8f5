"""The convolutions and matmuls that "auto" does not touch on a CPU.

A call of ours can still go to XLA at lowering, but in a canonical form. What XLA makes of a thin
operation depends on the order of its axes and on its neighbours, so only the user's own equation
is sure to be as fast as under `jax.jit`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from jax_xpu_dnn.backends import cpu_choice, selection
from jax_xpu_dnn.ops import lax_forms
from jax_xpu_dnn.problem import Call, Convolution, Matmul, channels_last
from jax_xpu_dnn.transform import axes
from jax_xpu_dnn.transform.graph import ELEMENTWISE, REDUCTIONS, Atom, Graph, aval

# From this depth on, the sums take much longer than writing the result and reading it again.
_DEEP = 128


def _is_computed(graph: Graph, operand: Atom) -> bool:
    """Whether XLA can compute this array element by element, and need not store it."""
    eqn = next((eqn for eqn in graph.ancestors(operand) if axes.of(eqn) is None), None)
    fusible = ("broadcast_in_dim", "concatenate", "dynamic_slice", "iota", "pad", "rev", "slice")
    return eqn is not None and (eqn.primitive.name in ELEMENTWISE or eqn.primitive.name in fusible)


def _is_only_reduced(graph: Graph, eqn: JaxprEqn) -> bool:
    """Whether the result passes through a few elementwise operations into a reduction, alone."""
    for _ in range(8):
        users = {id(user): user for user in graph.users(eqn.outvars[0])}
        if len(users) != 1 or (user := users.popitem()[1]) is None:
            return False
        if user.primitive.name not in ELEMENTWISE:
            return user.primitive.name in REDUCTIONS
        eqn = user
    return False


def _product_is_fused(
    graph: Graph, eqn: JaxprEqn, problem: Matmul, factors: Sequence[Atom]
) -> bool:
    lhs, rhs = map(aval, factors)
    if sum(size != 1 for size in aval(eqn.outvars[0]).shape) <= 1:
        return _is_computed(graph, factors[lhs.size < rhs.size])
    is_wide = min(lhs.dtype.itemsize, rhs.dtype.itemsize) >= 4
    return is_wide and problem.depth(lhs.shape, rhs.shape) < _DEEP and _is_only_reduced(graph, eqn)


def is_possible(eqn: JaxprEqn) -> bool:
    """Whether the choice is ours to make, and the sizes are known."""
    sizes = [size for atom in (*eqn.invars, *eqn.outvars) for size in aval(atom).shape]
    return (
        selection.requested_backend() == "auto"
        and jax.default_backend() == "cpu"
        and not any(map(jax.export.is_symbolic_dim, sizes))
    )


def is_faster(
    graph: Graph,
    eqn: JaxprEqn,
    call: Call,
    types: Sequence[Any],
    sources: Sequence[Atom],
    in_control_flow: bool,
) -> bool:
    """Whether lax's `eqn` should stay, and not become `call` on operands of these `types`.

    `sources` are the values of the graph that those operands would be made from.
    """
    problem, params = call.problem, eqn.params
    if not isinstance(problem, Convolution):
        is_fused = _product_is_fused(graph, eqn, problem, sources)
        return is_fused or cpu_choice.left_to_xla(call, types) is not None
    # Our own lax forms keep a NaN in its group, and avoid what XLA gets wrong or cannot hold.
    if (
        problem.groups > 1
        or problem.sparse_axes
        or any(side < 0 for sides in params["padding"] for side in sides)
        or min(max(params[name], default=1) for name in ("lhs_dilation", "rhs_dilation")) > 1
    ):
        return False
    # Inside a loop or a branch, XLA calls its library only for what is already channels-last.
    is_direct = in_control_flow and params["dimension_numbers"] != channels_last(types[0].ndim - 2)
    return bool(
        cpu_choice.thin_layer(call, types, in_direct_loop=is_direct)
        or (is_direct and problem.multiply_adds(*(x.shape for x in types)) < 1 << 16)
    )


def reason(eqn: JaxprEqn) -> str:
    """For people to read, about an equation that stayed."""
    lhs, rhs, result = map(aval, (*eqn.invars, *eqn.outvars))
    if eqn.primitive.name != "dot_general":
        return "with so few channels or pixels, XLA's loop is faster than our kernels"
    problem = lax_forms.labelled(eqn.params["dimension_numbers"], lhs.ndim, rhs.ndim)
    call = Call(problem, result.dtype, "auto", lax.Precision.DEFAULT)
    return cpu_choice.left_to_xla(call, (lhs, rhs)) or "XLA fuses it with its neighbours"
