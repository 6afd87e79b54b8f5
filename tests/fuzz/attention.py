"""Random attention with every option, in both passes, against float64."""

import functools
import math
import random

import jax
import numpy as np

from jax_xpu_dnn.api.attention import attend
from tests import attention_oracle
from tests.fuzz import geometries
from tests.fuzz.estimates import SPREAD, Estimate, finite, underflow, unit
from tests.fuzz.suites import Suite
from tests.harness import BF16, F16, F32

_MOST_SCORES = 100_000
_LOW = -np.inf, float(np.finfo(F32).min), -1e9

# Relative errors in f32. A weight has the absolute error of its score. That of a sum goes by the
# sizes of its terms.
_WEIGHT_ERROR, _SUM_ERROR = 3e-6, 2e-7


class _Case:
    def __init__(self, seed):
        self._rng, self._generator = rng, _ = random.Random(seed), np.random.default_rng(seed)
        limits = *[5] * rng.randrange(4), rng.choice([3, 60, 400]), rng.choice([70, 1300])
        while math.prod(scores := [geometries.size(rng, top) for top in limits]) > _MOST_SCORES:
            pass
        self._scores, (*batch, queries, keys) = scores, scores
        depth, value_depth = (geometries.size(rng, rng.choice([9, 140])) for _ in range(2))
        axis, key_batch = rng.randint(0, len(batch)), self._with_ones(batch, 0.3)
        self.dtype = rng.choice([F32, F32, BF16, BF16, F16])

        def array(batch, length, depth):
            return self._numbers((*batch[:axis], length, *batch[axis:], depth)).astype(self.dtype)

        self.cotangent = array(batch, queries, value_depth)
        self._inputs = [array(batch, queries, depth)]
        self._inputs += [array(key_batch, keys, each) for each in (depth, value_depth)]
        if rng.random() < 0.15:
            spoiled = rng.choice(self._inputs)
            spoiled.flat[rng.randrange(spoiled.size)] = np.nan
        self.options = {"length_axis": axis, "scale": rng.choice([1, 1, -2]) / math.sqrt(depth)}
        self._add_masks()
        if rng.random() < 0.4:
            self._add_bias()
        self.arrays = self._inputs, self.cotangent

    def _with_ones(self, shape, share):
        return [1 if self._rng.random() < share else size for size in shape]

    def _numbers(self, shape):
        """With zeros, ties or a mean."""
        x = self._generator.standard_normal(shape, F32)
        return self._rng.choice([x, x, x, np.maximum(x, 0), x.round(), x / 2 + 1])

    def _flags(self):
        """A band, a padding or neither, perhaps with holes."""
        rng, batch = self._rng, self._with_ones(self._scores[:-2], 0.5)
        queries, keys = self._with_ones(self._scores[-2:], 0.15)
        i, j = np.ogrid[:queries, :keys]
        ends = self._generator.integers(0, keys + 1, (*batch, 1, 1))
        shaped = rng.choice([j <= i, abs(j - i) <= ends, j < ends, True])
        return shaped & (self._generator.random((*batch, queries, keys)) < rng.choice([1, 0.9]))

    def _add_masks(self):
        rng, options = self._rng, self.options
        options["fill"] = rng.choice([*_LOW, *_LOW, -1e4, -4.0])
        options["window"] = tuple(rng.choice([None, None, 0, rng.randint(-3, 99)]) for _ in "lr")
        if rng.random() < 0.5:
            options["mask"] = self._flags()
        if rng.random() < 0.2:
            options |= {"keep": self._flags(), "keep_scale": 1.25}
        for name, most in zip(("query_lengths", "key_lengths"), self._scores[-2:], strict=True):
            if rng.random() < 0.2:
                shape = self._with_ones(self._scores[:-2], 0.5)
                options[name] = self._generator.integers(0, most + 2, shape, np.int32)

    def _add_bias(self):
        # A finite number that swamps the scores does so in f32 otherwise than in float64.
        rng, allowed = self._rng, self._flags()
        bias = np.where(allowed, self._numbers(allowed.shape) * rng.choice([0, 1]), -np.inf)
        self._inputs.append(bias.astype(rng.choice([F32, self.dtype])))
        self.options["bias_after_mask"] = (
            self.options["fill"] in (-np.inf, -4) and rng.random() < 0.5
        )

    def __str__(self):
        options = {k: x.shape if isinstance(x, np.ndarray) else x for k, x in self.options.items()}
        arrays = ", ".join(f"{x.dtype}{list(x.shape)}" for x in self._inputs)
        return f"attention of {arrays}, {options}"

    def run(self, arrays, cotangent):
        def function(query, key, value, bias=None):
            return attend(query, key, value, bias=bias, out_dtype=self.dtype, **self.options)

        output, pullback = jax.vjp(function, *arrays)
        return output, *pullback(cotangent)

    def estimates(self, _):
        return self._estimates

    @functools.cached_property
    def _estimates(self):
        terms = attention_oracle.Attention(*self._inputs, **self.options)
        values = terms.outward(terms.output), *terms.pullback(self.cotangent)
        error = unit(self.dtype) + _WEIGHT_ERROR
        radii = _radii(terms, terms.inward(self.cotangent), error, underflow(self.dtype))
        # Weights that are equal round the same way, so their errors add up to a share of the value.
        return [
            Estimate(x, radius + error * abs(finite(x)))
            for x, radius in zip(values, radii, strict=True)
        ]


def _radii(terms, dy, error, smallest):
    """For each result, how far the errors of its terms reach, even where the terms cancel.

    The weights, the output and the gradient of the scores each have that relative `error`, and an
    absolute one of `smallest`. Independent errors add as squares, and those of a row's mean do not.
    """
    dweights, dscores = map(finite, terms.inner_gradients(dy))
    q, k, v, weights, output = map(finite, (terms.q, terms.k, terms.v, terms.weights, terms.output))
    of_weights = (error * weights * terms.keep + smallest) ** 2
    of_output = of_weights @ v**2

    # Each score's gradient subtracts the row's mean, which the kernels find as `dy . output`.
    sums = _SUM_ERROR * weights * terms.keep * (abs(dy) @ abs(v).mT)
    of_mean = (
        ((error * weights * dweights) ** 2).sum(-1, keepdims=True)
        + (((error * output) ** 2 + smallest**2) * dy**2).sum(-1, keepdims=True)
        + sums.sum(-1, keepdims=True) ** 2
    )
    own = (error * abs(dscores) + sums + smallest) ** 2
    of_scores = own + weights**2 * of_mean
    factors = terms.scale * terms.allowed
    squares = terms.as_inputs(
        (factors**2 * own) @ k**2 + of_mean * ((factors * weights) @ k) ** 2,
        (factors**2 * of_scores).mT @ q**2,
        of_weights.mT @ dy**2,
        of_scores + _shared_along_keys(terms) * weights * of_mean,
    )
    return [SPREAD * np.sqrt(x) for x in (terms.outward(of_output), *squares)]


def _shared_along_keys(terms):
    """The gradient of such a bias adds up a whole row, and so has the whole error of its mean."""
    return terms.bias is not None and terms.bias.shape[-1] == 1


SUITE = Suite("attention", _Case, CASES_PER_TASK=12)
