"""Random matmuls by quantized weights, against float64: through `matmul`, and in cells."""

import random

import jax
import jax.numpy as jnp
import numpy as np

import jax_xpu_dnn as xdnn
from tests import harness
from tests.fuzz import geometries
from tests.fuzz.estimates import Estimate, finite
from tests.fuzz.suites import Suite
from tests.harness import BF16, F16, F32, I8, U8
from tests.quantization import group_oracle

_RELATIVE = 2e-6
# A GPU's quotient is off by up to two units in the last place, so near ties may round either way.
_DIVISION = 0 if jax.default_backend() == "cpu" else 2.0**-22


def _side(rng):
    return geometries.size(rng, 40) * rng.choice([1, 2, 16, 32])


def _blocks(rng, size):
    return size // rng.choice([n for n in (1, 3, 16, 32, 128, size) if size % n == 0])


class _Case:
    def __init__(self, seed):
        rng = random.Random(seed)
        rows, depth, self._columns = (
            geometries.size(rng, rng.choice([9, 200])),
            *map(_side, [rng] * 2),
        )
        x = harness.random((rows, depth), rng.choice([F32, F32, BF16, F16]), seed)
        x = rng.choice([x, x.round(), np.maximum(x, 0), np.ones_like(x)]).astype(x.dtype)
        x[rng.randrange(rows), rng.randrange(depth)] = rng.choice([0, 0, 1000, np.nan])
        self._in_cells, self._transposed = rng.random() < 0.4, rng.random() < 0.5
        if self._in_cells:
            values, scales = group_oracle.stack(1, depth, self._columns, rng.choice([4, 8]))
            self.arrays = x, values, scales
            doubt = abs(group_oracle.rounded(x, _DIVISION) - group_oracle.rounded(x, -_DIVISION))
            x, w = group_oracle.rounded(x), group_oracle.decoded(values[0], scales[0])
        else:
            shape = (self._columns, depth) if self._transposed else (depth, self._columns)
            dtype = rng.choice([I8, U8, jnp.int4, jnp.uint4])
            blocks = [tuple(_blocks(rng, size) for size in shape) for _ in range(2)]
            quantized = group_oracle.weights(shape, dtype, *blocks, rng.choice([F32, BF16, F16]))
            self.arrays = x, quantized
            x, w = map(group_oracle.real, self.arrays)
            w, doubt = w.T if self._transposed else w, 0
        w = w[:, : self._columns]
        self._estimate = Estimate(x @ w, (_RELATIVE * abs(finite(x)) + finite(doubt)) @ abs(w))

    def __str__(self):
        arrays = ", ".join(f"{x.dtype}{list(x.shape)}" for x in jax.tree.leaves(self.arrays))
        return f"{'matmul in cells' if self._in_cells else 'matmul'} of {arrays}"

    def estimates(self, _):
        return [self._estimate]

    def run(self, x, *weights):
        if self._in_cells:
            with harness.without_tf32():
                return group_oracle.multiply(x, *weights, 0, self._columns)
        return xdnn.matmul(x, *weights, transpose_b=self._transposed, out_dtype=F32)


SUITE = Suite("groups", _Case, CASES_PER_TASK=20)
