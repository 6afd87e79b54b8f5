"""Large sums, average pools and enlargements leave XLA's slow loops, and keep their values.

The data are small integers, so that every sum is exact in f32 and has one right rounding.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_xpu_dnn as xdnn
from tests.transform.checks import QUICKLY, assert_same

pytestmark = [pytest.mark.cpu_kernels("these passes"), pytest.mark.usefixtures("native")]


def integers(shape, dtype, seed=0):
    return jnp.asarray(np.random.default_rng(seed).integers(-3, 4, shape), dtype)


def run(function, *args):
    """The results under `accelerate`, and the program's text."""
    lowered = jax.jit(xdnn.accelerate(function)).lower(*args)
    return lowered.compile(QUICKLY)(*args), lowered.as_text()


def wide(x):
    return np.asarray(x).astype(np.float64)


@pytest.mark.parametrize(
    ("shape", "axes", "dtype"),
    [
        ((3, 37, 31, 13), (1, 2), "bfloat16"),
        ((4099, 9), (0,), "float32"),
        ((2, 9, 1, 3, 1031), (1, 2), "float16"),
    ],
)
def test_sums(native, shape, axes, dtype):
    x, y = (integers(shape, dtype, seed) for seed in range(2))
    x = x.at[(0,) * x.ndim].set(np.nan).at[(-1,) * x.ndim].set(np.inf)
    sums = xdnn.accelerate(lambda x, y: (x.sum(axes), lax.reduce_sum(x * y, axes)))
    text = jax.jit(sums).lower(x, y).as_text()
    assert text.count("@jax_xpu_dnn_column_sums") == 2 and "multiply" not in text
    with np.errstate(invalid="ignore"):
        expected = [wide(x).sum(axes), (wide(x) * wide(y)).sum(axes)]
    for results in native.results(sums, x, y).values():
        assert_same(results, tuple(jnp.asarray(total, dtype) for total in expected), tolerance=0)


@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_mean_is_one_call(native, dtype, keepdims):
    x = integers((3, 37, 31, 13), dtype).at[0, 0, 0, 0].set(np.nan).at[2].set(3)
    mean = xdnn.accelerate(lambda x: x.mean((1, 2), jnp.float32, keepdims=keepdims))
    text = jax.jit(mean).lower(x).as_text()
    assert "@jax_xpu_dnn_column_sums" in text and "divide" not in text
    for result in native.results(mean, x).values():
        np.testing.assert_allclose(result, wide(x).mean((1, 2), keepdims=keepdims), atol=5e-7)
    gradient = jax.grad(lambda x: mean(x).sum())(x)
    np.testing.assert_allclose(wide(gradient), 1 / (37 * 31), rtol=jnp.finfo(dtype).eps)


def test_sums_that_are_not_only_means():
    def divided(x):
        total = x.sum(0)
        return total, total / len(x), (-x).sum(0) / 3, len(x) / jnp.flip(x).sum(0)

    x = jnp.abs(integers((4099, 9), "float32"))
    np.testing.assert_allclose(run(divided, x)[0], divided(x), rtol=3e-7)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_gate_between_two_layers(native, dtype):
    def block(x, w, v):
        y = x @ w
        return y * jnp.sign(y.sum((1, 2)) + 0.5)[:, None, None, :] @ v

    x = integers((3, 31, 29, 4), dtype).at[1, 0, 0, 0].set(np.nan)
    w, v = integers((4, 24), dtype, 1), jnp.eye(24, dtype=dtype)
    text = run(block, x, w, v)[1]
    assert "@jax_xpu_dnn_elementwise" in text and "multiply" not in text
    y = wide(x) @ wide(w)
    expected = y * np.sign(y.sum((1, 2), keepdims=True) + 0.5)
    for result in native.results(xdnn.accelerate(block), x, w, v).values():
        np.testing.assert_array_equal(wide(result), expected)


def test_a_long_sum_stays_accurate():
    x = jnp.full((1 << 20, 8), 0.1)
    np.testing.assert_allclose(run(lambda x: x.sum(0), x)[0], wide(x[0]) * len(x), rtol=3e-7)


def test_a_gate_on_either_side_of_grad_and_under_vmap():
    def gated(x):
        return x * x.sum((1, 2), keepdims=True)

    def gradient(function):
        return lambda x: jax.vjp(function, x)[1](x)[0]

    x = integers((2, 32, 33, 16), "float32")
    total, squares = (wide(x**power).sum((1, 2), keepdims=True) for power in (1, 2))
    inside, text = run(gradient(gated), x)
    outside = jax.vmap(gradient(xdnn.accelerate(gated)))(jnp.stack([x, -x]))
    assert text.count("@jax_xpu_dnn_column_sums") == 2
    for result in inside, *outside:
        np.testing.assert_array_equal(result, wide(x) * total + squares)


def test_sums_that_stay_with_xla():
    def sums(x):
        return x.sum((0, 2)), x.sum(-1), jnp.exp(x).sum(0), x.astype(int).sum(0)

    x = integers((16, 16, 16, 16), "float32")
    results, text = run(sums, x)
    assert "column_sums" not in text
    assert_same(results, jax.jit(sums)(x))


@pytest.mark.parametrize(
    ("shape", "window", "stride", "padding", "dtype"),
    [
        ((2, 33, 32, 17), (1, 3, 3, 1), (1, 1, 1, 1), "SAME", "float32"),
        ((2, 33, 34, 16), (1, 2, 2, 1), (1, 2, 2, 1), "VALID", "bfloat16"),
        ((2, 16, 1100), (1, 1, 5), (1, 1, 2), ((0, 0), (0, 0), (3, 1)), "float16"),
    ],
)
def test_sum_pools(shape, window, stride, padding, dtype):
    def passes(x):
        y, pull_back = jax.vjp(
            lambda x: lax.reduce_window(x, 0.0, lax.add, window, stride, padding), x
        )
        return y, pull_back(y)

    x = integers(shape, dtype).at[(1,) * len(shape)].set(np.nan)
    results, text = run(passes, x)
    assert "reduce_window" not in text and "@jax_xpu_dnn_convolution" in text
    assert_same(results, jax.jit(passes)(x), tolerance=0)


def test_an_average_pool_of_few_channels_stays():
    x = integers((2, 80, 80, 3), "bfloat16")
    assert "reduce_window" in run(lambda x: nn.avg_pool(x, (2, 2), (2, 2)), x)[1]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_nearest_enlargement(dtype):
    def passes(x):
        y, pull_back = jax.vjp(lambda x: jax.image.resize(x, (2, 34, 57, 32), "nearest"), x)
        return y, pull_back(y)[0]

    x = integers((2, 17, 19, 32), dtype)
    results, text = run(passes, x)
    assert "gather" not in text and "scatter" not in text
    assert_same(results, (jnp.asarray(np.asarray(x).repeat(2, 1).repeat(3, 2)), 6 * x), tolerance=0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_concatenation_between_layers(dtype):
    def layers(x, w, v):
        return jnp.concatenate([x @ w, x, x @ w[:, :9]], -1) @ v

    def passes(function):
        return lambda *args: jax.vjp(function, *args)[1](function(*args))

    shapes = (2, 650, 16), (16, 33), (58, 8)
    args = [jnp.sign(integers(shape, dtype, seed)) for seed, shape in enumerate(shapes)]
    expected = jax.jit(passes(layers))(*(x.astype("float32") for x in args))
    inside, text = run(passes(layers), *args)
    assert text.count("@jax_xpu_dnn_concatenate") == 3  # Twice forward, and one split.
    for results in inside, jax.jit(passes(xdnn.accelerate(layers)))(*args):
        widened = tuple(x.astype("float32") for x in results)
        assert_same(widened, expected, tolerance=0 if dtype == "float32" else 2**-7)


def test_other_gathers_stay():
    def passes(x, given):
        def takes(x):
            shifted = jnp.floor((jnp.arange(32.0) + 1) / 2).astype(int)
            resized = jax.image.resize(x, (2, 40, 1024), "nearest")
            return x[:, given], x[:, shifted], resized

        y, pull_back = jax.vjp(takes, x)
        return y, pull_back(y)

    args = integers((2, 16, 1024), "float32"), jnp.arange(32) % 16
    assert_same(run(passes, *args)[0], jax.jit(passes)(*args), tolerance=0)
