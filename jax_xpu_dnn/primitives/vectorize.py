"""`vmap` of a call: the same call with one more leading axis on its results."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_xpu_dnn.core.call import Call
from jax_xpu_dnn.core.factor import Factor
from jax_xpu_dnn.core.problem import Place, Unmapped


def _placed(operand: jax.Array, axis: int | None, place: Place, size: int) -> jax.Array:
    """Puts the mapped axis in its place. An operand that lacks it gets one of this size."""
    if place is Unmapped.AS_IT_IS:
        return operand
    if place is Unmapped.SHARED:
        place, size = 0, 1
    if axis is not None:
        return jnp.moveaxis(operand, axis, place)
    operand = jnp.expand_dims(operand, place)
    return jnp.broadcast_to(operand, (*operand.shape[:place], size, *operand.shape[place + 1 :]))


def _axis_of(axes: Factor | int | None) -> int | None:
    """A factor's values get the axis even if only its scale or zero point has it."""
    if not isinstance(axes, Factor):
        return axes
    return 0 if axes.values is None and jax.tree.leaves(axes) else axes.values


def batch_call(
    call: Call, operands: Sequence[jax.Array], axes: Sequence[int | None]
) -> tuple[Call, list[jax.Array]]:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    input_axes, step_axes = call.split(axes)
    problem, places = call.problem.mapped([*map(_axis_of, input_axes)])
    # Scales, zero points and the steps' operands broadcast, so size 1 is enough for them.
    sizes = [size if leaf == 0 else 1 for leaf in call.leaf_indices] + [1] * len(step_axes)
    places = call.for_each_leaf(places) + [0] * len(step_axes)
    return dataclasses.replace(call, problem=problem), [
        *map(_placed, operands, axes, places, sizes)
    ]
