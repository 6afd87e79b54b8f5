"""8-bit and 4-bit arrays with their scales and zero points."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_xpu_dnn.core import arguments, epilogue
from jax_xpu_dnn.core.types import QUANTIZED_TYPES, Shape

# The kernels keep `value - zero_point` in 16 bits.
ZERO_POINT_LIMIT = 255

NO_DERIVATIVE = (
    "quantization has no derivative: put jax.lax.stop_gradient on the input of quantize, "
    "or on the inputs of an operation that has an out_scale"
)


def align(name: str, parameter: jax.Array, shape: Shape) -> jax.Array:
    """Gives a scale or zero point the rank of `shape`, whose sizes its own must divide."""
    aligned = (1,) * (len(shape) - parameter.ndim) + parameter.shape
    if len(aligned) != len(shape) or not all(
        blocks in (1, size) or (blocks > 0 and size % blocks == 0)
        for blocks, size in zip(aligned, shape, strict=True)
    ):
        raise ValueError(
            f"{name} has shape {parameter.shape}: counted from the last axis, each of its sizes "
            f"must be 1 or divide that of {shape}"
        )
    return parameter.reshape(aligned)


def for_copying(scale: jax.Array) -> jax.Array:
    """In f32 or wider: its gradient adds up over its copies, and must round only once."""
    return scale.astype(jnp.promote_types(scale.dtype, jnp.float32))


def expand(name: str, parameter: jax.Array, shape: Shape) -> jax.Array:
    """Repeats each block's entry, so that `parameter` broadcasts to `shape`."""
    parameter = align(name, parameter, shape)
    for axis, size in enumerate(shape):
        if parameter.shape[axis] not in (1, size):
            if jnp.issubdtype(parameter.dtype, jnp.floating):
                parameter = for_copying(parameter)
            parameter = jnp.repeat(parameter, size // parameter.shape[axis], axis)
    return parameter


def as_scale(name: str, scale: ArrayLike) -> jax.Array:
    result = arguments.real_array(name, scale)
    return result if jnp.issubdtype(result.dtype, jnp.floating) else result.astype(jnp.float32)


def as_divisor(name: str, scale: ArrayLike) -> jax.Array:
    result = as_scale(name, scale)
    known = arguments.known_value(scale)
    if known is not None and not np.all(np.isfinite(known) & (known != 0)):
        raise ValueError(f"{name} must be finite and not zero, but it is {known}")
    return result


def as_zero_point(name: str, zero_point: ArrayLike) -> jax.Array:
    result = arguments.real_array(name, zero_point)
    known = arguments.known_value(zero_point)
    if known is None:
        if not jnp.issubdtype(result.dtype, jnp.integer):
            raise TypeError(f"{name} must have an integer type, not {result.dtype}")
    elif np.any(known != np.clip(known.astype(float).round(), -ZERO_POINT_LIMIT, ZERO_POINT_LIMIT)):
        raise ValueError(
            f"{name} must hold integers from {-ZERO_POINT_LIMIT} to {ZERO_POINT_LIMIT}, not {known}"
        )
    return result.astype(jnp.int32)


@jax.tree_util.register_pytree_with_keys_class
class Quantized:
    """The real array `(values - zero_point) * scale`, as a pytree.

    `values` is int8, uint8, int4 or uint4. `scale` and `zero_point` broadcast against it; an axis
    may also have a length that divides the values', and each entry then covers a block.
    """

    values: jax.Array
    scale: jax.Array
    zero_point: jax.Array

    def __init__(self, values: ArrayLike, scale: ArrayLike, zero_point: ArrayLike = 0) -> None:
        self.values = arguments.array("values", values)
        arguments.dtype("the type of values", self.values.dtype, QUANTIZED_TYPES)
        self.scale = as_scale("scale", scale)
        self.zero_point = as_zero_point("zero_point", zero_point)
        align("scale", self.scale, self.shape)
        align("zero_point", self.zero_point, self.shape)

    @property
    def shape(self) -> Shape:
        """The shape of `values`."""
        return self.values.shape

    @property
    def ndim(self) -> int:
        """The number of axes of `values`."""
        return self.values.ndim

    @property
    def dtype(self) -> np.dtype[Any]:
        """The integer type of `values`."""
        return self.values.dtype

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """The real values, computed in at least f32 and rounded once to `dtype`."""
        wide = jnp.promote_types(dtype, jnp.float32)
        scale = expand("scale", self.scale, self.shape).astype(wide)
        zero_point = expand("zero_point", self.zero_point, self.shape).astype(wide)
        return ((self.values.astype(wide) - zero_point) * scale).astype(dtype)

    def __repr__(self) -> str:
        return f"Quantized({self.values!r}, scale={self.scale!r}, zero_point={self.zero_point!r})"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, jax.Array]], None]:
        names = ("values", "scale", "zero_point")
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in names], None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: Sequence[Any]) -> Quantized:
        # JAX fills pytrees with placeholders, so the checks of __init__ must not run.
        result = object.__new__(cls)
        result.values, result.scale, result.zero_point = leaves
        return result


@jax.custom_jvp
def _refuse_derivative(x: jax.Array) -> jax.Array:
    return x


@_refuse_derivative.defjvp
def _raise_no_derivative(primals: Any, tangents: Any) -> Any:
    raise TypeError(NO_DERIVATIVE)


def _ranges(x: jax.Array, reduced: Sequence[int], group_size: int | None) -> list[jax.Array]:
    """The least and the largest finite value of each group, widened to hold 0, at x's rank."""
    finite = jnp.where(jnp.isfinite(x), x, 0)
    if group_size is None:
        return [end(finite, reduced, keepdims=True, initial=0) for end in (jnp.min, jnp.max)]
    if any(x.shape[axis] % group_size for axis in reduced):
        raise ValueError(
            f"group_size={group_size} must divide the size of each axis of x that is not in axis, "
            f"but x has shape {x.shape}, and those are its axes {tuple(reduced)}"
        )
    sizes = [group_size if axis in reduced else 1 for axis in range(x.ndim)]
    pairs = [n for whole, size in zip(x.shape, sizes, strict=True) for n in (whole // size, size)]
    within = range(1, len(pairs), 2)
    return [end(finite.reshape(pairs), within, initial=0) for end in (jnp.min, jnp.max)]


def quantize(
    x: ArrayLike,
    dtype: DTypeLike = jnp.int8,
    *,
    axis: int | Sequence[int] | None = None,
    group_size: int | None = None,
    scale: ArrayLike | None = None,
    zero_point: ArrayLike | None = None,
) -> Quantized:
    """Rounds `x / scale + zero_point` to integers, half to even, and saturates.

    Args:
        x: An array of real numbers. Its finite values decide the scale and the zero point.
        dtype: int8, uint8, int4 or uint4.
        axis: The axis or axes that get a scale for each index, such as the output channels.
        group_size: Cuts every other axis into groups of this size, which get a scale each.
        scale: By default `max(abs(x)) / 127`, or `/ 7`, for a signed type. An unsigned one covers
            the range of `x`, widened to hold 0.
        zero_point: By default 0 for a signed type, and `round(-low / scale)` for an unsigned one,
            where `low` is the start of that range.
    """
    dtype = arguments.dtype("dtype", dtype, QUANTIZED_TYPES)
    x = arguments.real_array("x", x)
    real = _refuse_derivative(x.astype(jnp.promote_types(x.dtype, jnp.float32)))
    kept = [] if axis is None else arguments.axes("axis", axis, real.ndim)
    if group_size is not None:
        group_size = arguments.integer("group_size", group_size, 1)
    low, high = _ranges(real, [i for i in range(real.ndim) if i not in kept], group_size)
    if axis is None and group_size is None:
        low, high = low.reshape(()), high.reshape(())
    least, most = int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)

    if scale is None:
        step = epilogue.divide(jnp.maximum(high, -low) if least else high - low, most)
        scale = jnp.where(step > 0, step, 1)
    else:
        scale = _refuse_derivative(as_divisor("scale", scale))
    divisor = expand("scale", scale, real.shape).astype(real.dtype)
    if zero_point is not None:
        zero_point = as_zero_point("zero_point", zero_point)
    elif least:
        # A zero for each group would cost a matmul as much to read as the scales.
        zero_point = jnp.zeros(scale.shape if group_size is None else (), jnp.int32)
    else:
        step = scale
        if scale.shape not in ((), low.shape):
            low, step = expand("scale", low, real.shape), divisor
        zero_point = jnp.clip(jnp.round(epilogue.divide(-low, step)), 0, most).astype(jnp.int32)

    operands = (divisor, expand("zero_point", zero_point, real.shape))
    rounded = epilogue.apply([epilogue.Step("quantize")], real, operands)
    byte = np.dtype(np.int8 if least else np.uint8)
    values = epilogue.convert(rounded, byte).clip(least, most).astype(dtype)
    return Quantized(values, scale, zero_point)
