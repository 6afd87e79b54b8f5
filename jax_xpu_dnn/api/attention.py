"""Scaled dot-product attention: the public function, and the general form that patterns call."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_xpu_dnn import primitives
from jax_xpu_dnn.backends import selection
from jax_xpu_dnn.backends.request import requested_backend
from jax_xpu_dnn.core import arguments
from jax_xpu_dnn.core.call import Call
from jax_xpu_dnn.core.precision import IN_F64, precision_level
from jax_xpu_dnn.core.types import FLOAT_TYPES, Shape, accumulator_type
from jax_xpu_dnn.operations.attention import Arrays, Attention, Window

# What jax.nn gives a masked score. It is finite, so a row with every key masked averages them all.
_JAX_FILL = -0.7 * float(np.finfo(np.float32).max)


def has_kernels(query: Any, key: Any, value: Any, platform: str, *, length_axis: int) -> bool:
    """Whether the requested backend would give plain attention over such arrays to a kernel."""
    problem = Attention(length_axis % len(query.shape), scale=1.0)
    call = Call(problem, query.dtype, requested_backend(), recognised=True)
    call, operands = call.join(Arrays(query, key, value))
    return selection.select(call, operands, selection.Target(platform)).has_kernel


def _results(
    arrays: Arrays, out_dtype: DTypeLike, precision: Any, *, recognised: bool, **geometry: Any
) -> list[jax.Array]:
    """The output and the statistics."""
    real_type, bias = accumulator_type(*(x.dtype for x in arrays[:3])), arrays.bias
    if bias is not None and (bias.dtype not in FLOAT_TYPES or bias.dtype == np.float64):
        arrays = arrays._replace(bias=bias.astype(real_type))
    present = tuple(name for name in Arrays._field_defaults if getattr(arrays, name) is not None)
    level = precision_level(precision)
    call = Call(
        Attention(present=present, has_remainder=np.dtype(out_dtype).itemsize == 2, **geometry),
        np.dtype(out_dtype),
        requested_backend(),
        lax.Precision.HIGHEST if level is IN_F64 else level,
        recognised=recognised,
    )
    call, operands = call.join(arrays)
    return primitives.bind_all(call, *operands)[:2]


def attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    *,
    length_axis: int,
    scale: float,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
    fill: float = -math.inf,
    window: Window = (None, None),
    query_lengths: jax.Array | None = None,
    key_lengths: jax.Array | None = None,
    keep: jax.Array | None = None,
    keep_scale: float = 1.0,
    bias_after_mask: bool = False,
    precision: Any = None,
    out_dtype: DTypeLike,
    recognised: bool = True,
) -> jax.Array:
    """`(softmax(where(allowed, scale * query . key + bias, fill)) * keep * keep_scale) @ value`.

    Query, key, value and the result have one rank, the depth last, and the length at
    `length_axis`. The other axes are batch axes, on which key and value may be 1. `bias`, `mask`
    and `keep` are [*batch, queries, keys], and the lengths [*batch], with any axis 1 or full.
    Query i may see key j if the mask and the lengths allow it, and i - left <= j <= i + right for
    `window=(left, right)`. `keep_scale` needs `keep`. `bias_after_mask` adds the bias to `fill`
    too. Nothing is checked.
    """
    rows = jnp.broadcast_shapes(key.shape[:-1], value.shape[:-1])
    key, value = (jnp.broadcast_to(x, (*rows, x.shape[-1])) for x in (key, value))
    return _results(
        Arrays(query, key, value, bias, mask, keep, query_lengths, key_lengths),
        out_dtype,
        precision,
        recognised=recognised,
        length_axis=length_axis % query.ndim,
        scale=float(scale),
        fill=float(fill),
        window=window,
        keep_scale=float(keep_scale),
        bias_after_mask=bias_after_mask,
    )[0]


def _with_four_axes(name: str, x: jax.Array) -> jax.Array:
    if x.ndim > 4:
        raise ValueError(f"{name} has shape {x.shape}, but may have at most 4 axes")
    return jnp.expand_dims(x, range(4 - x.ndim))


def _check_factors(query: jax.Array, key: jax.Array, value: jax.Array) -> None:
    for name, x in ("query", query), ("value", value):
        if x.dtype != key.dtype:
            raise ValueError(f"{name} has type {x.dtype}, but must have the key's, {key.dtype}")
    batch, _, heads, depth = query.shape
    if (key.shape[0], key.shape[3]) != (batch, depth):
        raise ValueError(
            f"key has shape {key.shape}, but must have the batch and depth of query, {query.shape}"
        )
    if value.shape[:3] != key.shape[:3]:
        raise ValueError(
            f"value has shape {value.shape}, but must have the batch, length and heads of key, "
            f"{key.shape}"
        )
    if key.shape[2] == 0 or heads % key.shape[2]:
        raise ValueError(
            f"query has {heads} heads, which must be a multiple of the {key.shape[2]} heads of key"
        )


def _by_group(name: str, x: jax.Array, scores: Shape, key_heads: int) -> jax.Array:
    """A bias or mask as [batch, key heads, heads in a group, queries, keys]."""
    given, x = x.shape, _with_four_axes(name, x)
    if any(size not in (1, full) for size, full in zip(x.shape, scores, strict=True)):
        raise ValueError(
            f"{name} has shape {given}, but must broadcast to {scores}: the batch, heads, queries "
            "and keys"
        )
    batch, heads, *lengths = x.shape
    return x.reshape(batch, *((1, 1) if heads == 1 else (key_heads, heads // key_heads)), *lengths)


def _lengths(name: str, value: ArrayLike | None, batch: int) -> jax.Array | None:
    if value is None:
        return None
    lengths = arguments.array(name, value)
    if lengths.shape != (batch,) or lengths.dtype != np.int32:
        raise ValueError(
            f"{name} has shape {lengths.shape} and type {lengths.dtype}, but must be one int32 for "
            f"each of the {batch} examples"
        )
    return lengths[:, None, None]


def _window(size: Any, is_causal: bool) -> Window:
    if size is None:
        return None, 0 if is_causal else None
    sides = size if arguments.is_sequence(size) else (size, size)
    if len(sides) != 2:
        raise ValueError(f"local_window_size={size!r} must be one integer, or a left and a right")
    left, right = (arguments.integer("local_window_size", side) for side in sides)
    return left, min(right, 0) if is_causal else right


def _scaled(query: jax.Array, scale: Any) -> tuple[jax.Array, float]:
    """The query, and a static scale. A traced one goes into the query, without rounding it."""
    if scale is None and isinstance(query.shape[-1], int):
        return query, 1 / math.sqrt(max(query.shape[-1], 1))
    if scale is None:
        scale = lax.rsqrt(jnp.asarray(query.shape[-1], accumulator_type(query.dtype)))
    if arguments.real_array("scale", scale).ndim:
        raise TypeError(f"scale must be a number, not {scale!r}")
    if not isinstance(scale, jax.core.Tracer):
        return query, float(scale)
    real_type = accumulator_type(query.dtype)
    return query.astype(real_type) * jnp.asarray(scale, real_type), 1.0


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
) -> Any:
    """`softmax(scale * query @ key.T + bias) @ value` for each head, without storing the scores.

    The arguments are those of `jax.nn.dot_product_attention`, and so is the result.

    Args:
        query: `[batch, queries, heads, depth]`. All three arrays may lack the batch axis.
        key: `[batch, keys, key_heads, depth]`, where `key_heads` divides `heads`.
        value: Like `key`, but it may have a depth of its own.
        bias: Added to the scores. It broadcasts to `[batch, heads, queries, keys]`.
        mask: Booleans that broadcast likewise, and are true where a query may see a key.
        scale: The default is `1 / sqrt(depth)`.
        is_causal: Whether query `i` sees only the keys up to `i`.
        query_seq_lengths: One int32 for each example. Results past that length are 0.
        key_value_seq_lengths: One int32 for each example. Keys past that length are hidden.
        local_window_size: `(left, right)`, or one number for both. Query `i` sees the keys from
            `i - left` to `i + right`.
        implementation: "xla" and "cudnn" hand the call to `jax.nn`.
        return_residual: Whether to return each query's log-sum-exp too. It has no gradient.
    """
    if implementation is not None:
        stock: Any = jax.nn.dot_product_attention
        return stock(
            *(query, key, value, bias, mask),
            scale=scale,
            is_causal=is_causal,
            query_seq_lengths=query_seq_lengths,
            key_value_seq_lengths=key_value_seq_lengths,
            local_window_size=local_window_size,
            implementation=arguments.choice("implementation", implementation, ("xla", "cudnn")),
            return_residual=return_residual,
        )
    given = {"query": query, "key": key, "value": value}
    factors = [arguments.typed_array(name, x, FLOAT_TYPES) for name, x in given.items()]
    q, k, v = map(_with_four_axes, given, factors)
    _check_factors(q, k, v)
    (batch, queries, heads, depth), (keys, key_heads) = q.shape, k.shape[1:3]
    scores = batch, heads, queries, keys
    if bias is not None:
        bias = _by_group("bias", arguments.real_array("bias", bias), scores, key_heads)
    if mask is not None:
        if (mask := arguments.array("mask", mask)).dtype != np.bool_:
            raise ValueError(f"mask has type {mask.dtype}, but must be bool: numbers go in `bias`")
        mask = _by_group("mask", mask, scores, key_heads)
    q, scale = _scaled(q.reshape(batch, queries, key_heads, heads // key_heads, depth), scale)
    arrays = Arrays(
        *(q, jnp.expand_dims(k, 3), jnp.expand_dims(v, 3), bias, mask),
        query_lengths=_lengths("query_seq_lengths", query_seq_lengths, batch),
        key_lengths=_lengths("key_value_seq_lengths", key_value_seq_lengths, batch),
    )
    window = _window(local_window_size, arguments.flag("is_causal", is_causal))
    geometry = {"length_axis": 1, "scale": scale, "fill": _JAX_FILL, "window": window}
    output, statistics = _results(arrays, k.dtype, None, recognised=False, **geometry)
    if arrays.query_lengths is not None:
        positions = jnp.arange(queries).reshape(1, -1, 1, 1, 1)
        output *= (positions < arrays.query_lengths[..., None, None]).astype(output.dtype)
    rows = factors[0].shape[:-1]
    output = output.reshape(*rows, v.shape[-1])
    if not arguments.flag("return_residual", return_residual):
        return output
    largest, total = jnp.unstack(statistics, axis=-1)
    residual = jnp.where(jnp.isinf(largest), largest, largest + jnp.log(total))
    return output, residual.reshape(rows).astype(k.dtype)
