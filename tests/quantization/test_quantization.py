"""`Quantized`, `quantize`, and the operations on 8-bit operands with scales and zero points."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_xpu_dnn as xdnn
from tests import oracle
from tests.cases import Case
from tests.harness import (
    BF16,
    F32,
    I8,
    U8,
    assert_close,
    random,
    randoms,
    through_epilogue,
    with_gradients,
)
from tests.strategies import cases


def quantized(shape, dtype, parameters=(), seed=0):
    """Scales are powers of two, so that an exact sum gives an exact result."""
    scale = 2.0 ** -(random(parameters, U8, seed) % 3 + 4.0)
    return xdnn.Quantized(random(shape, dtype, seed), scale, random(parameters, dtype, seed + 1))


@pytest.mark.parametrize(("axis", "reduced"), [(None, None), (-1, (0, 1)), ((0, 2), 1)], ids=str)
@pytest.mark.parametrize("dtype", [I8, U8], ids=str)
def test_quantize_computes_scale_and_zero_point(dtype, axis, reduced):
    x = random((3, 20, 4)) + np.float32([0, 5, -5, 1])
    low, high = (f(x, reduced, keepdims=axis is not None, initial=0) for f in (np.min, np.max))
    scale = np.maximum(high, -low) / 127 if dtype == I8 else (high - low) / 255
    zero_point = np.zeros_like(scale) if dtype == I8 else np.rint(-low / scale)
    q = jax.jit(functools.partial(xdnn.quantize, dtype=dtype, axis=axis))(x)
    assert (q.shape, q.ndim, q.dtype) == (x.shape, 3, dtype)
    assert_close(q.scale, scale, slack=1e-8)
    assert_close(q.zero_point, zero_point)
    assert_close(q.values, oracle.requantize(oracle.real(x), scale, zero_point, dtype))


@pytest.mark.parametrize("dtype", [I8, U8], ids=str)
def test_zeros_get_scale_1(dtype):
    q = xdnn.quantize(np.zeros(3), dtype)
    assert (q.scale, q.zero_point, q.values.tolist()) == (1, 0, [0, 0, 0])


def test_quantize_with_given_parameters():
    x = np.float32([-1, 1, 3, 5, 1e9, -np.inf, np.nan])
    assert xdnn.quantize(x, U8, scale=2, zero_point=10).values.tolist() == [
        10,
        10,
        12,
        12,
        255,
        0,
        10,
    ]
    assert xdnn.quantize(x[:4], "uint8", scale=0.5).zero_point == 2
    assert xdnn.quantize(x[:4], scale=[1, 0.5]).values.tolist() == [-1, 1, 6, 10]


def test_dequantize_over_blocks():
    q = xdnn.Quantized(random((4, 6), U8), random((2, 3)), random((2,), U8))
    assert_close(q.dequantize(), oracle.dequantize(q))
    assert q.dequantize(BF16).dtype == BF16


def _check_quantized_layers(backend, case, x_type, w_type, x_parameters, w_varies):
    ones = (1,) * len(case.kernel)
    batch, groups = x_parameters
    x, y = (quantized(shape, x_type, (batch, *ones, groups)) for shape in (case.x, case.y))
    w = quantized(case.w, w_type, (*ones, 1, case.features if w_varies else 1), 2)
    w_t = quantized(
        case.w, w_type, (*ones, *((case.w[-2], case.groups) if w_varies else (1, 1))), 4
    )

    def layers(x, w, y, w_t):
        return xdnn.convolution(x, w, **case.options), xdnn.deconvolution(
            y, w_t, **case.transposed_options
        )

    expected = (
        oracle.convolution(oracle.dequantize(x), oracle.dequantize(w), **case.geometry),
        oracle.backward_data(oracle.dequantize(y), oracle.dequantize(w_t), case.x, **case.geometry),
    )
    arrange = [case.activations, case.weights] * 2
    args = [
        jax.tree.map(f, q) for f, q in zip(arrange, jax.device_get((x, w, y, w_t)), strict=True)
    ]
    backend.check(layers, args, list(map(case.activations, expected)), dtype=F32, slack=0)


@pytest.mark.parametrize("x_type", [U8, I8], ids=str)
@given(case=cases(), w_type=st.sampled_from([I8, U8]), data=st.data())
def test_scales_and_zero_points_on_any_geometry(native, x_type, case, w_type, data):
    x_parameters = [data.draw(st.sampled_from([n, 1])) for n in (case.x[0], case.groups)]
    _check_quantized_layers(native, case, x_type, w_type, x_parameters, data.draw(st.booleans()))


@pytest.mark.parametrize(
    "case",
    [
        Case((2, 17, 17, 130), 70, stride=2, padding=1, groups=2, layout="channels_first"),
        Case((2, 12, 13, 35), 35, padding=1, groups=35),
    ],
    ids=["grouped", "depthwise"],
)
def test_parameters_per_image_group_and_channel(backend, case):
    _check_quantized_layers(backend, case, U8, I8, (2, case.groups), w_varies=True)


@pytest.mark.parametrize(
    ("a_parameters", "b_parameters"),
    [((), ()), ((6, 1), (20,)), ((2, 1, 1, 1), (3, 1, 20)), ((2, 1, 3, 1), (1, 4))],
    ids=["tensor", "row_and_column", "batch", "blocks"],
)
def test_quantized_matmul(backend, a_parameters, b_parameters):
    a, b = quantized((2, 1, 6, 67), U8, a_parameters), quantized((3, 67, 20), I8, b_parameters, 2)
    backend.check(
        xdnn.matmul, (a, b), oracle.dequantize(a) @ oracle.dequantize(b), dtype=F32, slack=0
    )


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("groups", [1, 18])
def test_only_one_operand_quantized(backend, groups, dtype):
    case = Case((2, 6, 7, 18), 18, padding=1, groups=groups)
    floats = randoms(case.x, case.w, dtype=dtype)
    pairs = [(floats[0], quantized(case.w, I8, (18,))), (quantized(case.x, U8), floats[1])]
    backend.check(
        lambda pairs: [xdnn.convolution(*pair, **case.options) for pair in pairs],
        [pairs],
        [oracle.convolution(*map(oracle.dequantize, pair), **case.geometry) for pair in pairs],
        dtype=dtype,
    )


@pytest.mark.parametrize(("x_type", "out_dtype"), [(U8, None), (I8, None), (I8, U8)], ids=str)
def test_a_requantized_residual_layer(backend, x_type, out_dtype):
    case = Case((2, 7, 7, 5), 21, padding=1)
    x, w, skip = (
        quantized(case.x, x_type),
        quantized(case.w, I8, (21,), 2),
        quantized(case.y, U8, (3,), 4),
    )
    bias, scale = random((21,), I8), 2.0 ** (np.arange(21) % 3)

    def layer(x, w, bias, skip, scale):
        chain = [xdnn.Sum(skip), xdnn.Binary("max", skip)]
        y = xdnn.convolution(
            x,
            w,
            bias,
            padding=1,
            post_ops=chain,
            out_dtype=out_dtype,
            out_scale=scale,
            out_zero_point=7,
        )
        assert y.dtype == (out_dtype or x_type)
        return y

    v = oracle.convolution(oracle.dequantize(x), oracle.dequantize(w), **case.geometry) + bias
    v = np.maximum(v + oracle.dequantize(skip), oracle.dequantize(skip))
    expected = oracle.requantize(v, scale, 7, out_dtype or x_type), scale, 7
    backend.check(layer, (x, w, bias, skip, scale), expected)


def test_floats_requantize_to_int8_and_nan_gives_the_zero_point(backend):
    v = np.float32([np.nan, np.inf, -np.inf, 1, 3, -7])
    backend.check(
        lambda v: through_epilogue(v, out_scale=2, out_zero_point=-3).values,
        [v],
        np.array([-3, 127, -128, -2, -2, -6]),
        dtype=I8,
    )


def test_new_scales_and_zero_points_do_not_retrace(backend):
    traces = []

    @jax.jit
    def product(a, b):
        traces.append(None)
        return xdnn.matmul(a, b)

    ones = np.ones((2, 2), I8)
    results = [product(xdnn.Quantized(ones, s, z), ones)[0, 0] for s, z in ((1.0, 0), (0.5, -5))]
    assert (results, len(traces)) == ([2, 6], 1)


def test_a_traced_zero_point_out_of_range_gives_nan(backend):
    def product(zero_point):
        ones = np.ones((2, 2), I8)
        return xdnn.matmul(xdnn.Quantized(ones, 1.0, zero_point), ones)

    backend.check(product, [np.int32(70_000)], np.full((2, 2), np.nan))


def test_gradients_reach_scales_and_float_activations(backend):
    a, b = quantized((4, 6), U8, (4, 1)), quantized((6, 5), I8, (5,), 2)

    def gradients(matmul, read):
        def run(x, a_scale, b_scale):
            lhs = read(xdnn.Quantized(a.values, a_scale, a.zero_point))
            rhs = read(xdnn.Quantized(b.values, b_scale, b.zero_point))
            return matmul(lhs, rhs) + matmul(x, rhs)

        return with_gradients(run)

    backend.check_like(
        gradients(xdnn.matmul, lambda q: q),
        gradients(jnp.matmul, lambda q: (q.values.astype(F32) - q.zero_point) * q.scale),
        (random((4, 6)), a.scale, b.scale),
    )


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jit"])
@pytest.mark.parametrize(
    "rounding",
    [functools.partial(xdnn.quantize, scale=0.5), lambda v: through_epilogue(v, out_scale=0.5)],
    ids=["quantize", "out_scale"],
)
def test_rounding_refuses_derivatives_until_they_are_stopped(rounding, wrap):
    v = jnp.array([1.0, 2.2])
    with xdnn.use_backend("xla"):
        with pytest.raises(TypeError, match="stop_gradient"):
            jax.grad(wrap(lambda v: rounding(v).dequantize().sum()))(v)
        stopped = wrap(lambda v: v @ rounding(jax.lax.stop_gradient(v)).dequantize())
        assert jax.grad(stopped)(v).tolist() == [1, 2]


def test_the_gradient_of_a_block_scale_rounds_once(backend):
    a, values, cotangent = random((9, 5)), random((5, 64), I8), random((9, 64), seed=1)

    def gradient(scale):
        return jax.vjp(lambda s: xdnn.matmul(a, xdnn.Quantized(values, s)), scale)[1](cotangent)[0]

    terms = oracle.real(a) @ oracle.real(values) * cotangent
    backend.check(gradient, (np.ones((1, 8), BF16),), terms.reshape(9, 8, 8).sum((0, 2))[None])


def test_the_gradient_of_a_scale_for_each_group_rounds_once(backend):
    values, w, cotangent = random((3, 9, 8), I8), random((1, 4, 96)), random((3, 9, 96), seed=1)

    def gradient(scale):
        def layer(scale):
            return xdnn.convolution(xdnn.Quantized(values, scale), w, groups=2)

        return jax.vjp(layer, scale)[1](cotangent)[0]

    by_group = oracle.real(values).reshape(27, 2, 4), w.reshape(4, 2, 48)
    expected = np.einsum("mgc,cgn,mgn->g", *by_group, cotangent.reshape(27, 2, 48))
    backend.check(gradient, (np.ones((1, 1, 2), BF16),), expected[None, None])


def test_the_gradient_of_a_scale_that_mapped_zero_points_share_rounds_once(backend):
    a, values, cotangent = random((5,)), random((5, 16), I8), random((40, 16), seed=1)
    zero_points = np.arange(-20, 20, dtype=np.int32)

    def gradient(scale):
        def layers(scale):
            return jax.vmap(lambda z: xdnn.matmul(a, xdnn.Quantized(values, scale, z)))(zero_points)

        return jax.vjp(layers, scale)[1](cotangent)[0]

    terms = oracle.real(a) @ (oracle.real(values) - zero_points[:, None, None]) * cotangent
    backend.check(gradient, (np.ones((1, 16), BF16),), terms.sum(0)[None])


def test_the_gradient_of_a_scale_reads_unrounded_sums_in_a_bf16_layer(backend):
    a, values, cotangent = (
        random((9, 50), BF16),
        random((50, 16), I8),
        random((9, 16), BF16, seed=1),
    )

    def gradient(scale):
        return jax.vjp(lambda s: xdnn.matmul(a, xdnn.Quantized(values, s)), scale)[1](cotangent)[0]

    terms = oracle.real(a) @ oracle.real(values) * oracle.real(cotangent)
    backend.check(gradient, (np.ones((1, 16), np.float32),), terms.sum(0)[None])
