"""A differentiated loop or branch is two equations, whose programs are rewritten together."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jax_xpu_dnn as xdnn
from tests.transform.checks import (
    assert_same,
    check_blocks,
    conv_first,
    equations,
    random,
    run,
    with_gradients,
)

pytestmark = [
    pytest.mark.blocks,
    pytest.mark.usefixtures("native"),
]

# Four steps, and all other axes alike, so that a wrong one goes unnoticed by JAX.
X, SCALES, BIAS = random((4, 4, 4), (4, 4), (4,))
# The first channel is flat and has no bias, so that each ReLU is exactly at its kink there.
X, BIAS = X.at[..., 0].set(0), BIAS.at[0].set(0)


def norm(x, scale, bias, axes=(0, 1)):
    mean, variance = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
    return (x - mean) * lax.rsqrt(variance + 1) * scale + bias


def layers(x, scales, bias, activation=nn.relu, **options):
    def step(x, scale):
        return activation(norm(jnp.sin(x), scale, bias) + x), None

    return lax.scan(step, x, scales, **options)[0]


def with_stacked_results(x, scales, bias):
    def step(carry, scale):
        y = nn.gelu(norm(carry[0], scale, bias, -1))
        return (y, carry[1] + 1), (y[0] * carry[1], jnp.cos(y))

    (y, _), (rows, _) = lax.scan(step, (x, 0), scales)
    return y + rows


def branches(x, scales, bias):
    def first(x):
        return nn.relu(norm(x, scales[0], bias))

    index = 2 * (x[0, 0, 0] > 1).astype(int)
    return lax.switch(index, [first, jnp.sin, lambda x: norm(x * x, scales, bias, -1)], x)


def two_directions(x, scales, bias):
    def sweep(rows, reverse):
        def step(state, row):
            return (y := norm(state + row, scales, bias, -1)), y

        return lax.scan(step, scales, rows, reverse=reverse)[1]

    return sweep(sweep(x, False), True)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda *args: layers(*args, nn.relu6, reverse=True, unroll=2), ["batch_norm"]),
        (with_stacked_results, ["layer_norm"]),
        (lambda x, *others: branches(x + 2, *others), ["batch_norm", "layer_norm"]),
        (two_directions, ["layer_norm"] * 2),
    ],
    ids=["reversed", "stacked", "branches", "two directions"],
)
def test_a_block_is_replaced_in_both_equations(function, expected):
    found = check_blocks(with_gradients(function), X, SCALES, BIAS)
    assert found == sorted(expected + [f"{name}_backward" for name in expected])


def stacked(function, *args):
    """The shapes of the first loop's results."""
    loop = next(eqn for eqn in equations(function, *args) if eqn.primitive.name == "scan")
    return sorted(var.aval.shape for var in loop.outvars)


@pytest.mark.parametrize("activation", [nn.relu, nn.relu6])
def test_a_loop_saves_only_what_the_new_backward_pass_reads(activation):
    def function(x, scales):
        return lax.scan(lambda x, s: (activation(norm(x, s, BIAS)), None), x, scales[:3])[0]

    shapes = stacked(xdnn.accelerate(with_gradients(function)), X, SCALES)
    # Besides the statistics, there are each step's x and the carry.
    assert [shape for shape in shapes if shape != (3, 4)] == [(3, *X.shape), X.shape]


def test_transposed_weights_are_not_saved_for_each_step():
    def function(x, w):
        return lax.scan(lambda x, _: (jnp.tanh(conv_first(x, w)), None), x, length=7)[0]

    both, args = with_gradients(function), random((2, 4, 5, 5), (4, 4, 3, 3))
    args[1] /= 6
    assert not [shape for shape in stacked(xdnn.accelerate(both), *args) if 3 in shape]
    assert_same(run(xdnn.accelerate(both), *args), run(both, *args))


def test_a_pair_without_anything_to_rewrite_stays_as_it_is():
    both = with_gradients(lambda x: lax.scan(lambda x, _: (nn.relu(x), None), x, length=2)[0])
    assert stacked(xdnn.accelerate(both), X) == stacked(both, X)


def test_the_gradient_of_a_rewritten_pair():
    def loop(x):
        return lax.scan(
            lambda x, s: (x * lax.rsqrt((x * x).mean(-1, keepdims=True)) * s, None), x, SCALES
        )[0]

    def gradient(x):
        return jax.grad(lambda x: jnp.sin(loop(x)).sum())(x)

    expected = run(with_gradients(gradient), X)
    assert_same(run(with_gradients(xdnn.accelerate(gradient)), X), expected)


def in_shard_map(function, **options):
    mesh = jax.make_mesh((1,), ("data",), (jax.sharding.AxisType.Auto,))
    specs = {"in_specs": (jax.P("data"), jax.P(), jax.P()), "out_specs": jax.P("data")}
    return jax.shard_map(function, mesh=mesh, **specs, **options)


@pytest.mark.parametrize(("function", "check_vma"), [(layers, True), (branches, False)])
def test_pairs_within_a_pair_of_shard_maps(function, check_vma):
    both = with_gradients(in_shard_map(function, check_vma=check_vma))
    assert "batch_norm_backward" in check_blocks(both, X, SCALES, BIAS)


def test_a_loop_keeps_its_side_effects():
    seen = []

    def step(x, scale):
        jax.debug.callback(seen.append, scale)
        return norm(x, scale, BIAS), None

    both = with_gradients(lambda x: lax.scan(step, x, SCALES)[0])
    jax.block_until_ready(run(xdnn.accelerate(both), X))
    jax.effects_barrier()
    assert len(seen) == len(SCALES)


def test_a_maximum_beside_a_mask_keeps_its_own_derivative():
    def sweep(rows, reverse):
        def step(_, row):
            return None, jnp.maximum(row, 0) @ SCALES + (row > 0)

        return lax.scan(step, None, rows, reverse=reverse)[1]

    def function(x):
        return sweep(sweep(x, False), True)

    assert_same(run(with_gradients(xdnn.accelerate(function)), X), run(with_gradients(function), X))
