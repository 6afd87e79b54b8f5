"""Rounding, imitated in float64, to learn how far a right result may lie from the true one.

The definition of a program runs in float64, and noise is added wherever the real program rounds, in
both directions of differentiation. A value that needs no rounding, such as zero or a small integer,
gets none. So a kink or a tie that rounding could decide either way is decided both ways, and one
that is exact, such as `relu` on a black background, is not.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.harness import BF16, F32

# The relative error of one operation. In f32 that includes the many roundings of a sum.
_UNITS = {F32: 2.0**-22, BF16: 2.0**-9}

# The noise is so many times the real rounding, so that it reaches every kink which that can reach.
_EXAGGERATION = {F32: 32, BF16: 4}


def exaggeration(dtypes):
    """For a program that computes in these types."""
    return min(map(_EXAGGERATION.get, dtypes))


@dataclasses.dataclass(frozen=True)
class Site:
    """A place where a program rounds."""

    number: int
    dtype: np.dtype
    cancels: bool  # Its error goes by the array's typical size, even in an element near zero.
    approximates: bool  # No result but zero is exact.
    terms: int = 1  # Of the sum that its cotangent is part of, if each addition rounds to `dtype`.


def _is_short(x, dtype):
    """Whether a value has so few bits that it is exact, and so are sums of its products."""
    steps = x * 256
    fits = lax.reduce_precision(x, 8, jnp.finfo(dtype).nmant) == x
    return fits & (steps == jnp.floor(steps)) & (abs(x) <= 256)


def _noisy(site, x, noise):
    """`noise` holds the amplitude, in units, and a fraction that selects the pattern."""
    amplitude, pattern = noise
    index = lax.iota(x.dtype, x.size).reshape(x.shape) + site.number
    turns = index * index * pattern
    uniform = 2 * (turns - jnp.floor(turns)) - 1
    size = abs(x) + (jnp.sqrt(jnp.mean(x * x)) if site.cancels else 0)
    exact = x == 0 if site.approximates else _is_short(x, site.dtype)
    return jnp.where(exact, x, x + amplitude * _UNITS[site.dtype] * uniform * size)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def disturbed(site, x, noise):
    """`x` with noise. Its cotangent, which is often a sum, gets noise of its own."""
    return _noisy(site, x, noise)


def _backward(site, noise, cotangent):
    own = Site(site.number + 1, site.dtype, True, site.approximates or site.terms > 1)
    growth = max(np.sqrt(site.terms) / 2, 1)
    return _noisy(own, cotangent, (noise[0] * growth, noise[1])), None


disturbed.defvjp(lambda site, x, noise: (_noisy(site, x, noise), noise), _backward)


def deviations(definition, factor, pairs=4):
    """The true results, and two lists of samples of how a right program may deviate from them.

    `definition(noise)` gives a flat list of arrays. Each pattern of noise runs with both signs. The
    difference of the two is the smooth effect of rounding, which shrinks back to its real size. In
    their sum that effect cancels, and the jumps at kinks and ties remain, which do not shrink.
    """
    true = definition(np.zeros(2))
    smooth, jumps = [], []
    for pattern in np.random.default_rng(0).uniform(0.1, 0.9, pairs):
        up, down = (definition(np.array([sign * factor, pattern])) for sign in (1, -1))
        smooth.append([(a - b) / (2 * factor) for a, b in zip(up, down, strict=True)])
        jumps.append([(a - x) + (b - x) for a, b, x in zip(up, down, true, strict=True)])
    return true, smooth, jumps
