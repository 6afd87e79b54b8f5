"""Batch, group and instance norm are recognised on both sides of `grad`, with what follows them."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jax_xpu_dnn as xdnn
from tests.harness import BF16, F32
from tests.transform.checks import (
    assert_same,
    check_against_float64,
    conv_first,
    equations,
    operations,
    random,
    run,
    transposed_copies,
    with_gradients,
)

pytestmark = [
    pytest.mark.blocks,
    pytest.mark.usefixtures("native"),
]

# All axes have one size, so that a wrong one goes unnoticed by JAX.
ARGS = X, SCALE, BIAS = random((6, 6, 6, 6), (6,), (6,))
SHORTCUT = jnp.cos(7 * X)
BATCH_NORM = ["batch_norm", "batch_norm_backward"]
GROUP_NORM = ["group_norm", "group_norm_backward"]


def applied(layer, x, scale, bias):
    """The result, and any running averages."""
    averages = {"mean": jnp.zeros(6), "var": jnp.ones(6)}
    variables = {"params": {"scale": scale, "bias": bias}, "batch_stats": averages}
    return layer.apply(variables, x, mutable=["batch_stats"])


def linen(kind, **options):
    def function(*args):
        return applied(kind(**options), *args)[0]

    return function


def linen_batch_norm(**options):
    return linen(nn.BatchNorm, use_running_average=False, **options)


def nnx_norm(name, **options):
    def function(x, scale, bias):
        nnx = pytest.importorskip("flax.nnx", exc_type=Exception)
        layer = getattr(nnx, name)(6, rngs=nnx.Rngs(0), **options)
        layer.scale.set_value(scale)
        layer.bias.set_value(bias)
        return layer(x)

    return function


def with_parameters(layer, scale, bias):
    return eqx.tree_at(lambda each: (each.weight, each.bias), layer, (scale, bias))


def equinox_batch_norm(x, scale, bias):
    layer, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(6, "batch", mode="batch")
    layer = with_parameters(layer, scale, bias)
    return jax.vmap(layer, (0, None), (0, None), axis_name="batch")(x, state)[0]


def equinox_group_norm(x, scale, bias, groups=2):
    return jax.vmap(with_parameters(eqx.nn.GroupNorm(groups, 6), scale, bias))(x)


def by_hand(x, scale, bias, axes=(0, 1, 2)):
    mean, variance = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
    return (x - mean) / jnp.sqrt(variance + 1e-5) * scale + bias


def keras(x, scale, bias, axes=(0, 1, 2)):
    factor = lax.rsqrt(x.var(axes, keepdims=True) + 1e-3) * scale
    return x * factor + (-x.mean(axes, keepdims=True) * factor + bias)


def keras_group_norm(x, scale, bias):
    grouped = x.reshape(6, 6, 6, 3, 2), scale.reshape(3, 2), bias.reshape(3, 2)
    return keras(*grouped, axes=(1, 2, 4)).reshape(x.shape)


def flat_groups(x, scale, bias):
    y = jax.nn.standardize(x.reshape(6, 2, -1)).reshape(x.shape)
    return y * scale[:, None, None] + bias[:, None, None]


def conditional(x, scale, bias):
    per_example = (jnp.outer(*pair)[:, None, None] for pair in ((scale, bias), (bias, bias)))
    return by_hand(x, *per_example, axes=(1, 2))


SPELLINGS = {
    "linen, two passes and bare": (
        linen_batch_norm(use_fast_variance=False, use_scale=False, use_bias=False),
        BATCH_NORM,
    ),
    "linen, channels first": (linen_batch_norm(axis=1), BATCH_NORM),
    "linen, groups": (linen(nn.GroupNorm, num_groups=2), GROUP_NORM),
    "linen, instances": (linen(nn.InstanceNorm, use_fast_variance=False), GROUP_NORM),
    "equinox": (equinox_batch_norm, BATCH_NORM),
    "equinox, groups": (equinox_group_norm, GROUP_NORM),
    "keras, groups": (keras_group_norm, GROUP_NORM),
    "groups as rows": (flat_groups, GROUP_NORM),
    "parameters for each example": (conditional, GROUP_NORM),
    "two axes of channels": (functools.partial(by_hand, axes=(0, 1)), BATCH_NORM),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_is_replaced_in_both_passes_with_its_activation(name):
    norm, expected = SPELLINGS[name]

    def function(*args):
        return nn.silu(norm(*args))

    names = check_against_float64(function, *ARGS)
    assert [name.removeprefix("jax_xpu_dnn_") for name in names if "norm" in name] == expected
    assert not {"sqrt", "rsqrt", "logistic"} & {*names}


@pytest.mark.parametrize(
    ("function", "shape", "dtype", "expected"),
    [
        (linen_batch_norm(), (1, 3, 1, 5, 6), BF16, BATCH_NORM),
        (linen(nn.GroupNorm, num_groups=3, dtype=BF16), (1, 9, 6), F32, GROUP_NORM),
        (nnx_norm("BatchNorm", dtype=BF16), (9, 6), BF16, BATCH_NORM),
        (nnx_norm("GroupNorm", num_groups=3, dtype=BF16), (2, 2, 3, 4, 6), BF16, GROUP_NORM),
    ],
)
def test_other_ranks_and_types(function, shape, dtype, expected):
    args, both = (*random(shape, dtype=dtype), SCALE, BIAS), with_gradients(function)
    assert operations(both, *args) == expected
    assert_same(run(xdnn.accelerate(both), *args), run(both, *args), 0.03)


def large_equations(function, *args):
    """The names of those in the accelerated program that read an array of x's size."""
    eqns = equations(xdnn.accelerate(function), *args)
    reading = (eqn for eqn in eqns if any(x.aval.size == X.size for x in eqn.invars))
    return [
        eqn.primitive.name.removeprefix("jax_xpu_dnn_")
        for eqn in reading
        if "jaxpr" not in eqn.params
    ]


def pulled_back(function):
    def both(dy, *args):
        y, pull_back, others = jax.vjp(function, *args, has_aux=True)
        return y, others, pull_back(dy)

    return both


@pytest.mark.parametrize(("dtype", "inside"), [(F32, False), (BF16, False), (F32, True)])
def test_the_end_of_a_residual_block_is_only_calls(dtype, inside):
    def function(x, shortcut, scale, bias):
        layer = nn.BatchNorm(use_running_average=False, dtype=dtype)
        (a, first), (b, second) = (applied(layer, each, scale, bias) for each in (x, shortcut))
        return nn.relu(a + b), (first, second)

    args = *(x.astype(dtype) for x in (X.T, X, SHORTCUT)), SCALE, BIAS
    both = pulled_back(xdnn.accelerate(function) if inside else function)
    assert large_equations(both, *args) == sorted(2 * BATCH_NORM)
    expected = run(pulled_back(function), *args)
    assert_same(run(xdnn.accelerate(both), *args), expected, 2e-5 if dtype == F32 else 0.04)


# The first two channels are flat, so that their results are exactly their biases, 0 and 1.
AT_KINKS = X.at[..., :2].set(0), SCALE, BIAS.at[:2].set(jnp.array([0, 1]))

ENDINGS = {
    "relu6": (nn.relu6, ("relu6",)),
    "leaky_relu": (lambda y: nn.leaky_relu(y, 0.2), ("leaky_relu",)),
    "maximum": (lambda y: jnp.maximum(0, y), ("clip",)),
    "clip": (lambda y: jnp.clip(y, 0, 1), ("clip",)),
    "minimum of relu": (lambda y: jnp.minimum(nn.relu(y), 1), ("clip",)),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_an_ending_keeps_its_gradient_at_kinks(name):
    ending, steps = ENDINGS[name]

    def function(*args):
        return ending(linen_batch_norm(epsilon=1.0)(*args))

    forward, _ = xdnn.explain(with_gradients(function))(*AT_KINKS)
    assert forward.steps == steps
    check_against_float64(function, *AT_KINKS)


def test_running_averages_need_not_use_the_mean_within_the_variance():
    def function(x, scale):
        mean, variance = x.mean((0, 1, 2)), x.var((0, 1, 2))
        averages = 0.1 * mean, 0.1 * variance
        factor = lax.rsqrt(variance + 1e-3) * scale
        return x * factor - mean * factor, averages

    both, args = pulled_back(function), (SHORTCUT, X, SCALE)
    assert large_equations(both, *args) == BATCH_NORM
    assert_same(run(xdnn.accelerate(both), *args), run(both, *args))


def test_a_rounding_after_the_activation_writes_no_wide_copy():
    def function(*args):
        return nn.silu(linen(nn.GroupNorm, num_groups=2)(*args)).astype(BF16), ()

    both, args = pulled_back(function), (SHORTCUT.astype(BF16), X.astype(BF16), SCALE, BIAS)
    assert large_equations(both, *args) == GROUP_NORM
    assert_same(run(xdnn.accelerate(both), *args), run(both, *args), 0.03)


@pytest.mark.parametrize("argnums", [1, 3])
def test_any_input_may_be_the_only_one_that_is_differentiated(argnums):
    def loss(x, scale, bias, shortcut):
        return (nn.relu(keras(x, scale, bias) + shortcut) * X).sum()

    gradient, args = jax.grad(loss, argnums), (*ARGS, SHORTCUT)
    assert "batch_norm_backward" in operations(gradient, *args)
    assert_same(run(xdnn.accelerate(gradient), *args), run(gradient, *args))


def with_statistics(x, scale):
    mean, variance = x.mean((0, 1, 2)), x.var((0, 1, 2))
    return (x - mean) * lax.rsqrt(variance + 1e-5) * scale(mean), mean, variance


def scales_from_each_other(x):
    means = [each.mean((0, 1, 2)) for each in (x, x * x)]
    first, second = (
        (each - mean) * lax.rsqrt(each.var((0, 1, 2))) * other
        for each, mean, other in zip((x, x * x), means, means[::-1], strict=True)
    )
    return first * second


def with_differentiated_statistics(x):
    return functools.reduce(jnp.multiply, with_statistics(x, lambda _: SCALE))


@pytest.mark.parametrize(
    ("function", "inside"),
    [
        (with_differentiated_statistics, False),
        (with_differentiated_statistics, True),
        (scales_from_each_other, True),
        (lambda x: with_statistics(x, lambda mean: jnp.cos(lax.stop_gradient(mean)))[0], False),
        (lambda x: nn.relu(by_hand(x, SCALE, BIAS) + x), False),
    ],
)
def test_statistics_and_x_may_have_any_other_users(function, inside):
    check_against_float64(function, X, inside=inside)


def masked(x):
    return jax.nn.standardize(x, (0, 1, 2), where=X > -1)


def interleaved_groups(x):
    """Its statistics are those of neighbouring channels, and go to every third one."""
    grouped = x.reshape(6, 36, 3, 2)
    mean, variance = (jnp.tile(f(grouped, (1, 3)), 2)[:, None, None] for f in (jnp.mean, jnp.var))
    return (x - mean) * lax.rsqrt(variance)


def variance_of_each_example(x):
    centred = x - x.mean((1, 2), keepdims=True).mean(0, keepdims=True)
    return centred * lax.rsqrt((centred**2).mean((1, 2), keepdims=True))


@pytest.mark.parametrize("function", [masked, interleaved_groups, variance_of_each_example])
def test_a_near_miss_stays_as_written(function):
    assert not operations(function, X)


@pytest.mark.parametrize(
    ("norm", "expected"),
    [
        (equinox_batch_norm, BATCH_NORM),
        (equinox_group_norm, GROUP_NORM),
        (functools.partial(equinox_group_norm, groups=6), GROUP_NORM),
    ],
)
def test_the_images_of_a_channels_first_model_stay_channels_last(norm, expected):
    def function(x, w):
        convolve = jax.vmap(lambda example: conv_first(example[None], w)[0])
        y = convolve(x)
        return convolve(nn.relu(y + norm(convolve(y), SCALE, BIAS)))

    both, args = with_gradients(function), random((2, 6, 5, 5), (6, 6, 3, 3))
    assert [name for name in operations(both, *args) if "norm" in name] == expected
    copies = transposed_copies(xdnn.accelerate(both), *args)
    assert sum(5 in shape for shape in copies) == 4  # x, y and their cotangents.
