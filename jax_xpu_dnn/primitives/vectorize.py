"""`vmap` of a call: the same call with one more leading axis on its results."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_xpu_dnn.problem import Call, Matmul, Shape


def _place(operand: jax.Array, axis: int | None, position: int) -> jax.Array:
    """Puts the mapped axis at `position`, with size 1 if the operand is shared."""
    if axis is None:
        return jnp.expand_dims(operand, position)
    return jnp.moveaxis(operand, axis, position)


def batch_call(
    call: Call, operands: Sequence[jax.Array], axes: Sequence[int | None]
) -> tuple[Call, list[jax.Array]]:
    operands, axes = list(operands), list(axes)
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)

    # A factor carries the new axis if its zero point does, and one of the two always has to.
    needs_axis = [call.zero_points and axes[side + 2] is not None for side in (0, 1)]
    needs_axis[0] |= axes[0] is None and axes[1] is None and not needs_axis[1]
    for side in (0, 1):
        if needs_axis[side] and axes[side] is None:
            operands[side] = jnp.broadcast_to(operands[side], (size, *operands[side].shape))
            axes[side] = 0

    problem = call.problem
    if not isinstance(problem, Matmul):
        return call, [_place(x, axis, 0) for x, axis in zip(operands, axes, strict=True)]

    # A matmul labels the axis where it is, so that neither factor moves.
    label = max(problem.lhs + problem.rhs, default=-1) + 1

    def labelled(labels: Shape, axis: int | None) -> Shape:
        return labels if axis is None else (*labels[:axis], label, *labels[axis:])

    for index in range(2, len(operands)):
        position = axes[index - 2] if index < call.first_step_operand else 0
        if position is not None:
            operands[index] = _place(operands[index], axes[index], position)
    problem = Matmul(
        labelled(problem.lhs, axes[0]), labelled(problem.rhs, axes[1]), (label, *problem.result)
    )
    return dataclasses.replace(call, problem=problem), operands
