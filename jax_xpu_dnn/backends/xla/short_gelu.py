"""The exact GELU and its gradient, for results in 16 bits, in half the arithmetic of XLA's `erfc`.

On a GPU that arithmetic takes longer than reading and writing the arrays. The tail of the normal
distribution is `exp(-t**2 / 2)` times a smooth function, which here is a polynomial in
`1 / (3.25 + t)`. Its relative error is 5e-6 at any t: a hundredth of a rounding to f16.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

_OFFSET = 3.25
# A minimax fit on 0 <= t <= 15, past which the tail is 0 in f32. From the first power to the sixth.
_COEFFICIENTS = (0.3997018334, 1.256013798, 4.664125723, 0.9168363576, 68.50644602, -88.28689135)


def _distribution(x: jax.Array, unit: float) -> tuple[jax.Array, jax.Array]:
    """The probability of a normal value below x, and `exp(-x**2 / 2)`.

    `unit` is a power of two that changes no result. Each pass has its own, or XLA would find what
    they have in common, and store that between them instead of computing it again.
    """
    z = x * unit
    bell, u = jnp.exp(z * (-0.5 / unit**2) * z), 1 / (_OFFSET * unit + abs(z))
    tail = u * (_COEFFICIENTS[-1] * unit ** len(_COEFFICIENTS))
    for power, coefficient in reversed([*enumerate(_COEFFICIENTS[:-1], 1)]):
        tail = u * (tail + coefficient * unit**power)
    return jnp.where(z < 0, bell * tail, 1 - bell * tail), bell


def _gelu(x: jax.Array) -> jax.Array:
    return x * _distribution(x, 1)[0]


def _gradient(dy: jax.Array, x: jax.Array) -> jax.Array:
    below, bell = _distribution(x, 0.5)
    return dy * (below + x * bell * (1 / math.sqrt(2 * math.pi)))


FORMULAS: dict[str, Callable[..., jax.Array]] = {"gelu_erf": _gelu, "gelu_erf_gradient": _gradient}
