"""The first seeds of the fuzzer, and that it would notice a fault."""

import jax
import jax.numpy as jnp
import pytest

from tests.fuzz import attention, checks, norms
from tests.fuzz.layers import Layer
from tests.harness import Backend

pytestmark = pytest.mark.slow

# Compiling is dearer for XLA's own kernels, and running is for those of SYCL on a processor.
CASES = {"native": 150, "xla": 15, "auto": 10, "sycl": 4, "onednn": 4}


def _check(backend, part):
    if backend.name in ("xla", "auto") and jax.default_backend() != "cpu":
        pytest.skip("needs a processor: on a GPU, XLA is looser with 16-bit products and with NaN")
    count = CASES[backend.name] // (
        5 if backend.name == "native" and backend.has_gpu_kernels else 1
    )
    outcome = checks.check(range(part * count, (part + 1) * count), backend)
    assert not outcome.failures, "\n".join(outcome.failures)
    assert outcome.counts["elements", "left open"] < outcome.counts["elements", "in all"] / 20


@pytest.mark.parametrize("part", range(4))
def test_seeded_cases(backend, part):
    _check(backend, part)


def test_seeded_cases_under_auto():
    _check(Backend("auto"), 10)


@pytest.mark.blocks
@pytest.mark.parametrize("suite", [norms.SUITE, attention.SUITE], ids=["norms", "attention"])
def test_seeded_cases_of_other_operations(native, suite):
    outcome = suite.check(range(suite.CASES_PER_TASK), native)
    assert not outcome.failures, "\n".join(outcome.failures)


def test_a_small_error_in_one_element_is_found(monkeypatch):
    right = Layer.__call__

    def wrong(layer, arrays):
        y = right(layer, arrays)["y"]
        last = y.ravel()[-1:]
        if jnp.issubdtype(y.dtype, jnp.integer):
            last ^= 2
        else:
            last += max(4 * float(jnp.finfo(y.dtype).eps), 2e-4) * (1 + abs(last))
        return {"y": jnp.append(y.ravel()[:-1], last).reshape(y.shape)}

    monkeypatch.setattr(Layer, "__call__", wrong)
    assert len(checks.check(range(25), Backend("native")).failures) >= 23
