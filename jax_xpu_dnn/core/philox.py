"""The dropout mask in plain JAX: Philox4x32-10 (Salmon et al., SC 2011) on an element's index."""

from __future__ import annotations

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jax_xpu_dnn.core.storing import stored

_MULTIPLIERS = (np.uint32(0xD2511F53), np.uint32(0xCD9E8D57))
_KEY_STEPS = (np.uint32(0x9E3779B9), np.uint32(0xBB67AE85))
_WORD = 2**32


def _high_word(x: jax.Array, factor: jax.Array) -> jax.Array:
    with jax.enable_x64(True):
        return ((x.astype(jnp.uint64) * factor.astype(jnp.uint64)) >> 32).astype(jnp.uint32)


# `lax.mulhi` fails in multi-device programs on jax 0.10. This primitive keeps the 64-bit product
# away from transformations, which would narrow it.
_MULTIPLY_HIGH = Primitive("multiply_high")
_MULTIPLY_HIGH.def_impl(_high_word)
_MULTIPLY_HIGH.def_abstract_eval(lambda x, factor: x)
batching.primitive_batchers[_MULTIPLY_HIGH] = lambda args, axes: (_multiply_high(*args), axes[0])
mlir.register_lowering(_MULTIPLY_HIGH, mlir.lower_fun(_high_word, multiple_results=False))


def _multiply_high(x: jax.Array, factor: jax.typing.ArrayLike) -> jax.Array:
    """The high word of each product with a scalar that `vmap` does not map."""
    result: jax.Array = _MULTIPLY_HIGH.bind(x, jnp.asarray(factor, jnp.uint32))
    return result


def philox(counter: Sequence[jax.Array], key: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
    """Four random words from four counter words and two key words, elementwise."""
    c0, c1, c2, c3 = counter
    k0, k1 = key
    for _ in range(10):
        c0, c1, c2, c3 = (
            _multiply_high(c2, _MULTIPLIERS[1]) ^ c1 ^ k0,
            c2 * _MULTIPLIERS[1],
            _multiply_high(c0, _MULTIPLIERS[0]) ^ c3 ^ k1,
            c0 * _MULTIPLIERS[0],
        )
        k0, k1 = k0 + _KEY_STEPS[0], k1 + _KEY_STEPS[1]
    return c0, c1, c2, c3


def row_major_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def advance(index: Sequence[jax.Array], coordinate: jax.Array, stride: int) -> list[jax.Array]:
    """`index + coordinate * stride`. Indices are a low and a high word, as JAX may lack 64 bits."""
    # JAX evaluates symbolic sizes in 32 bits.
    words = (0, stride) if jax.export.is_symbolic_dim(stride) else divmod(stride, _WORD)
    stride_high, stride_low = (jnp.asarray(word, jnp.uint32) for word in words)
    term = coordinate * stride_low
    low = index[0] + term
    carry = _multiply_high(coordinate, stride_low) + (low < term).astype(jnp.uint32)
    return [low, index[1] + coordinate * stride_high + carry]


def _kept_bits(
    shape: Sequence[int],
    strides: Sequence[int],
    rate: jax.Array,
    key: Sequence[jax.Array],
    index: Sequence[jax.Array],
) -> tuple[jax.Array, jax.Array]:
    """For each element, a bit for each of the four that share its counter; and its own place."""
    for axis, stride in enumerate(strides, len(shape) - len(strides)):
        sizes = [size if i == axis else 1 for i, size in enumerate(shape)]
        index = advance(index, lax.broadcasted_iota(jnp.uint32, sizes, axis), stride)
    low, high = index
    zero = jnp.zeros_like(low)
    words = philox(((low >> 2) | (high << 30), high >> 2, zero, zero), key)
    rate = rate.astype(jnp.float32)
    threshold = (jnp.where((rate > 0) & (rate < 1), rate, 0) * float(_WORD)).astype(jnp.uint32)
    bits = sum(((word >= threshold).astype(jnp.uint32) << i for i, word in enumerate(words)), zero)
    return jnp.broadcast_to(jnp.where(rate < 1, bits, 0), shape), low & 3


def keep_mask(
    shape: Sequence[int],
    strides: Sequence[int],
    rate: jax.Array,
    key: Sequence[jax.Array],
    offset: Sequence[jax.Array],
) -> jax.Array:
    """Which elements dropout keeps.

    An element's index is `offset` plus its coordinates on the last `len(strides)` axes times
    `strides`. `offset` is where this array starts in a whole that is cut into parts of its shape.
    """
    unaligned = [axis for axis in range(-len(strides), 0) if strides[axis] % 4 != 0]
    if len(unaligned) != 1 or strides[unaligned[0]] != 1 or shape[unaligned[0]] % 4 != 0:
        bits, place = _kept_bits(shape, strides, rate, key, offset)
        return (bits >> place) & 1 == 1

    # Four neighbours on this axis share a counter, so a quarter of the work is enough.
    (axis,) = unaligned
    quarter, steps = list(shape), list(strides)
    quarter[axis], steps[axis] = shape[axis] // 4, 4
    bits, _ = _kept_bits(quarter, steps, rate, key, offset)
    place = lax.broadcasted_iota(jnp.uint32, tuple(shape), axis % len(shape)) & 3
    return (jnp.repeat(stored(bits), 4, axis) >> place) & 1 == 1
