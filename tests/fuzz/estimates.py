"""Float64 values that carry a bound on how far a correct computation may lie from them.

Each rounding that the semantics allow widens the bound, and nothing else does. So sums of small
integers must be exact, and only an element that lies at a step or a kink may fall on either side.
"""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np

from tests import oracle

# Independent roundings add as squares. A uniform one has a deviation of its bound over sqrt(3), so
# this many times the root is seven deviations; and for up to 16 terms it is the worst case.
SPREAD = 4


@dataclasses.dataclass
class Estimate:
    """`value`, give or take `radius`. Where the radius is infinite, anything is right."""

    value: np.ndarray
    radius: np.ndarray | float = 0.0

    def __post_init__(self):
        self.value = oracle.real(self.value)

    def __add__(self, other):
        return through(np.add, self, other)

    def __mul__(self, other):
        return through(np.multiply, self, other)

    def widened(self, radius):
        return Estimate(self.value, self.radius + finite(radius))

    def rounded(self, dtype):
        """After one rounding, which leaves a known value alone if the type holds it."""
        limits, size = jnp.finfo(dtype), finite(np.abs(self.value))
        # A value that needs all of float64 has been rounded here already.
        held = self.value.astype(np.float32 if dtype == np.float64 else dtype)
        exact = (self.radius == 0) & (oracle.real(held) == self.value)
        error = np.where(exact, 0, unit(dtype) * (size + self.radius) + underflow(dtype))
        return Estimate(self.value, np.where(size > limits.max / 2, np.inf, self.radius + error))


def unit(dtype):
    """The largest relative error of one rounding, which in float64 the oracle makes too."""
    return float(jnp.finfo(dtype).eps) / (1 if dtype == np.float64 else 2)


def underflow(dtype):
    """Subnormal numbers may count as zero, but for those of f16, which are normal in f32."""
    return 2.0**-25 if dtype == np.float16 else 1e-28


def finite(x):
    return np.where(np.isfinite(x), x, 0)


def _same(a, b):
    return (a == b) | (np.isnan(a) & np.isnan(b))


def through(function, *arguments):
    """An elementwise function that, within the radii, has its extremes at the ends or centre."""
    values = [argument.value for argument in arguments]
    value, radius = oracle.real(function(*values)), 0.0
    for i, argument in enumerate(arguments):
        if not np.any(argument.radius):
            continue
        low, high = (
            oracle.real(function(*values[:i], values[i] + shift, *values[i + 1 :]))
            for shift in (-argument.radius, argument.radius)
        )
        moved = np.maximum(*(np.where(_same(x, value), 0, abs(x - value)) for x in (low, high)))
        radius = radius + np.where(np.isnan(moved) | np.isinf(argument.radius), np.inf, moved)
    return Estimate(value, radius)


def summed(add_up, terms, count, noise):
    """The estimate of sums of `count` terms each, of random signs.

    `add_up(x, power)` sums `x` times its weights to that power. `noise` is the error of an addition
    relative to its result, and the partial sums grow with the root of the count.
    """
    error = SPREAD * terms.radius + noise * (12 + 5 * math.sqrt(count)) * finite(abs(terms.value))
    radius = np.sqrt(add_up(error**2, 2))
    return Estimate(add_up(terms.value, 1), np.where(np.isnan(radius), np.inf, radius))


def _converted(value, dtype):
    if jnp.issubdtype(dtype, jnp.floating):
        return oracle.real(value.astype(dtype))
    return oracle.requantize(value, 1, 0, dtype)


def disagreement(actual, estimate, dtype):
    """Describes how `actual` is not the estimate rounded once to `dtype`, unless it is."""
    if (actual.shape, actual.dtype) != (estimate.value.shape, dtype):
        return f"is {actual.dtype}{actual.shape}, not {dtype}{estimate.value.shape}"
    value, radius = np.broadcast_arrays(estimate.value, estimate.radius)
    low, high = _converted(value - radius, dtype), _converted(value + radius, dtype)
    actual = oracle.real(actual)
    wrong = ~(((low <= actual) & (actual <= high)) | _same(actual, low) | np.isinf(radius))
    if not wrong.any():
        return None
    first = tuple(map(int, np.argwhere(wrong)[0]))
    return (
        f"has {wrong.sum()} wrong values of {wrong.size}: at {first} it is {actual[first]}, "
        f"not {value[first]} +- {radius[first]:.3g}"
    )
