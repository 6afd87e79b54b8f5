"""`vmap` of a call: the same call with one more leading axis on its results."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_xpu_dnn.core.call import Call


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

    problem, places = call.problem.mapped(axes[0], axes[1])
    # A zero point follows its factor, and a step's operand the result.
    places *= 1 + call.zero_points
    places += (0,) * (len(operands) - len(places))
    return dataclasses.replace(call, problem=problem), [
        x if place is None else _place(x, axis, place)
        for x, axis, place in zip(operands, axes, places, strict=True)
    ]
