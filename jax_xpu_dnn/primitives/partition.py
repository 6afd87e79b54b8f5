"""Which axes of a call can be split among devices, and what a part needs to know of the whole."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import jax

from jax_xpu_dnn.core import epilogue, philox
from jax_xpu_dnn.core.call import Call, Labels
from jax_xpu_dnn.core.types import FLOAT_TYPES


@dataclasses.dataclass(frozen=True)
class Axes:
    """A call in `einsum`'s terms: its parts along a label are independent, or add up.

    An axis has no label if it cannot be split, or if the operand is shared along it.
    """

    operands: tuple[Labels, ...]
    result: Labels
    sizes: dict[int, int]


def axes_of(call: Call, operands: Sequence[jax.Array]) -> Axes:
    lhs, rhs, result = call.problem.labels(operands[0].ndim)
    full = [lhs, rhs] * (1 + call.zero_points)
    full += [result] * (len(operands) - len(full))
    labelled = tuple(
        tuple(None if size == 1 else label for label, size in zip(labels, x.shape, strict=True))
        for labels, x in zip(full, operands, strict=True)
    )
    sizes = {
        label: size
        for labels, x in zip(labelled[:2], operands[:2], strict=True)
        for label, size in zip(labels, x.shape, strict=True)
        if label is not None
    }
    return Axes(labelled, tuple(label if label in sizes else None for label in result), sizes)


def has_partial_sums(call: Call, operands: Sequence[jax.Array]) -> bool:
    """Whether a summed axis may be split: an epilogue needs whole sums, and integers exact ones."""
    real = any(x.dtype in FLOAT_TYPES for x in operands[:2])
    return real and not call.is_fused and call.out_dtype in FLOAT_TYPES


def shift_dropout(
    call: Call, operands: Sequence[jax.Array], axis_from_end: int, start: jax.Array
) -> list[jax.Array]:
    """Makes dropout number a part's elements as in the whole result.

    The part begins at the uint32 coordinate `start` on one of the result's axes (-1 is the last).
    """
    shifted = list(operands[: call.first_step_operand])
    for step, own in epilogue.with_operands(call.steps, operands[call.first_step_operand :]):
        # The axes that `vmap` adds have no stride: each example is numbered from zero.
        if step.name == "dropout" and -axis_from_end <= len(step.index_strides):
            stride = step.index_strides[axis_from_end]
            own[-2:] = philox.advance(own[-2:], start, stride)
        shifted += own
    return shifted
