"""Chains of convolutions that run depth first, and layers that overwrite their residual."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify

import jax_xpu_dnn as xdnn
from tests.freezing.frozen_checks import assert_identical, check
from tests.harness import BF16, F32, assert_close, random, using_isa
from tests.transform.checks import assert_same, equations

pytestmark = [
    pytest.mark.usefixtures("native"),
    pytest.mark.cpu_kernels("only they run chains"),
]

WIDE = 80


def conv(x, w, stride=1, padding="SAME", dilation=1):
    axes, names = x.ndim - 2, "HWD"[: x.ndim - 2]
    numbers = f"N{names}C", f"{names}IO", f"N{names}C"
    groups = x.shape[-1] // w.shape[-2]
    return lax.conv_general_dilated(
        x, w, [stride] * axes, padding, None, [dilation] * axes, numbers, groups
    )


def block_weights(kernel, dtype=F32):
    ones = (1,) * len(kernel)
    shapes = (*ones, 8, WIDE), (WIDE,), (*kernel, 1, WIDE), (*ones, WIDE, 8)
    return [(random(shape, seed=i) / 3).astype(dtype) for i, shape in enumerate(shapes)]


def block(weights, x, **options):
    expand, bias, taps, project = weights
    y = conv(jax.nn.relu6(conv(x, expand) + bias), taps, **options)
    y = conv(jax.nn.silu(y), project)
    return x + y if x.shape == y.shape else y


def chain_lengths(frozen, *args):
    found = (x for x in equations(frozen, *args) if x.primitive.name.endswith("convolution_chain"))
    return [len(eqn.params["jaxpr"].eqns) for eqn in found]


@pytest.mark.parametrize(
    ("shape", "kernel", "options"),
    [
        ((1, 131, 90, 8), (3, 3), {}),
        ((3, 101, 47, 8), (5, 5), {"stride": 2}),
        ((1, 130, 90, 8), (3, 2), {"padding": "VALID", "dilation": 2}),
        ((2, 7001, 8), (7,), {"padding": [(6, 0)]}),
        ((1, 4, 900, 8), (3, 3), {}),  # Too few rows to share out.
    ],
)
def test_a_block_is_one_chain(shape, kernel, options):
    x = random(shape)
    x[0, shape[1] // 2 :, :3] = 0
    frozen = check(lambda w, x: block(w, x, **options), block_weights(kernel), x)
    assert chain_lengths(frozen, x) == [3]
    assert "convolution_chain" in jax.jit(frozen).lower(x).as_text()
    assert len(xdnn.explain(frozen)(x)) == 3


def test_explain_names_a_chains_layers_and_profile_times_them_together(tmp_path):
    def named(weights, x):
        for name, w in zip(("expand", "taps", "project"), weights, strict=True):
            with jax.named_scope(f"block/{name}"):
                x = conv(x, w)
        return x

    expand, _, *others = block_weights((3, 3))
    x = random((1, 131, 90, 8))
    frozen = check(named, [expand, *others], x)
    records = xdnn.explain(frozen)(x)
    assert [each.layer for each in records] == ["block/expand", "block/taps", "block/project"]
    (row,) = (each for each in xdnn.profile(frozen, runs=1)(x) if each.op != "other")
    assert (row.layer, row.op) == ("block/expand to block/project", "convolution_chain")
    assert row.flops == 2 * 131 * 90 * WIDE * (8 + 9 + 8) and row.seconds > 0
    frozen.save(tmp_path / "model", x)
    assert row.op in [each.op for each in xdnn.profile(xdnn.load(tmp_path / "model"), runs=1)(x)]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_an_image_has_the_same_bits_in_a_chain_and_by_itself(dtype):
    x = random((40, 20, 20, 8), dtype)
    x[1, 7, 7] = np.nan
    frozen = xdnn.freeze(block, block_weights((3, 3), dtype))
    assert (chain_lengths(frozen, x), chain_lengths(frozen, x[:2])) == ([3], [])
    assert_identical(np.float32(frozen(x)[:2]), np.float32(frozen(x[:2])))


@pytest.mark.slow
def test_a_chain_under_transformations(tmp_path):
    weights, xs = block_weights((3, 3)), random((2, 1, 70, 60, 8))
    frozen = xdnn.freeze(block, weights)
    assert chain_lengths(frozen, xs[0]) == [3]

    def stock(x):
        return block(weights, x)

    for transform in jax.vmap, lambda f: jax.grad(lambda xs: jnp.sin(f(xs[0])).sum()):
        assert_same(jax.jit(transform(frozen))(xs), jax.jit(transform(stock))(xs), 2e-5)
    error, _ = checkify.checkify(frozen, checkify.nan_checks)(xs[0] * np.nan)
    assert "nan" in error.get()
    frozen.save(tmp_path / "model", xs[0])
    with using_isa("portable"):
        assert_same(xdnn.load(tmp_path / "model")(xs[:, 0]), stock(xs[:, 0]), 2e-5)


def test_a_chain_under_fast_math(fast_math):
    x = random((1, 70, 60, 8))
    assert chain_lengths(check(block, block_weights((3, 3)), x), x) == [3]


def test_a_chain_ends_at_a_result_that_is_read_twice_and_before_a_window_of_padding():
    def fn(weights, x):
        expand, _, taps, project = weights
        wide = conv(x, expand)
        padded = conv(conv(wide, taps), taps, padding=[(3, 3), (1, 1)])
        return wide, conv(padded, project)

    x = random((1, 70, 60, 8))
    assert chain_lengths(check(fn, block_weights((3, 3)), x), x) == []


@pytest.mark.parametrize("depth", [20, 576, 700])
def test_a_result_overwrites_only_a_residual_that_nothing_else_needs(depth):
    def fn(weights, x):
        first, narrow, widen, square = weights
        y = x @ first
        z = jax.nn.relu(jnp.tanh(y @ narrow) @ widen + y)  # The last reader of y.
        return z @ square + z, jnp.tanh(z @ narrow) @ widen + x

    shapes = (48, 48), (48, depth), (depth, 48), (48, 48)
    x = jnp.asarray(random((50, 48)))
    frozen = check(fn, [random(shape, seed=i) / 7 for i, shape in enumerate(shapes)], x)
    assert_close(x, random((50, 48)))
    aliases = jax.jit(frozen).lower(x).as_text().count("output_operand_alias<")
    assert aliases == (depth <= 576)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("columns", [40, 48, 96, 104])
def test_any_steps_read_an_overwritten_operand_once(columns, dtype):
    def fn(weights, x):
        first, second, bias = weights
        y = x @ first
        y = y + 0.5 * (x @ second + bias)
        return y * jax.nn.sigmoid(x @ second[::-1])

    shapes = (33, 40), (40, columns), (40, columns), (columns,)
    x, *weights = (jnp.asarray(random(shape, dtype, i)) / 2 for i, shape in enumerate(shapes))
    frozen = check(fn, weights, x, tolerance=2e-5 if dtype == F32 else 2e-2)
    assert "output_operand_alias<" in jax.jit(frozen).lower(x).as_text()


def test_a_residual_that_xla_finds_equal_to_the_input_stays_right():
    def fn(w, x):
        return conv(jnp.sin(x), w) + jnp.sin(x)

    x = random((1, 9, 9, 32))
    frozen = check(fn, random((3, 3, 32, 32)) / 7, x)
    assert "output_operand_alias<" in jax.jit(frozen).lower(x).as_text()
