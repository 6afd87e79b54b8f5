"""Layer norm and RMS norm are recognised on both sides of `grad`, and nothing else is."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_xpu_dnn as xdnn
from tests.harness import BF16, F16, F32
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
ARGS = X, SCALE, BIAS = random((8, 8, 8), (8,), (8,))
LAYER_NORM = ["layer_norm", "layer_norm_backward"]
RMS_NORM = ["rms_norm", "rms_norm_backward"]


def mean(x, axis=-1):
    return x.mean(axis, keepdims=True)


def var(x, axis=-1, **options):
    return x.var(axis, keepdims=True, **options)


def plain(x, scale, bias):
    return (x - mean(x)) / jnp.sqrt(var(x) + 1e-5) * scale + bias


def linen(kind, **options):
    def function(x, scale, bias):
        return kind(**options).apply({"params": {"scale": scale, "bias": bias}}, x)

    return function


def nnx_norm(name, **options):
    def function(x, scale, bias):
        nnx = pytest.importorskip("flax.nnx", exc_type=Exception)
        layer = getattr(nnx, name)(8, rngs=nnx.Rngs(0), **options)
        layer.scale[...] = scale.astype(F32)
        if name == "LayerNorm":
            layer.bias[...] = bias.astype(F32)
        return layer(x)

    return function


def equinox(kind):
    def function(x, scale, bias):
        layer = eqx.tree_at(lambda each: (each.weight, each.bias), kind(8), (scale, bias))
        return jax.vmap(jax.vmap(layer))(x)

    return function


def keras(x, scale, bias):
    factor = lax.rsqrt(var(x) + 1e-3) * scale
    return x * factor + (-mean(x) * factor + bias)


def tensorflow(x, scale, bias):
    factor = lax.rsqrt(var(x) + 1e-3) * scale
    return x * factor + (bias - mean(x) * factor)


def llama(x, scale, bias):
    wide = x.astype(jnp.promote_types(x.dtype, F32))
    return scale * (wide * lax.rsqrt(mean(wide**2) + 1e-6)).astype(x.dtype)


def gemma(x, scale, bias):
    return x * jnp.reciprocal(jnp.sqrt(mean(jnp.square(x)) + 1e-6)) * (1 + scale)


def adaptive(x, scale, bias):
    scale, bias = jnp.outer(bias, scale), jnp.outer(scale, scale)
    return jax.nn.standardize(x) * (1 + scale[:, None]) + bias[:, None]


def shared_cast(x, scale, bias):
    wide = x.astype(jnp.promote_types(x.dtype, F32))
    return plain(wide, scale, bias) * wide


def shared_moves(x, scale, bias):
    x, scale = x.swapaxes(0, 1), scale[None, None]
    return x + plain(x, scale, bias) * jnp.sin(x * scale)


def two_norms(x, scale, bias):
    return jnp.sin(plain(x, scale, bias)) + plain(x, bias, scale)


SPELLINGS = {
    "linen": (linen(nn.LayerNorm), LAYER_NORM),
    "linen, two passes": (linen(nn.LayerNorm, use_fast_variance=False), LAYER_NORM),
    "linen, bare": (linen(nn.LayerNorm, use_scale=False, use_bias=False), LAYER_NORM),
    "linen, two axes": (linen(nn.LayerNorm, reduction_axes=(1, 2)), LAYER_NORM),
    "linen, RMS": (linen(nn.RMSNorm), RMS_NORM),
    "equinox": (equinox(eqx.nn.LayerNorm), LAYER_NORM),
    "equinox, RMS": (equinox(eqx.nn.RMSNorm), RMS_NORM),
    "keras": (keras, LAYER_NORM),
    "tensorflow": (tensorflow, LAYER_NORM),
    "adaLN": (adaptive, LAYER_NORM),
    "epsilon outside": (
        lambda x, scale, bias: scale * (x - mean(x)) / (x.std(-1)[..., None] + 0.1) + bias,
        LAYER_NORM,
    ),
    "power": (lambda x, scale, _: x * ((x * x).sum(2)[..., None] / 8) ** -0.5 * scale, RMS_NORM),
    "gemma": (gemma, RMS_NORM),
    "operands with other users": (shared_moves, LAYER_NORM),
    "two of one array": (two_norms, sorted(2 * LAYER_NORM)),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_is_replaced_in_both_passes(name):
    function, expected = SPELLINGS[name]
    assert operations(with_gradients(function), *ARGS) == expected
    assert not {"sqrt", "rsqrt", "pow", "div"} & {*check_against_float64(function, *ARGS)}


@pytest.mark.parametrize(
    ("function", "dtype", "expected"),
    [
        (linen(nn.LayerNorm, dtype=BF16), BF16, LAYER_NORM),
        (linen(nn.RMSNorm, dtype=F16), F32, RMS_NORM),
        (nnx_norm("LayerNorm", dtype=F16), F16, LAYER_NORM),
        (nnx_norm("RMSNorm"), F32, RMS_NORM),
        (equinox(eqx.nn.LayerNorm), BF16, LAYER_NORM),
        (llama, BF16, RMS_NORM),
        (shared_cast, BF16, LAYER_NORM),
        (lambda x, *others: plain(x, *(each.astype(BF16) for each in others)), BF16, LAYER_NORM),
    ],
)
def test_mixed_precision(function, dtype, expected):
    args, both = (X.astype(dtype), SCALE, BIAS), with_gradients(function)
    assert operations(both, *args) == expected
    assert_same(run(xdnn.accelerate(both), *args), run(both, *args), 0.03)


def test_a_cast_that_others_use_too_keeps_its_one_rounding():
    gradient = jax.grad(xdnn.accelerate(lambda x: shared_cast(x, SCALE, BIAS).sum()))
    (backward,) = (x for x in equations(gradient, X.astype(BF16)) if "backward" in x.primitive.name)
    assert backward.outvars[0].aval.dtype == F32


@pytest.mark.parametrize("inside", [False, True])
def test_flat_rows_zeros_and_large_offsets(inside):
    x = X.at[0].set(0).at[1].set(3).at[2].add(1000)
    function = linen(nn.LayerNorm, epsilon=1e-2)
    assert "rsqrt" not in check_against_float64(
        function, x, *ARGS[1:], inside=inside, tolerance=1e-4
    )


@pytest.mark.parametrize("argnums", [0, 1, (1, 2)])
@pytest.mark.parametrize("function", [linen(nn.LayerNorm), keras])
def test_any_inputs_may_be_differentiated_and_the_result_unused(function, argnums):
    gradient = jax.grad(lambda *args: (function(*args) * X).sum(), argnums)
    assert operations(gradient, *ARGS) == ["layer_norm_backward"]
    assert_same(run(xdnn.accelerate(gradient), *ARGS), run(gradient, *ARGS))


def test_one_row():
    args = X[0, :1], SCALE, BIAS
    assert operations(with_gradients(plain), *args) == LAYER_NORM
    check_against_float64(plain, *args)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, scale: plain(x, scale, jnp.full_like(scale, 0.5)), LAYER_NORM),
        (lambda x, scale: plain(x, scale, jnp.ones_like(x)), LAYER_NORM),
        (lambda x, scale: x * (jnp.full_like(scale, 2) / jnp.sqrt(mean(x * x))), []),
    ],
)
def test_a_parameter_may_be_filled_with_a_constant(function, expected):
    assert operations(with_gradients(function), X, SCALE) == expected
    check_against_float64(function, X, SCALE)


def test_the_statistics_may_have_other_users():
    def function(x, scale):
        centre, variance = mean(x), var(x)
        return ((x - centre) * lax.rsqrt(variance + 1e-5) * scale * X).sum(), (centre, variance)

    step = jax.value_and_grad(function, (0, 1), has_aux=True)
    assert operations(step, X, SCALE) == LAYER_NORM
    assert_same(run(xdnn.accelerate(step), X, SCALE), run(step, X, SCALE))


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_a_residual_sum_and_an_activation_fuse(activation, inside):
    def function(x, scale, bias):
        total = x + jnp.sin(x)
        return total * jnp.sin(getattr(nn, activation)(plain(total, scale, bias)))

    both = with_gradients(xdnn.accelerate(function) if inside else function)
    assert [record.steps for record in xdnn.explain(both)(*ARGS)] == [(activation,), ("add",)]
    calls = (eqn.params.get("call") for eqn in equations(xdnn.accelerate(both), *ARGS))
    assert next(filter(None, calls)).problem.has_residual
    check_against_float64(function, *ARGS, inside=inside)


def test_a_scale_that_follows_from_the_sum_keeps_the_sum_apart():
    def function(x, scale, bias):
        total = x + jnp.sin(x)
        return plain(total, total[0, 0] * scale, bias)

    assert operations(with_gradients(function), *ARGS) == LAYER_NORM
    check_against_float64(function, *ARGS)


def test_a_sum_of_weak_type_keeps_it():
    def function(x):
        return (total := x + x), xdnn.rms_norm(total)

    assert jax.eval_shape(xdnn.accelerate(function), jnp.full((8, 8), 1.0))[0].weak_type


def test_a_norm_that_is_added_to_its_sum_runs_once():
    def function(x, scale):
        y, total = xdnn.layer_norm(x, scale, residual=x)
        return y + total

    assert operations(function, X, SCALE) == ["layer_norm"]
    assert_same(run(xdnn.accelerate(function), X, SCALE), plain(2 * X, SCALE, 0) + 2 * X)


def standardized(x, centre=None, variance=None, epsilon=1e-5):
    centre, variance = (
        mean(x) if centre is None else centre,
        var(x) if variance is None else variance,
    )
    return (x - centre) * lax.rsqrt(variance + epsilon)


NEAR_MISSES = {
    "ddof": lambda x: standardized(x, variance=var(x, ddof=1)),
    "mask": lambda x: jax.nn.standardize(x, where=X > -1),
    "mean of another axis": lambda x: standardized(x, mean(x, 1)),
    "variance of more axes": lambda x: standardized(x, variance=var(x, (1, 2))),
    "mean broadcast the wrong way": lambda x: standardized(x, x.mean(-1)),
    "mean of another array": lambda x: standardized(x, mean(jnp.sin(x))),
    "variance of another array": lambda x: standardized(x, variance=var(x.mT)),
    "not centred": lambda x: x * lax.rsqrt(var(x) + 1e-5),
    "a sum for the mean": lambda x: x * lax.rsqrt((x * x).sum(-1, keepdims=True)),
    "traced epsilon": lambda x: standardized(x, epsilon=x[0, 0, 0] ** 2),
    "negative epsilon": lambda x: standardized(x, epsilon=-1e-5),
    "floor for the variance": lambda x: standardized(x, variance=jnp.maximum(var(x), 0.5)),
    "rounded mean": lambda x: standardized(x, mean(x).astype(BF16).astype(F32)),
    "half a scale": lambda x: x * (lax.rsqrt(var(x)) * SCALE) - mean(x) * lax.rsqrt(var(x)),
    "deviation in use": lambda x: (x - mean(x)) / (std := jnp.sqrt(var(x))) * jnp.sin(std),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_stays_as_written(name):
    assert not operations(NEAR_MISSES[name], X)


def test_statistics_over_the_first_axis_are_a_batch_norm():
    function = functools.partial(jax.nn.standardize, axis=0)
    assert operations(function, X) == ["batch_norm"]
    assert_same(xdnn.accelerate(function)(X), function(X))


def test_what_has_no_kernel_stays_as_written(x64):
    both = with_gradients(plain)
    assert not operations(both, *(x.astype(np.float64) for x in ARGS))
    assert not operations(lambda x: jax.nn.standardize(x.astype(np.float64)).astype(F32), X)
    with xdnn.use_backend("xla"):
        assert not operations(both, *ARGS)


@jax.custom_jvp
def doubled_gradient(x):
    return x


doubled_gradient.defjvps(lambda dx, *_: 2 * dx)


def with_stopped_mean(x):
    return standardized(x, lax.stop_gradient(mean(x)))


def with_differentiated_variance(x):
    return standardized(x, variance=(variance := var(x))) + jnp.sin(variance) * x


@pytest.mark.parametrize(
    "function",
    [
        with_stopped_mean,
        with_differentiated_variance,
        lambda x: standardized(x, variance=doubled_gradient(var(x))),
        lambda x: standardized(x) * (row := x[0, 0]) + row,
        lambda x: standardized(x) + standardized(x),
    ],
)
def test_another_backward_pass_keeps_its_gradient(function):
    check_against_float64(function, X)


def scanned(x, scale, bias, wrap=lambda f: f):
    body = wrap(lambda x, _: (jnp.sin(plain(x, scale, bias)), None))
    return lax.scan(body, x, length=2)[0]


def checkpointed(policy):
    return jax.checkpoint(lambda *args: jnp.sin(plain(*args)), policy=policy)


@jax.custom_jvp
def with_a_rule(x, scale, bias):
    return plain(x, scale, bias)


# This rule is a layer norm with tangents for its parameters, and it gets transposed.
with_a_rule.defjvp(lambda args, dots: (with_a_rule(*args), plain(args[0], *dots[1:])))


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize(
    ("function", "has_backward"),
    [
        (functools.partial(scanned, wrap=jax.checkpoint), {False, True}),
        (checkpointed(jax.checkpoint_policies.dots_saveable), {False, True}),
        (with_a_rule, set()),
    ],
    ids=["scan of checkpoint", "policy", "custom_jvp"],
)
def test_nested_programs(function, has_backward, inside):
    names = check_against_float64(function, *ARGS, inside=inside, tolerance=1e-4)
    assert ("jax_xpu_dnn_layer_norm_backward" in names) == (inside in has_backward)


def test_second_derivatives_and_gradients_for_each_example():
    def loss(x, scale):
        return jnp.sin(plain(x, scale, BIAS)).sum()

    def penalty(x, scale):
        return (jax.grad(loss)(x, scale) ** 2).sum()

    for function in jax.grad(penalty, (0, 1)), jax.vmap(jax.grad(loss, (0, 1)), (0, None)):
        assert_same(run(xdnn.accelerate(function), X, SCALE), run(function, X, SCALE), 1e-4)


def test_the_channels_of_a_channels_first_convolution_are_not_transposed():
    def function(x, w):
        y = conv_first(x, w)
        y = (y - mean(y, 1)) * lax.rsqrt(var(y, 1) + 1e-5) * SCALE[:, None, None]
        return conv_first(y * jnp.sin(y), w)

    both, args = with_gradients(function), random((2, 8, 5, 5), (8, 8, 3, 3))
    assert [name for name in operations(both, *args) if "norm" in name] == LAYER_NORM
    copies = transposed_copies(xdnn.accelerate(both), *args)
    assert sum(5 in shape for shape in copies) == 4  # x, y and their cotangents.
    check_against_float64(function, *args)
