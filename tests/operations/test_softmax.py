"""The softmax that `accelerate` calls: values against NumPy, and derivatives against JAX's."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_xpu_dnn as xdnn
from jax_xpu_dnn.api.softmax import softmax
from tests import oracle
from tests.harness import BF16, F16, F32, assert_close, custom_calls, random, randoms

pytestmark = pytest.mark.blocks


def ours(x, scale=1.0, dtype=None):
    return softmax(x, scale=scale, out_dtype=dtype or x.dtype, recognised=False)


def check(backend, cases, scale=1.0):
    """Both passes of each `(x, dy)`. Every probability must have a small relative error."""

    def both_passes(x, dy):
        y, pull_back = jax.vjp(functools.partial(ours, scale=scale, dtype=dy.dtype), x)
        return y, *pull_back(dy)

    for label, results in backend.results(lambda c: [both_passes(*x) for x in c], cases).items():
        for (x, dy), (y, dx) in zip(cases, results, strict=True):
            where, info = f"{x.shape} on {label}", jnp.finfo(y.dtype)
            wanted, rounding = oracle.softmax(x, scale), float(info.eps) / 2
            np.testing.assert_allclose(
                oracle.real(y), wanted, rounding + 2e-6, float(info.tiny), err_msg=where
            )
            # The derivative starts from probabilities that are no coarser than x.
            saved = y if y.dtype in (x.dtype, F32) else wanted.astype(x.dtype)
            assert_close(dx, oracle.softmax_backward(saved, dy, scale), where, slack=1e-6)


@pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=str)
def test_lengths_around_vectors_blocks_and_segments(native, dtype):
    lengths = [1, 2, 7, 8, 9, 15, 16, 17, 31, 32, 33, 197, 1024, 2049, 4096, 4097]
    shapes = [(3, length) for length in lengths] + [(2, 65, 10), (1100, 49), (50,)]
    check(native, [randoms(shape, shape, dtype=dtype) for shape in shapes])


def test_mixed_types(native):
    types = [(F32, BF16), (BF16, F32), (F16, F32), (F32, F16)]
    check(native, [(random((5, 41), a), random((5, 41), b, seed=1)) for a, b in types])


@pytest.mark.parametrize("scale", [0.125, -2.0, 0.0])
def test_scales_large_means_masks_and_nan(backend, scale):
    x, dy = randoms((10, 37), (10, 37))
    x[0], x[1], x[2] = x[0] + 1e4, -1e30, -np.inf
    x[3, 1:], x[4, ::2], x[5, -1], x[7, 0], x[8, 20:] = -np.inf, -1e9, np.nan, np.inf, -200
    check(backend, [(x, dy)], scale)


def test_a_long_row_whose_terms_all_round_alike(native):
    x = np.full((1, 1_000_003), -0.3, F32)
    x[0, 5] = 0
    check(native, [(x, random(x.shape))])


def test_a_dominant_value_keeps_its_gradient_in_bf16(backend):
    x, dy = np.array([7, 0], BF16), np.array([1, 0.5], BF16)
    wanted = oracle.softmax_backward(oracle.softmax(x), dy)
    for (dx,) in backend.results(lambda x: jax.vjp(ours, x)[1](dy), x).values():
        np.testing.assert_allclose(oracle.real(dx), wanted, rtol=2**-7)


def test_transformations(native):
    def transformed(function, x):
        def loss(x):
            return (jnp.sin(function(x)) * jnp.arange(5)).sum()

        def tangent(x):
            return jax.jvp(function, (x,), (jnp.cos(x),))[1]

        second = jax.grad(lambda x: (jax.grad(loss)(x) ** 2).sum())(x)
        return tangent(x), second, jax.hessian(loss)(x), jax.vmap(jax.grad(loss), 1)(x.T)

    functions = functools.partial(ours, scale=0.5), lambda x: jax.nn.softmax(0.5 * x)
    native.check_like(*(functools.partial(transformed, f) for f in functions), [random((3, 5))])


def test_empty_arrays(backend):
    arrays = [np.zeros(shape, F32) for shape in itertools.permutations((0, 3))]
    backend.check(lambda xs: [jax.grad(lambda x: ours(x).sum())(x) for x in xs], [arrays], arrays)


def test_training_runs_two_kernels_and_explain_lists_them(native):
    x, gradient = random((6, 16)), jax.grad(lambda x: (ours(x) ** 2).sum())
    assert len(custom_calls(native.compile(gradient, x))) == 2
    assert [record.op for record in xdnn.explain(gradient)(x)] == ["softmax", "softmax_backward"]
