"""What the fused operations share: quantized factors, the chain of steps and the result's type."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_xpu_dnn import primitives
from jax_xpu_dnn.api.geometry import inverse, permuted
from jax_xpu_dnn.backends.request import requested_backend, requested_fast_math
from jax_xpu_dnn.core import arguments, epilogue, philox, quantized
from jax_xpu_dnn.core.call import Call, Problem
from jax_xpu_dnn.core.epilogue import Step
from jax_xpu_dnn.core.post_ops import Binary, Dropout, Eltwise, PostOp, PRelu, Sum, dropout_operands
from jax_xpu_dnn.core.precision import precision_level
from jax_xpu_dnn.core.quantized import Quantized
from jax_xpu_dnn.core.types import BYTE_TYPES, FLOAT_TYPES, OPERAND_TYPES, Shape, accumulator_type

Operand = ArrayLike | Quantized
PostOps = PostOp | Sequence[PostOp]

_STORED_TYPES = (*OPERAND_TYPES, np.dtype(np.int32))


def typed_array(name: str, value: ArrayLike, types: Sequence[np.dtype[Any]]) -> jax.Array:
    result = arguments.array(name, value)
    arguments.dtype(f"the type of {name}", result.dtype, types)
    return result


def as_operand(name: str, value: Operand) -> jax.Array | Quantized:
    if isinstance(value, Quantized):
        return Quantized(value.values, value.scale, value.zero_point)
    return typed_array(name, value, OPERAND_TYPES)


@dataclasses.dataclass(frozen=True)
class Factor:
    """One side of a contraction, in canonical form."""

    values: jax.Array
    scale: jax.Array | None = None  # Broadcasts to the result.
    zero_point: jax.Array | None = None  # Broadcasts to the values.


def factor(
    name: str,
    operand: jax.Array | Quantized,
    *,
    sums: Shape,
    arrange: Callable[[jax.Array], jax.Array],
    to_result: Callable[[jax.Array], jax.Array],
) -> Factor:
    """Brings an operand into canonical form with `arrange`, which moves or drops axes.

    `sums` has, for each of the caller's axes, the number of separate sums along it: 1 where it is
    summed, the number of groups where each group is, else its length. `to_result` takes an arranged
    scale, which has those sizes or 1, to the result's axes.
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
        scale = jnp.where(jnp.all(zero_point == zero_point.clip(-limit, limit)), scale, jnp.nan)
    zero_point = quantized.expand("zero_point", zero_point, operand.shape)
    return Factor(arrange(operand.values), to_result(arrange(scale)), arrange(zero_point))


class _Chain:
    """Collects steps, and takes their operands from the caller's layout to the canonical one."""

    def __init__(self, shape: Shape, axes: Shape, real_type: np.dtype[Any]) -> None:
        self.steps: list[Step] = []
        self.operands: list[jax.Array] = []
        self._shape = permuted(shape, axes)
        self._inverse = inverse(axes)
        self._real_type = real_type

    def append(self, step: Step, *operands: jax.Array) -> None:
        """Takes operands that are already canonical."""
        self.steps.append(step)
        # GPUs have no f64, and an f32 epilogue would round such an operand anyway.
        self.operands += [
            x if x.dtype in _STORED_TYPES and x.dtype != np.float64 else x.astype(self._real_type)
            for x in operands
        ]

    def broadcast(self, name: str, value: Any) -> jax.Array:
        x = arguments.real_array(name, value)
        shape = (1,) * (len(self._shape) - x.ndim) + x.shape
        if len(shape) != len(self._shape) or any(
            n not in (1, size) for n, size in zip(shape, self._shape, strict=True)
        ):
            raise ValueError(
                f"{name} has shape {x.shape}, which does not broadcast to the result's, "
                f"{self._shape}"
            )
        return x.reshape(shape).transpose(self._inverse)

    def per_channel(self, name: str, value: Any) -> jax.Array:
        """Like `broadcast`, but a vector runs along the channels in either layout."""
        x = arguments.real_array(name, value)
        if x.ndim != 1 or not self._shape:
            return self.broadcast(name, x.reshape(()) if x.shape == (1,) else x)
        channels = self._shape[self._inverse[-1]]
        if x.shape[0] not in (1, channels):
            raise ValueError(
                f"{name} has shape {x.shape}, which does not broadcast to the result's {channels} "
                "channels"
            )
        return x.reshape((1,) * (len(self._shape) - 1) + x.shape)

    def blocks(self, name: str, parameter: jax.Array, shape: Shape | None = None) -> jax.Array:
        expanded = quantized.expand(name, parameter, self._shape if shape is None else shape)
        return self.broadcast(name, expanded)

    def _append_binary(self, step: str, name: str, operand: Operand, *others: jax.Array) -> None:
        if not isinstance(operand, Quantized):
            self.append(Step(step), self.broadcast(name, operand), *others)
            return
        self.append(
            Step(step, quantized=True),
            self.broadcast(name, operand.values),
            self.blocks(f"{name}.scale", operand.scale, operand.shape),
            self.blocks(f"{name}.zero_point", operand.zero_point, operand.shape),
            *others,
        )

    def _append_eltwise(self, op: Eltwise) -> None:
        defaults = epilogue.PARAMETRIC[op.name][1] if op.name in epilogue.PARAMETRIC else ()
        parameters = []
        for index, (name, value) in enumerate((("alpha", op.alpha), ("beta", op.beta))):
            if index < len(defaults):
                parameters.append(self.broadcast(name, defaults[index] if value is None else value))
            elif value is not None:
                raise ValueError(f"Eltwise({op.name!r}) takes no {name}, but got {name}={value!r}")
        self.append(Step(op.name), *parameters)

    def _append_dropout(self, op: Dropout) -> None:
        strides = philox.row_major_strides(self._shape)
        ones = (1,) * len(self._shape)
        rate, *words = (x.reshape(ones) for x in dropout_operands(op.key, op.rate))
        self.append(Step("dropout", index_strides=permuted(strides, self._inverse)), rate)
        self.operands += words

    def append_post_op(self, op: object) -> None:
        if isinstance(op, (str, Eltwise)):
            self._append_eltwise(Eltwise(op) if isinstance(op, str) else op)
        elif isinstance(op, Binary):
            self._append_binary(op.name, f"the operand of Binary({op.name!r})", op.operand)
        elif isinstance(op, Sum):
            scale = self.broadcast("Sum's scale", op.scale)
            self._append_binary("sum", "Sum's previous", op.previous, scale)
        elif isinstance(op, PRelu):
            self.append(Step("leaky_relu"), self.per_channel("PRelu's slope", op.slope))
        elif isinstance(op, Dropout):
            self._append_dropout(op)
        else:
            raise TypeError(
                f"post_ops holds {op!r}: each must be an activation's name, "
                "or an Eltwise, Binary, Sum, PRelu or Dropout"
            )


def _result_type(
    lhs: np.dtype[Any], rhs: np.dtype[Any], out_dtype: Any, *, requantized: bool, fused: bool
) -> np.dtype[Any]:
    if requantized:
        default = lhs if lhs in BYTE_TYPES else np.int8
        name = "out_dtype, with an out_scale,"
        return arguments.dtype(name, default if out_dtype is None else out_dtype, BYTE_TYPES)
    if out_dtype is not None:
        return arguments.dtype("out_dtype", out_dtype, _STORED_TYPES)
    floats = [dtype for dtype in (lhs, rhs) if dtype in FLOAT_TYPES]
    if floats:
        return np.dtype(jnp.promote_types(floats[0], floats[-1]))
    return np.dtype(np.float32 if fused else np.int32)


def run(
    problem: Problem,
    lhs: Factor,
    rhs: Factor,
    bias: ArrayLike | None = None,
    *,
    axes: Shape | None = None,
    post_ops: PostOps | None = (),
    out_dtype: DTypeLike | None = None,
    out_scale: ArrayLike | None = None,
    out_zero_point: ArrayLike | None = None,
    precision: Any = None,
) -> Any:
    """Binds a contraction with all that is fused into it.

    The caller sees the canonical result transposed by `axes`, and gives operands in that layout.
    """
    shape = problem.result_shape(lhs.values.shape, rhs.values.shape)
    axes = tuple(range(len(shape))) if axes is None else axes
    dtypes = (lhs.values.dtype, rhs.values.dtype)
    chain = _Chain(shape, axes, accumulator_type(*dtypes))
    for side in (lhs, rhs):
        if side.scale is not None:
            chain.append(Step("mul"), side.scale)
    if bias is not None:
        chain.append(Step("add"), chain.per_channel("bias", bias))
    post_ops = () if post_ops is None else post_ops
    for op in post_ops if isinstance(post_ops, (list, tuple)) else [post_ops]:
        chain.append_post_op(op)
    if out_scale is not None:
        out_scale = quantized.as_divisor("out_scale", out_scale)
        out_zero_point = 0 if out_zero_point is None else out_zero_point
        out_zero_point = quantized.as_zero_point("out_zero_point", out_zero_point)
        scale = chain.blocks("out_scale", out_scale)
        chain.append(Step("quantize"), scale, chain.blocks("out_zero_point", out_zero_point))
    elif out_zero_point is not None:
        raise ValueError(f"out_zero_point={out_zero_point!r} needs an out_scale")

    zero_points = []
    if lhs.zero_point is not None or rhs.zero_point is not None:
        zero_points = [
            jnp.zeros((1,) * side.values.ndim, jnp.int32)
            if side.zero_point is None
            else side.zero_point
            for side in (lhs, rhs)
        ]
    call = Call(
        problem,
        _result_type(
            *dtypes, out_dtype, requantized=out_scale is not None, fused=bool(chain.steps)
        ),
        requested_backend(),
        precision_level(precision),
        requested_fast_math(),
        steps=tuple(chain.steps),
        zero_points=bool(zero_points),
    )
    result = primitives.bind(call, lhs.values, rhs.values, *zero_points, *chain.operands)
    result = result.transpose(axes)
    return result if out_scale is None else Quantized(result, out_scale, out_zero_point)  # type: ignore[arg-type]
