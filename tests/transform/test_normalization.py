"""The forward half of a training normalization runs in our kernels, with the same results."""

import jax
import jax.numpy as jnp
import pytest

import jax_xpu_dnn as xdnn
from tests.transform.checks import (
    assert_same,
    conv,
    conv_first,
    equations,
    random,
    transposed_copies,
    with_gradients,
)

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="only on a processor")

IMAGES, WEIGHTS = (2, 96, 80, 19), (1, 1, 19, 19)


@pytest.fixture(autouse=True)
def our_kernels():
    with xdnn.use_backend("native"):
        yield


def normalize(x, scale, over):
    mean = x.mean(over, keepdims=True)
    variance = jnp.square(x).mean(over, keepdims=True) - mean**2
    return (x - mean) * (jax.lax.rsqrt(variance + 1e-5) * scale) + scale


def block(activation, over=(0, 1, 2), residual=False):
    def function(x, w, scale):
        y = normalize(conv(x, w), scale, over)
        return conv(activation(y + x if residual else y), w)

    return function


def chains(function, *args):
    """The steps of each normalization that our kernels take."""
    found = equations(xdnn.accelerate(function), *args)
    calls = (eqn.params["call"] for eqn in found if eqn.primitive.name.endswith("elementwise"))
    return [" ".join(step.name for step in call.steps) for call in calls]


@pytest.mark.parametrize(
    ("function", "steps"),
    [
        (block(jax.nn.silu), "sub mul add silu"),
        (block(jnp.tanh, over=(1, 2), residual=True), "sub mul add add tanh"),
        (block(jnp.sin, over=(1, 3)), "sub mul add"),
        (block(lambda y: jnp.maximum(y, 0) ** 2), "sub mul add"),
        (block(lambda y: jnp.sin(jnp.pi * (jnp.clip(y, -1, 1) / 2))), "sub mul add"),
    ],
    ids=["batch", "instance", "columns", "maximum", "clip"],
)
def test_values_and_gradients(function, steps):
    step, args = with_gradients(function), random(IMAGES, WEIGHTS, (19,))
    assert chains(step, *args) == [steps]
    ours, stock = xdnn.accelerate(step)(*args), jax.jit(step)(*args)
    assert_same(ours, stock, 2e-4)  # A gradient here is what remains of 15,000 cancelling terms.


def test_the_step_can_be_differentiated_again():
    def curvature(wrap):
        slope = wrap(jax.grad(lambda s, x, w: jnp.sin(block(jnp.tanh)(x, w, s)).mean()))
        return jax.jit(jax.grad(lambda *args: jnp.square(slope(*args)).sum()))

    scale, x, w = random((19,), IMAGES, WEIGHTS)
    assert_same(curvature(xdnn.accelerate)(scale, x, w), curvature(jax.jit)(scale, x, w), 2e-4)


def test_channels_first_is_transposed_only_at_its_ends():
    def function(x, w, scale):
        y = jax.nn.relu(normalize(conv_first(x, w), scale, (0, 2, 3)))
        return conv_first(y * jnp.sin(y), w).sum()

    step, args = jax.value_and_grad(function, 1), random((2, 3, 256, 200), (3, 3, 1, 1), (3, 1, 1))
    assert chains(step, *args) == ["sub mul add relu"]
    copies = transposed_copies(xdnn.accelerate(step), *args)
    assert (2, 3, 256, 200) not in copies


def test_explain_lists_only_the_contractions():
    step, args = with_gradients(block(jax.nn.relu)), random(IMAGES, WEIGHTS, (19,))
    assert all(record.op.startswith("convolution") for record in xdnn.explain(step)(*args))


def test_inference_small_arrays_and_xla_are_left_alone():
    function, args = block(jax.nn.relu), random(IMAGES, WEIGHTS, (19,))
    assert not chains(function, *args)
    assert not chains(with_gradients(function), args[0][:, :8], *args[1:])
    with xdnn.use_backend("xla"):
        assert not chains(with_gradients(function), *args)
