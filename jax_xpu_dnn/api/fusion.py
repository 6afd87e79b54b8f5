"""What the public contractions share: quantized factors, their steps and the result's type."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_xpu_dnn import primitives
from jax_xpu_dnn.api.chain import Chain, Operand, PostOps
from jax_xpu_dnn.backends.request import requested_backend, requested_fast_math
from jax_xpu_dnn.core import arguments, quantized
from jax_xpu_dnn.core.call import Call
from jax_xpu_dnn.core.epilogue import Step
from jax_xpu_dnn.core.factor import Factor
from jax_xpu_dnn.core.precision import precision_level
from jax_xpu_dnn.core.problem import Inputs, Problem
from jax_xpu_dnn.core.quantized import Quantized
from jax_xpu_dnn.core.types import (
    BYTE_TYPES,
    FLOAT_TYPES,
    NIBBLE_TYPES,
    OPERAND_TYPES,
    STORED_TYPES,
    Shape,
    accumulator_type,
)
from jax_xpu_dnn.operations.contraction import Contraction
from jax_xpu_dnn.operations.elementwise import Elementwise


def as_operand(name: str, value: Operand) -> jax.Array | Quantized:
    if isinstance(value, Quantized):
        return Quantized(value.values, value.scale, value.zero_point)
    return arguments.typed_array(name, value, OPERAND_TYPES)


def factor(
    name: str,
    operand: jax.Array | Quantized,
    *,
    sums: Shape,
    arrange: Callable[[jax.Array], jax.Array],
) -> Factor:
    """Brings an operand into canonical form with `arrange`, which moves or drops axes.

    `sums` has, for each of the caller's axes, the number of separate sums along it: 1 where it is
    summed, the number of groups where each group is, else its length.
    """
    if not isinstance(operand, Quantized):
        return Factor(arrange(operand))

    def constant_over_sums(part: str, parameter: jax.Array) -> jax.Array:
        aligned = quantized.align(part, parameter, operand.shape)
        if any(
            n not in (1, count) and count % n for n, count in zip(aligned.shape, sums, strict=True)
        ):
            raise ValueError(
                f"{name}.{part} has shape {parameter.shape}, which varies within a sum: for {name} "
                f"of shape {operand.shape}, its sizes must divide {sums}"
            )
        return aligned

    scale = quantized.expand("scale", constant_over_sums("scale", operand.scale), sums)
    zero_point = constant_over_sums("zero_point", operand.zero_point)
    if isinstance(operand.zero_point, jax.core.Tracer):
        # It cannot be checked now, and beyond the limit the integer sums would be silently wrong.
        limit = quantized.ZERO_POINT_LIMIT
        is_valid = jnp.all(zero_point == zero_point.clip(-limit, limit))
        scale = jnp.where(is_valid, quantized.for_copying(scale), jnp.nan)  # `vmap` may copy it.
    zero_point = quantized.expand("zero_point", zero_point, operand.shape)
    values = operand.values.astype(np.int8) if operand.dtype in NIBBLE_TYPES else operand.values
    return Factor(arrange(values), arrange(scale), arrange(zero_point))


def _result_type(
    lhs: np.dtype[Any], rhs: np.dtype[Any], out_dtype: Any, *, requantized: bool, fused: bool
) -> np.dtype[Any]:
    if requantized:
        default = lhs if lhs in BYTE_TYPES else np.int8
        name = "out_dtype, with an out_scale,"
        return arguments.dtype(name, default if out_dtype is None else out_dtype, BYTE_TYPES)
    if out_dtype is not None:
        return arguments.dtype("out_dtype", out_dtype, STORED_TYPES)
    floats = [dtype for dtype in (lhs, rhs) if dtype in FLOAT_TYPES]
    if floats:
        return np.dtype(jnp.promote_types(floats[0], floats[-1]))
    return np.dtype(np.float32 if fused else np.int32)


def run(
    problem: Contraction, lhs: Factor, rhs: Factor, bias: ArrayLike | None = None, **fused: Any
) -> Any:
    return run_problem(problem, (lhs, rhs), bias, **fused)


def run_problem(
    problem: Problem,
    inputs: Inputs,
    bias: ArrayLike | None = None,
    *,
    axes: Shape | None = None,
    channel_axis: int = -1,
    post_ops: PostOps | None = (),
    out_dtype: DTypeLike | None = None,
    out_scale: ArrayLike | None = None,
    out_zero_point: ArrayLike | None = None,
    precision: Any = None,
) -> Any:
    """Binds a product of the first two inputs, with all that is fused into it.

    The caller sees the canonical result transposed by `axes`, and gives operands in that layout.
    """
    ((shape, _),) = problem.result_types(inputs, inputs[0].dtype)
    axes = tuple(range(len(shape))) if axes is None else axes
    dtypes = (inputs[0].dtype, inputs[1].dtype)
    chain = Chain(shape, axes, accumulator_type(*dtypes), channel_axis=channel_axis)
    if bias is not None:
        chain.append(Step("add"), chain.per_channel("bias", bias))
    chain.append_post_ops(post_ops)
    if out_scale is not None:
        out_scale = quantized.as_divisor("out_scale", out_scale)
        out_zero_point = 0 if out_zero_point is None else out_zero_point
        out_zero_point = quantized.as_zero_point("out_zero_point", out_zero_point)
        scale = chain.blocks("out_scale", out_scale)
        chain.append(Step("quantize"), scale, chain.blocks("out_zero_point", out_zero_point))
    elif out_zero_point is not None:
        raise ValueError(f"out_zero_point={out_zero_point!r} needs an out_scale")

    def is_scaled(x: Any) -> bool:
        return isinstance(x, Factor) and x.scale is not None

    inputs = tuple(
        dataclasses.replace(x, scale=chain.stored(x.scale)) if is_scaled(x) else x for x in inputs
    )
    fused = bool(chain.steps) or any(map(is_scaled, inputs))
    call, operands = Call(
        problem,
        _result_type(*dtypes, out_dtype, requantized=out_scale is not None, fused=fused),
        requested_backend(),
        precision_level(precision),
        requested_fast_math(),
        tuple(chain.steps),
        recognised=not isinstance(problem, Contraction),  # CUDA has no kernels for the others.
    ).join(inputs, chain.operands)
    result = primitives.bind(call, *operands)
    result = result.transpose(axes)
    return result if out_scale is None else Quantized(result, out_scale, out_zero_point)  # type: ignore[arg-type]


def apply_post_ops(x: jax.Array, post_ops: PostOps) -> jax.Array:
    """Runs them in XLA, which can fuse them with whatever computes `x`."""
    chain = Chain(x.shape, tuple(range(x.ndim)), accumulator_type(x.dtype))
    chain.append_post_ops(post_ops)
    call = Call(Elementwise(), x.dtype, "xla", steps=tuple(chain.steps))
    call, operands = call.join((x,), chain.operands)
    return primitives.bind(call, *operands)
