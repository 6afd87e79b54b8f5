"""The max-pool that `accelerate` puts in gives lax's values, and lax's choice among ties."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_xpu_dnn as xdnn
from tests.transform.checks import assert_same, check, random

SPATIAL = ((0, 0), (1, 1), (1, 1), (0, 0))
POOLS = {
    "overlapping": ((2, 9, 8, 3), (1, 3, 3, 1), (1, 2, 2, 1), SPATIAL),
    "tiled, with a remainder": ((2, 3, 7, 9), (1, 1, 2, 2), (1, 1, 2, 2), "VALID"),
    "with gaps": ((11, 10), (2, 1), (3, 2), "VALID"),
    "stride 1": ((6, 5, 2), (3, 2, 1), (1, 1, 1), "SAME"),
    "3-D, uneven padding": ((4, 5, 6), (2, 3, 2), (2, 1, 3), ((1, 0), (0, 2), (3, 1))),
}


def ties(shape):
    """Few distinct values, among them both infinities and NaN."""
    values = np.array([0, 1, 2, -np.inf, np.inf, np.nan], np.float32)
    return np.random.default_rng(0).choice(values, shape, p=[0.3, 0.3, 0.2, 0.1, 0.05, 0.05])


@pytest.mark.parametrize("name", POOLS)
def test_max_pool(name):
    shape, *geometry = POOLS[name]
    programs = check(lambda x: lax.reduce_window(x, -np.inf, lax.max, *geometry), ties(shape))
    assert not any("select_and_scatter" in program for program in programs)


def test_min_pool_in_bf16():
    shape, *geometry = POOLS["tiled, with a remainder"]
    x = jnp.asarray(ties(shape), jnp.bfloat16)
    programs = check(lambda x: lax.reduce_window(x, np.inf, lax.min, *geometry), x)
    assert not any("select_and_scatter" in program for program in programs)


@pytest.mark.parametrize(
    ("dtype", "window", "stride", "padding"),
    [("float32", 3, 2, SPATIAL), ("bfloat16", 3, 2, SPATIAL), ("float16", 2, 2, "VALID")],
)
def test_many_channels(dtype, window, stride, padding):
    """These take our forward pass too. Integer cotangents keep the sums exact in every type."""

    def passes(x, pool):
        y, pull_back = jax.vjp(pool, x)
        return y, pull_back((jnp.arange(y.size) % 7).reshape(y.shape).astype(dtype))

    def pool(x):
        geometry = (1, window, window, 1), (1, stride, stride, 1), padding
        return lax.reduce_window(x, -np.inf, lax.max, *geometry)

    x, run = jnp.asarray(ties((1, 34, 33, 16)), dtype), jax.jit(passes, static_argnums=1)
    ours = xdnn.accelerate(pool)
    assert "reduce_window" not in run.lower(x, ours).as_text()
    assert_same(run(x, ours), run(x, pool), tolerance=0)


@pytest.mark.cpu_kernels("the max-pool")
@pytest.mark.parametrize(
    ("shape", "window", "stride", "padding"),
    [
        ((2, 34, 33, 16), (3, 3), (2, 2), ((1, 1), (1, 1))),
        ((41, 40, 21), (2, 3), (2, 1), ((0, 1), (2, 0))),
        ((3, 1, 150, 83), (1, 3), (1, 2), ((0, 0), (0, 2))),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_the_kernel(native, shape, window, stride, padding, dtype):
    """Its bits are lax's, for zeros of either sign too."""

    def pool(x):
        def full(values, other):
            return (other,) * (x.ndim - 3) + values + (other,)

        geometry = full(window, 1), full(stride, 1), full(padding, (0, 0))
        return lax.reduce_window(x, -np.inf, lax.max, *geometry)

    values = np.array([0, -0.0, -1, 2, -np.inf, np.inf, np.nan], dtype)
    x = np.random.default_rng(0).choice(values, shape, p=[0.1, 0.2, 0.3, 0.05, 0.31, 0.02, 0.02])
    pair, ours = np.stack([x, -x], 1), xdnn.accelerate(pool)
    assert "@jax_xpu_dnn_max_pool" in jax.jit(ours).lower(x).as_text()
    for wrap, arguments in (jax.jit, x), (lambda f: jax.vmap(f, 1), pair):
        expected = np.asarray(wrap(pool)(arguments), np.float32)
        for result in native.results(wrap(ours), arguments).values():
            assert result.dtype == dtype
            np.testing.assert_array_equal(result.astype(np.float32), expected)
            assert (np.signbit(result) == np.signbit(expected))[expected == 0].all()


def test_forward_mode_and_second_order():
    shape, *geometry = POOLS["overlapping"]

    def pool(x):
        return lax.reduce_window(x, -np.inf, lax.max, *geometry)

    def derivatives(pool, x, dx):
        gradient = jax.grad(lambda x: (pool(x) ** 3).sum())
        return jax.jvp(pool, (x,), (dx,)), jax.jvp(gradient, (x,), (dx,))

    run, (x, dx) = jax.jit(derivatives, static_argnums=0), random(shape, shape)
    assert_same(run(xdnn.accelerate(pool), x, dx), run(pool, x, dx))


def test_pools_that_lax_keeps():
    def pools(x):
        return (
            lax.reduce_window(x, -np.inf, lax.max, (12, 12), (1, 1), "VALID"),
            lax.reduce_window(x, -np.inf, lax.max, (2, 2), (1, 1), "SAME", window_dilation=(2, 3)),
            lax.reduce_window(x.astype(int), -(2**31), lax.max, (2, 2), (2, 2), "VALID"),
        )

    (x,) = random((13, 14))
    assert_same(xdnn.accelerate(pools)(x), jax.jit(pools)(x))
