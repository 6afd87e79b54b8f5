"""The arrays of a case, by name, and how to draw more of each for `vmap`."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np

import jax_xpu_dnn as xdnn
from tests import oracle
from tests.fuzz.estimates import Estimate
from tests.fuzz.operations import View
from tests.harness import BF16, F16, F32, I8, U8


def is_float(dtype):
    return jnp.issubdtype(dtype, jnp.floating)


class Leaves:
    """With `coarse`, floats are small multiples of a power of two: sums are exact, ties common."""

    def __init__(self, rng, *, coarse):
        self.rng, self.coarse = rng, coarse
        self.generator = np.random.default_rng(rng.getrandbits(64))
        self.arrays, self.makers = {}, {}

    def add(self, name, make):
        self.makers[name] = make
        self.arrays[name] = np.asarray(make())
        return name

    def stack(self, name, count, axis):
        """Turns a leaf into `count` of its kind."""
        make = self.makers[name]
        self.add(name, lambda: np.stack([make() for _ in range(count)], axis))

    def numbers(self, name, shape, dtype, scale=1.0, *, spoiled=False):
        """Floats of about `scale`, with a few NaN and infinities if `spoiled`; or any integers."""
        extremes = self.rng.random() < 0.15

        def make():
            if not is_float(dtype):
                low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
                values = self.generator.integers(low, high, shape, dtype, endpoint=True)
                return np.where(values % 8, high, low).astype(dtype) if extremes else values
            values = self.generator.standard_normal(shape, F32 if self.coarse else float)
            values = np.array(scale * (np.round(2 * values) / 2 if self.coarse else values))
            for _ in range(self.rng.randint(1, 3) if spoiled and values.size else 0):
                place = self.rng.choice([0, -1, self.rng.randrange(values.size)])
                values.flat[place] = self.rng.choice([np.nan, np.inf, -np.inf])
            return values.astype(dtype)

        return self.add(name, make)

    def one_of(self, name, choices, shape=(), dtype=F32):
        return self.add(name, lambda: self.generator.choice(choices, shape).astype(dtype))

    def scales(self, name, shape, typical):
        factors = [0.5, 1, 2] if self.coarse else self.generator.uniform(0.5, 2, 64)
        dtype = self.rng.choice([F32] * 6 + [BF16])
        return self.one_of(name, np.multiply(factors, typical), shape, dtype)

    def zero_points(self, name, shape, dtype):
        middle = 128 * (dtype == U8)
        choices = self.rng.choice([[0], range(middle - 20, middle + 20), range(-255, 256)])
        return self.one_of(name, choices, shape, np.int32)

    def blocks(self, sizes):
        """A shape that divides `sizes`: mostly all of an axis or none of it."""

        def count(size):
            divisors = [n for n in range(1, min(size, 9)) if size % n == 0] or [1]
            return self.rng.choice([1] * 5 + [max(size, 1)] * 5 + [self.rng.choice(divisors)])

        return tuple(map(count, sizes)) if self.rng.random() < 0.7 else ()

    def operand(self, name, shape, dtype, scale=1.0, *, sums=None, spoiled=False):
        """With `sums`, whose sizes its parameters divide, a `Quantized` one."""
        self.numbers(name, shape, dtype, scale, spoiled=spoiled)
        if sums is None:
            return Operand(name)
        return Operand(
            name,
            self.scales(f"{name}.scale", self.blocks(sums), scale / 64),
            self.zero_points(f"{name}.zero_point", self.blocks(sums), dtype),
        )

    def broadcast_operand(self, name, result, *, may_quantize):
        shape = self.rng.choice(
            [result, result[-1:], (), tuple(self.rng.choice([1, n]) for n in result)]
        )
        dtype = self.rng.choice([F32] * 5 + [BF16, F16] + [I8, U8] * may_quantize)
        quantized = not is_float(dtype) and self.rng.random() < 0.7
        return self.operand(name, shape, dtype, sums=shape if quantized else None)


def power_of_two(x):
    return 2.0 ** round(math.log2(x))


def spread(shape, to):
    """The view that repeats each entry over its block of an array of shape `to`."""

    def arrange(index):
        index = index.reshape((1,) * (len(to) - index.ndim) + index.shape)
        for axis, size in enumerate(to):
            if index.shape[axis] not in (1, size):
                index = index.repeat(size // index.shape[axis], axis)
        return np.broadcast_to(index, to)

    return View(shape, arrange)


@dataclasses.dataclass(frozen=True)
class Operand:
    """The names of an array, or of the parts of a `Quantized`."""

    values: str
    scale: str | None = None
    zero_point: str | None = None

    @property
    def real_part(self):
        """The leaf in which the operand is linear."""
        return self.scale or self.values

    def build(self, arrays):
        if self.scale is None:
            return arrays[self.values]
        return xdnn.Quantized(arrays[self.values], arrays[self.scale], arrays[self.zero_point])

    def coefficients(self, arrays):
        """What multiplies `real_part`, and the view that spreads that over the operand."""
        values = arrays[self.values]
        view = spread(arrays[self.real_part].shape, values.shape)
        if self.scale is None:
            return 1.0, view
        zero_point = arrays[self.zero_point]
        return oracle.real(values) - spread(zero_point.shape, values.shape).gather(zero_point), view

    def real(self, arrays, part=None):
        """The real values; with `part` in place of `real_part`, a tangent."""
        part = oracle.real(arrays[self.real_part] if part is None else part)
        if self.scale is None:
            return Estimate(part)
        coefficients, view = self.coefficients(arrays)
        return Estimate(coefficients * view.gather(part))
