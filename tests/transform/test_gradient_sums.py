"""Scales leave the sums of a backward pass, and no others."""

import jax
import jax.numpy as jnp
import pytest

import jax_xpu_dnn as xdnn
from tests.transform.checks import assert_same, check_values, random, results_of, with_gradients

SHAPE = (2, 3, 4, 5)


def normalize(x, mean, scale):
    return jnp.sin((x - mean) / (2 + scale**2) * scale) * (mean - x)


@pytest.mark.parametrize(
    "shapes", [((5,), (5,)), ((3, 1, 1), (2, 3, 1, 1)), ((2, 3, 4, 1), (5,)), ((), (4, 1))]
)
def test_gradients_are_unchanged(shapes):
    step, args = with_gradients(normalize), random(SHAPE, *shapes)
    check_values(step, *args)


def test_a_gradient_writes_no_scaled_copy():
    def bias_gradient(x, bias, scale):
        return jax.vjp(lambda bias: (x - bias) * scale, bias)[1](x)

    args = random(SHAPE, (5,), (5,))
    assert SHAPE not in results_of("mul", xdnn.accelerate(bias_gradient), *args)


def test_a_batch_norm_does_not_store_its_centred_input():
    def network(x, scale):
        for _ in range(4):
            x = xdnn.matmul(x, jnp.diag(scale))
            mean = x.mean((0, 1, 2))
            x = jax.nn.relu((x - mean) * (scale * jax.lax.rsqrt((x**2).mean((0, 1, 2)) - mean**2)))
        return x.sum()

    def temporaries(step):
        args = (jax.ShapeDtypeStruct(shape, "float32") for shape in ((8, 32, 32, 64), (64,)))
        with xdnn.use_backend("native"):
            return jax.jit(step).lower(*args).compile().memory_analysis().temp_size_in_bytes

    step = jax.grad(network, 1)
    assert temporaries(xdnn.accelerate(step)) < 0.85 * temporaries(step)


def test_a_sum_scaled_against_overflow_keeps_its_order():
    def scaled(x):
        return ((x / x.max((0, 1, 2))) * (x / x.max((0, 1, 2)))).sum((0, 1, 2))

    assert_same(
        xdnn.accelerate(scaled)(jnp.full(SHAPE, 1e30, "float32")), jnp.full(5, 24, "float32")
    )
