"""The dropout mask in plain JAX: Philox4x32-10 (Salmon et al., SC 2011) on an element's index."""

from __future__ import annotations

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_MULTIPLIERS = (np.uint32(0xD2511F53), np.uint32(0xCD9E8D57))
_KEY_STEPS = (np.uint32(0x9E3779B9), np.uint32(0xBB67AE85))
_WORD = 2**32


def _multiply_high(x: jax.Array, factor: jax.typing.ArrayLike) -> jax.Array:
    return lax.mulhi(x, jnp.asarray(factor, jnp.uint32))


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


def keep_mask(
    shape: Sequence[int],
    strides: Sequence[int],
    rate: jax.Array,
    key: Sequence[jax.Array],
    offset: Sequence[jax.Array],
) -> jax.Array:
    """Which elements dropout keeps.

    An element's index is `offset`, given as its low and high word, plus its coordinates on the last
    `len(strides)` axes times `strides`. The words are kept apart because JAX may lack 64-bit types.
    """
    low, high = offset
    for axis, stride in enumerate(strides, len(shape) - len(strides)):
        coordinate = lax.broadcasted_iota(jnp.uint32, tuple(shape), axis)
        stride_high, stride_low = (jnp.asarray(word, jnp.uint32) for word in divmod(stride, _WORD))
        term = coordinate * stride_low
        low = low + term
        high = high + coordinate * stride_high + _multiply_high(coordinate, stride_low)
        high = high + (low < term).astype(jnp.uint32)
    zero = jnp.zeros_like(low)
    words = philox(((low >> 2) | (high << 30), high >> 2, zero, zero), key)
    odd = (low & 1) == 1
    bits = jnp.where(
        (low & 2) == 2, jnp.where(odd, words[3], words[2]), jnp.where(odd, words[1], words[0])
    )
    rate = rate.astype(jnp.float32)
    threshold = (jnp.where((rate > 0) & (rate < 1), rate, 0) * float(_WORD)).astype(jnp.uint32)
    return jnp.broadcast_to((bits >= threshold) & (rate < 1), tuple(shape))
