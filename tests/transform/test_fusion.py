"""What `accelerate` fuses, what it must not, and that values and gradients stay."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_xpu_dnn as xdnn
from tests.harness import custom_calls
from tests.transform.checks import (
    assert_same,
    check,
    conv,
    conv_first,
    fused_steps,
    random,
    with_gradients,
)

pytestmark = pytest.mark.usefixtures("native")

X, W, BIAS = random((2, 5, 5, 4), (3, 3, 4, 4), (4,))

ACTIVATIONS = {
    **{
        name: getattr(jax.nn, name)
        for name in ("relu", "relu6", "silu", "gelu", "sigmoid", "tanh", "softplus", "mish", "elu")
    },
    "hard_sigmoid": jax.nn.hard_sigmoid,
    "hard_swish": jax.nn.hard_swish,
    "gelu_erf": functools.partial(jax.nn.gelu, approximate=False),
    "leaky_relu": functools.partial(jax.nn.leaky_relu, negative_slope=0.2),
    "abs": jnp.abs,
    "max": lambda v: jnp.maximum(v, 0),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_keep_their_kinks_and_nan(name):
    def layer(x, w):
        return ACTIVATIONS[name](x @ w)

    def result_and_slope(layer):
        return with_gradients(lambda x: layer(x, jnp.ones((1, 1))))

    x = jnp.array([-7.0, -3, -0.5, 0, 0.5, 3, 6, 7, np.nan])[:, None]
    for dtype in (np.float32, jnp.bfloat16):
        assert fused_steps(layer, x.astype(dtype), jnp.ones((1, 1), dtype)) == [[name]]
    ours = jax.jit(result_and_slope(xdnn.accelerate(layer)))
    assert_same(ours(x), jax.jit(result_and_slope(layer))(x))


@jax.custom_jvp
def relu(v):
    """JAX's name and value, with a straight-through derivative."""
    return jnp.maximum(v, 0)


relu.defjvps(lambda dv, *_: dv)


def squeeze_and_excite(x, w, b):
    return conv(x, w) * jax.nn.sigmoid(x.mean((1, 2)) @ w[0, 0] + b)[:, None, None]


def channels_first(x, w, b):
    x = x.transpose(0, 3, 1, 2)
    return jax.nn.relu(conv_first(x, w.transpose(3, 2, 0, 1)) + b[:, None, None] + x)


CHAINS = {
    "residual": (lambda x, w, b: jax.nn.relu(x + (conv(x, w) + b)), [["add", "add", "relu"]]),
    "two branches": (
        lambda x, w, b: jax.nn.relu((conv(x, w) + b) + conv(x, w[:1, :1]) * b),
        [["add"], ["mul", "add", "relu"]],
    ),
    "channels first": (channels_first, [["add", "add", "relu"]]),
    "across jit": (lambda x, w, b: jax.jit(jnp.clip)(jax.jit(conv)(x, w), b, 3), [["max", "min"]]),
    "transposed matmul": (
        lambda x, w, b: jnp.einsum("nhwc,co->ownh", x, w[0, 0]) / (2 + b**2)[:, None, None, None],
        [["div"]],
    ),
    "squeeze and excite": (squeeze_and_excite, [["add", "sigmoid"], ["mul"]]),
    "our own operation": (
        lambda x, w, b: jax.nn.silu(xdnn.convolution(x, w, b, padding=1) - x),
        [["add", "sub", "silu"]],
    ),
    "enlarged": (lambda x, w, b: conv(x, w[..., :1]) + b, [[]]),
    "subtracted from": (lambda x, w, b: b - conv(x, w), [[]]),
    "another derivative": (lambda x, w, b: relu(conv(x, w) + b), [["add"]]),
    "rounded on purpose": (
        lambda x, w, b: conv(x.round(), w.round()).astype(jnp.bfloat16).astype(np.float32) + b,
        [[]],
    ),
    "stopped gradient": (lambda x, w, b: lax.stop_gradient(conv(x, w)) * b, None),
}


@pytest.mark.parametrize("name", CHAINS)
def test_chains(name):
    function, steps = CHAINS[name]
    assert steps is None or fused_steps(function, X, W, BIAS) == steps
    check(function, X, W, BIAS)


class Normalized(nn.Module):
    dtype: type

    @nn.compact
    def __call__(self, x, train):
        y = nn.Conv(4, (3, 3), dtype=self.dtype)(x)
        return nn.relu(nn.BatchNorm(not train, dtype=self.dtype)(y))


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (jnp.bfloat16, 2e-2)])
def test_batch_norm_fuses_only_in_inference(dtype, tolerance):
    model = Normalized(dtype)
    shapes = jax.eval_shape(functools.partial(model.init, train=False), jax.random.key(0), X)
    variables = jax.tree.map(lambda leaf: abs(random(leaf.shape)[0]), shapes)
    infer = functools.partial(model.apply, train=False)
    train = functools.partial(model.apply, train=True, mutable="batch_stats")
    assert fused_steps(infer, variables, X) == [["add", "sub", "mul", "add", "relu"]]
    assert fused_steps(train, variables, X)[0] == ["add"]
    for function in infer, train:
        expected = jax.jit(function)(variables, X)
        assert_same(xdnn.accelerate(function)(variables, X), expected, tolerance)


def test_an_equinox_layer_fuses_under_vmap():
    convolution = eqx.nn.Conv2d(5, 3, 3, key=jax.random.key(0))
    layer = jax.vmap(lambda x: jax.nn.relu(convolution(x)))
    assert fused_steps(layer, X) == [["add", "relu"]]
    check(layer, X)


def test_a_training_step_has_three_contractions():
    step = with_gradients(xdnn.accelerate(CHAINS["residual"][0]))
    calls = custom_calls(jax.jit(step).lower(X, W, BIAS).compile())
    assert sum("relu_gradient" not in call for call in calls) == 3


def test_weak_and_integer_types_stay():
    def products(a, b):
        weak = jnp.full((4, 4), 2.0)
        wide = lax.dot(a, b, preferred_element_type=np.int32)
        return lax.dot(weak, weak) + 1, lax.dot(weak, weak) * BIAS, a @ b + 100, wide + 1

    a = jnp.arange(16, dtype=np.int8).reshape(4, 4) * 7
    # On a GPU without autotuning, stock jax 0.11.2 doubles `wide`.
    with jax.default_device("cpu"):
        expected = jax.jit(products)(a, a)
    assert_same(xdnn.accelerate(products)(a, a), expected, tolerance=1e-7)


def test_a_loop_adds_to_its_running_gradient_in_xla():
    def loss(w, x):
        return jax.lax.scan(lambda x, _: (jnp.sin(x @ w), None), x, length=3)[0].sum()

    assert fused_steps(jax.grad(loss), *random((6, 6), (4, 6))) == [[], [], []]
