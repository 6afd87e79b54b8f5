"""Our CPU kernels flush subnormal numbers, or keep them, as XLA does."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_xpu_dnn as xdnn
from jax_xpu_dnn.core import epilogue
from tests import oracle
from tests.cases import Case, three_passes
from tests.harness import BF16, F16, F32, F64, through_epilogue

pytestmark = pytest.mark.cpu_kernels(
    "the others keep their device's own mode for subnormal numbers"
)

SMALLEST, SMALLEST_NORMAL = 2.0**-149, 2.0**-126
TINY = np.array([SMALLEST, 3 * SMALLEST, 1e-42, 1e-40, 1.1e-38], F32)


@pytest.fixture(params=[True, False], ids=["flushed", "kept"])
def flushes(request):
    option = "jax_cpu_flush_subnormals"
    with contextlib.ExitStack() as stack:
        if not request.param:
            if option not in jax.config.values:
                pytest.skip(f"this JAX has no {option}")
            jax.config.update(option, False)
            stack.callback(jax.config.update, option, True)
        yield request.param


def assert_like(actual, expected, label, flushes):
    """A flushing unit may pass a subnormal number on unchanged, or as zero."""
    unit = SMALLEST_NORMAL if flushes else SMALLEST
    actual, expected = (np.asarray(x).astype(F64) for x in (actual, expected))
    np.testing.assert_allclose(actual, expected, 2e-5, unit, err_msg=label)


def test_functions(native, flushes):
    v = np.concatenate([TINY, -TINY, np.array([0, 1e-20], F32)])
    ops = [(name,) for name in (*epilogue.UNARY, "elu", "leaky_relu")]
    ops += [("pow", 1.0, power) for power in (-0.5, 0.25, 1.9375)]

    def chains(v):
        return [through_epilogue(v, xdnn.Eltwise(*op)) for op in ops]

    assert np.asarray(jnp.multiply(TINY, 2.0**100)).any() != flushes
    seen = np.where(flushes & (abs(v) < SMALLEST_NORMAL), 0, v)
    for label, results in native.results(chains, v).items():
        for (name, *parameters), y in zip(ops, results, strict=True):
            expected = oracle.eltwise(name, seen, *parameters)
            assert_like(y, expected, f"{name} {parameters} on {label}", flushes)


def test_exp_underflows_gradually(native, flushes):
    v = np.linspace(-110, -85, 101, dtype=F32)
    for label, y in native.results(lambda v: through_epilogue(v, "exp"), v).items():
        assert_like(y, oracle.eltwise("exp", v), label, flushes)


@pytest.mark.parametrize(
    ("dtype", "out_dtype"),
    [(F32, BF16), (F32, F64), (F64, F32), (F64, BF16), (BF16, F32), (F16, F32)],
    ids=str,
)
def test_conversions(native, flushes, x64, dtype, out_dtype):
    v = np.array([*TINY, 2.0**-24], dtype)

    def scaled(v):
        return xdnn.matmul(jnp.ones(1, F32), v[None], out_dtype=out_dtype)

    for label, y in native.results(scaled, v).items():
        assert_like(y, v.astype(out_dtype), label, flushes)


def test_every_thread_has_the_same_mode(native, flushes):
    case = Case((4, 24, 24, 16), 16, kernel=1)
    shapes = case.x, case.w, case.y
    args = [np.full(shape, 2.0**-70, F32) for shape in shapes]
    for label, results in native.results(three_passes(case), *args).items():
        for y, terms in zip(results, (16, 16, 4 * 24 * 24), strict=True):
            assert (y.astype(F64) == (0 if flushes else terms * 2.0**-140)).all(), label
