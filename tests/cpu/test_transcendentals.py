"""The error of our kernels' f32 functions over their whole range, as docs/api.md states it."""

import numpy as np
import pytest

import jax_xpu_dnn as xdnn
from tests import oracle
from tests.harness import F32, through_epilogue

EPSILON = 2.0**-23
TINY = 1e-28  # Below this, a subnormal factor that is flushed to zero may show.

# The error is at most `bound * EPSILON * max(|exact value|, floor)`.
BOUNDS = {
    "exp": (4, TINY),
    "log": (4, TINY),
    "sqrt": (1, TINY),
    "tanh": (4, TINY),
    "sigmoid": (4, TINY),
    "softplus": (4, TINY),
    "elu": (4, TINY),
    "silu": (4, TINY),
    "swish": (4, TINY),
    "mish": (5, TINY),
    "gelu": (4, 1),
    "gelu_erf": (4, 1),
}


def whole_range():
    """Every exponent of normal numbers in both signs, and densely where the functions bend."""
    magnitudes = np.arange(0x00800000, 0x7F800000, 40_009, dtype=np.uint32).view(F32)
    dense = (
        np.linspace(-110, 110, 50_001),
        np.linspace(-6, 6, 50_001),
        1 + np.linspace(-1e-3, 1e-3, 2001),
    )
    return np.concatenate([magnitudes, -magnitudes, *dense]).astype(F32)


def errors(y, exact, floor):
    """In epsilons. Where the exact value is NaN or overflows, the result must match instead."""
    with np.errstate(over="ignore"):
        rounded = exact.astype(F32)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(y[~finite], rounded[~finite])
    result = np.zeros_like(exact)
    result[finite] = abs(y[finite] - exact[finite]) / np.maximum(abs(exact[finite]), floor)
    return result / EPSILON


@pytest.mark.parametrize("name", BOUNDS)
def test_error_over_the_whole_range(native, name):
    v, (bound, floor) = whole_range(), BOUNDS[name]
    exact = oracle.eltwise(name, v)
    for label, y in native.results(lambda v: through_epilogue(v, name), v).items():
        error = errors(y, exact, floor)
        assert error.max() <= bound, f"at {v[error.argmax()]!r} on {label}"


@pytest.mark.parametrize("beta", [-3, -0.5, 0, 1, 1.7, 2, 3, 11])
def test_error_of_pow_grows_only_with_the_results_logarithm(native, beta):
    v, beta = whole_range(), np.float32(beta)
    exact = oracle.eltwise("pow", v, 1, beta)
    with np.errstate(all="ignore"):
        bound = 4 + 2 * np.nan_to_num(abs(np.log(abs(exact))), posinf=100)
    results = native.results(
        lambda v, beta: through_epilogue(v, xdnn.Eltwise("pow", 1, beta)), v, beta
    )
    for label, y in results.items():
        excess = errors(y, exact, TINY) / bound
        assert excess.max() <= 1, f"at {v[excess.argmax()]!r} on {label}"
