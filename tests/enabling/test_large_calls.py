"""Under `enable`, a large function keeps its memory, and still has `jax.jit`'s rules."""

import gc

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_xpu_dnn.transform.memory.pool import POOL
from tests.memory.test_kept_memory import W, faults, nothing_is_kept_before, rows  # noqa: F401

pytestmark = [pytest.mark.cpu_kernels("kept memory"), pytest.mark.usefixtures("enabled")]


def assert_is_wide(result, x, factor=1):
    expected = np.float64(x) @ (np.float64(W) @ np.float64(W).T) * factor
    np.testing.assert_allclose(result, expected, atol=1e-5 * np.abs(expected).max())


def test_static_and_donated_arguments_keep_their_meaning():
    traces = []

    def step(word, x, kept, *, sign, state):
        traces.append(word)
        return (x @ W) @ W.T * len(word) * sign, state + kept

    jitted = jax.jit(step, static_argnames=["word", "sign"], donate_argnames=["x", "state"])
    kept = jnp.ones(3)
    for word, sign in ("a", 1), ("bb", 1), ("bb", -1), ("a", 1):
        x, state = rows(), jnp.ones(3)
        result, total = jitted(word, x, kept, state=state, sign=sign)
        assert_is_wide(result, rows(), len(word) * sign)
        np.testing.assert_array_equal(total, 2)
        assert (x.is_deleted(), state.is_deleted(), kept.is_deleted()) == (True, True, False)
    assert (traces, jitted._cache_size()) == (["a", "bb", "bb"], 3)
    assert POOL.kept_bytes() > 0

    with pytest.raises(ValueError, match="Non-hashable static arguments"):
        jitted(["a"], rows(), kept, state=kept, sign=1)
    with pytest.raises(TypeError, match=r"at path kept\b"):
        jitted("a", rows(), "text", state=kept, sign=1)
    jitted.clear_cache()
    assert POOL.kept_bytes() == 0


@pytest.mark.parametrize("first", ["small call", "lower", "grad"])
def test_whatever_comes_first(first):
    jitted, x = jax.jit(lambda x: (x @ W) @ W.T), rows()
    if first == "small call":
        jitted(x[:2])
    elif first == "lower":
        jitted.lower(x)
    else:
        jax.make_jaxpr(jax.grad(lambda x: jitted(x).sum()))(x)
    assert POOL.kept_bytes() == 0
    assert faults(lambda: jitted(x)) < 16
    assert_is_wide(jitted(x[:2]), x[:2])


def test_the_memory_goes_with_the_function():
    jitted = jax.jit(lambda x: (x @ W) @ W.T)
    jitted(rows())
    assert POOL.kept_bytes() > 0
    del jitted
    gc.collect()
    assert POOL.kept_bytes() == 0


def test_a_function_with_nothing_for_us_keeps_none():
    jax.jit(lambda x: jnp.cumsum(x[:, :1] * W[0], 1)[:, -1])(rows()).block_until_ready()
    assert POOL.kept_bytes() == 0


@pytest.mark.parametrize("library", ["nnx", "equinox"])
def test_the_jits_of_libraries(library, request):
    jit = request.getfixturevalue("nnx").jit if library == "nnx" else eqx.filter_jit
    jitted, x = jit(lambda x: (x @ W) @ W.T), rows()
    assert faults(lambda: jitted(x)) < 16
    assert_is_wide(jitted(x), x)
