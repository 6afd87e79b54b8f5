"""Every call in plain lax operations: for any platform, and for portable export."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_xpu_dnn.core import epilogue
from jax_xpu_dnn.core.call import Call
from jax_xpu_dnn.core.types import BYTE_TYPES, Shape, accumulator_type

_LARGEST_INTEGER_PRODUCT = 510**2


def contract(
    call: Call,
    lhs: jax.Array,
    rhs: jax.Array,
    sum_type: np.dtype[Any],
    form: Callable[..., jax.Array] | None = None,
) -> jax.Array:
    """The sums, before the epilogue. A `form` stands in for the problem's own reference."""
    problem = call.problem
    shape = problem.result_shape(lhs.shape, rhs.shape)
    if any(isinstance(size, int) and size == 0 for size in shape + lhs.shape + rhs.shape):
        return jnp.zeros(shape, sum_type)
    if lhs.dtype != rhs.dtype or lhs.dtype in BYTE_TYPES:
        lhs, rhs = lhs.astype(sum_type), rhs.astype(sum_type)
    options: dict[str, Any] = {"precision": call.precision, "preferred_element_type": sum_type}
    return (form or problem.reference)(lhs, rhs, **options)


def _may_overflow(call: Call, lhs: Shape, rhs: Shape) -> bool:
    terms = call.problem.depth(lhs, rhs)
    return not isinstance(terms, int) or terms * _LARGEST_INTEGER_PRODUCT >= 2**31


def evaluate(
    call: Call,
    lhs: jax.Array,
    rhs: jax.Array,
    *others: jax.Array,
    sums: Mapping[str, Callable[..., jax.Array]] = {},
) -> list[jax.Array]:
    """The primitive's results. `sums` has a platform's own versions of `contract`, by operation."""
    real_type = accumulator_type(lhs.dtype, rhs.dtype)
    integers = lhs.dtype in BYTE_TYPES and rhs.dtype in BYTE_TYPES
    wraps = integers and not call.steps and call.out_dtype == np.int32
    wide = integers and not wraps and _may_overflow(call, lhs.shape, rhs.shape)
    sum_type = np.dtype(np.int64 if wide else np.int32) if integers else real_type

    def centred(operand: jax.Array, index: int) -> jax.Array:
        if operand.dtype not in BYTE_TYPES or not call.zero_points:
            return operand
        return operand.astype(sum_type) - others[index].astype(sum_type)

    with jax.enable_x64(True) if wide else contextlib.nullcontext():
        own = sums.get(call.problem.operation, contract)
        result = own(call, centred(lhs, 0), centred(rhs, 1), sum_type)
        accumulator = result.astype(real_type)
    if not wraps:
        v = epilogue.apply(call.steps, accumulator, others[call.first_step_operand - 2 :])
        result = epilogue.convert(v, call.out_dtype)
    return [result, accumulator] if call.keep_accumulator else [result]
