"""The `conftest.py` that `flax_suite.sh` gives Flax's tests.

Most of them call their layers eagerly, which `enable` does not reach. So each call of one of
Flax's own layers goes through `jax.jit` or `nnx.jit` here, as it would in a model.
"""

import collections
import functools

import jax
import numpy as np
import pytest
from flax import linen, nnx

from jax_xpu_dnn import compat
from jax_xpu_dnn.backends import request as backend_request
from jax_xpu_dnn.transform import report, static
from jax_xpu_dnn.transform.enabling import stand_in

SEEN = collections.Counter()
LAYERS = ("attention", "linear", "normalization", "recurrent")
EXACT_JITS = ("test_jit", "test_jit_decorated")
LARGE_MEANS = ("test_instance_norm3", "test_layer_norm4")


def is_layer(cls):
    package, _, module = cls.__module__.rpartition(".")
    return package in ("flax.linen", "flax.nnx.nn") and module in LAYERS


def jitted_in_linen(method):
    @functools.wraps(method)
    def call(layer, *args, **kwargs):
        if not (is_layer(type(layer)) and compat.runs_at_once()):
            return method(layer, *args, **kwargs)

        def run(skeleton, arrays):
            args, kwargs = skeleton.fill(arrays)
            return method(layer, *args, **kwargs)

        return jax.jit(run)(*static.split((args, kwargs)))

    return call


def jitted_in_nnx(method):
    @functools.wraps(method)
    def call(layer, *args, **kwargs):
        has_rngs = any(isinstance(x, nnx.Rngs) for x in kwargs.values())
        # On a CPU, JAX's own `jit` cannot compile its attention in f16.
        is_refused = isinstance(layer, nnx.MultiHeadAttention) and layer.dtype == np.float16
        if has_rngs or is_refused or not compat.runs_at_once():
            return method(layer, *args, **kwargs)

        def run(layer, skeleton, arrays):
            args, kwargs = skeleton.fill(arrays)
            return method(layer, *args, **kwargs)

        return nnx.jit(run)(layer, *static.split((args, kwargs)))

    return call


@pytest.fixture(autouse=True)
def eager_results_differ_by_rounding(request, monkeypatch):
    """These tests expect equal bits from two models, of which only one is jitted here."""

    assert_allclose = np.testing.assert_allclose

    def assert_close(expected, actual):
        epsilon = float(jax.numpy.finfo(actual.dtype).eps)
        expected, actual = np.float64(expected), np.float64(actual)
        assert_allclose(actual, expected, 0, 16 * epsilon * np.abs(expected).max())

    if request.path.name == "normalization_test.py" and "equivalence" in request.node.name:
        monkeypatch.setattr(np.testing, "assert_array_equal", assert_close)
    if request.node.name.startswith("test_einsum_init_apply"):
        monkeypatch.setattr(np.testing, "assert_allclose", assert_close)
    # These compare with `==`, so both of their models are jitted.
    if request.path.name == "linen_transforms_test.py" and request.node.name in EXACT_JITS:
        monkeypatch.setitem(globals(), "is_layer", lambda cls: True)


def pytest_collection_modifyitems(items):
    """With a mean of 1e4 or 1e6, their f32 formulas are 1e-3 and 4e-2 off, and our norms 2e-7."""
    for item in items:
        if item.path.name == "linen_test.py" and item.name in LARGE_MEANS:
            reason = "it expects the rounding error of a large mean"
            item.add_marker(pytest.mark.xfail(reason=reason, raises=AssertionError))


def pytest_configure():
    backend_request.require_fallback = lambda reason: None  # XLA gets complex numbers and the like.
    stand_in.OBSERVERS.append(
        lambda _, *x: SEEN.update(y.op for y in report.report_of(*x) if y.backend == "native")
    )
    for name in "apply", "init_with_output":
        setattr(linen.Module, name, jitted_in_linen(getattr(linen.Module, name)))
    for cls in {x for x in vars(nnx).values() if isinstance(x, type) and is_layer(x)}:
        if "__call__" in vars(cls):
            cls.__call__ = jitted_in_nnx(cls.__call__)


def pytest_sessionfinish(session):
    print(f"\ncalls of our kernels: {dict(SEEN)}")
    if not SEEN:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
