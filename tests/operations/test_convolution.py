"""Convolution and deconvolution: every pass and type, on drawn geometry."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from jax import lax

import jax_xpu_dnn as xdnn
from tests import oracle
from tests.cases import Case, check_float_passes, check_integer_passes
from tests.harness import BF16, F16, F32, F64, I8, U8, random, randoms
from tests.strategies import cases

NHWC = ("NHWC", "HWIO", "NHWC")


@given(case=cases())
def test_f32_passes(backend, case):
    check_float_passes(backend, case)


@pytest.mark.parametrize("dtype", [BF16, F16, F64], ids=str)
@given(case=cases())
def test_passes_in_the_other_float_types(native, dtype, case):
    check_float_passes(native, case, dtype)


@pytest.mark.parametrize("dtype", [BF16, F16, F64], ids=str)
def test_every_backend_rounds_each_type_once(backend, dtype):
    check_float_passes(backend, Case((2, 9, 8, 40), 6, stride=2, padding=1, groups=2), dtype)


@pytest.mark.parametrize(
    "types", [(I8, I8), (U8, I8), (I8, U8), (U8, U8)], ids="{0[0]}-{0[1]}".format
)
@given(case=cases())
def test_integer_sums_are_exact(native, types, case):
    check_integer_passes(native, case, *types)


@given(case=cases())
def test_deconvolution_with_its_named_gradients(native, case):
    x, w, dy, bias = randoms(case.y, case.w, case.x, case.x[-1:])
    options = case.transposed_options

    def passes(x, w, dy, bias):
        assert xdnn.deconvolution_output_shape(x.shape, w.shape, **options) == dy.shape
        assert xdnn.convolution_output_shape(dy.shape, w.shape, **case.options) == x.shape
        return (
            xdnn.deconvolution(x, w, bias, **options),
            xdnn.deconvolution_backward_data(dy, w, x.shape, **options),
            *xdnn.deconvolution_backward_weights(dy, x, w.shape, **options),
        )

    expected = (
        case.activations(oracle.backward_data(x, w, case.x, **case.geometry) + bias),
        case.activations(oracle.convolution(dy, w, **case.geometry)),
        case.weights(oracle.backward_weights(x, dy, case.w, **case.geometry)),
        oracle.real(dy).reshape(-1, len(bias)).sum(0),
    )
    args = case.activations(x), case.weights(w), case.activations(dy), bias
    native.check(passes, args, expected, dtype=F32)


def test_no_spatial_axes(backend):
    check_float_passes(backend, Case((5, 6), 9, groups=3))


@pytest.mark.parametrize(("kernel", "stride", "dilation"), [(3, 2, 1), (4, 2, 2), (2, 3, 1)])
def test_same_padding_is_lax_and_its_transpose(backend, kernel, stride, dilation):
    x, w, small = randoms((2, 4 * stride, 3 * stride, 3), (kernel, kernel, 3, 5), (2, 4, 3, 5))
    options = {"stride": stride, "padding": "SAME", "dilation": dilation}

    def ours(x, w, small):
        return xdnn.convolution(x[:, 1:], w, **options), xdnn.deconvolution(small, w, **options)

    def stock(x, w, small):
        def same(x):
            return lax.conv_general_dilated(x, w, [stride] * 2, "SAME", None, [dilation] * 2, NHWC)

        return same(x[:, 1:]), jax.vjp(same, x)[1](small)[0]

    backend.check_like(ours, stock, (x, w, small))


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({"padding": "valid"}, (6, 7)),
        ({"padding": "Same", "stride": np.int32(2)}, (4, 5)),
        ({"padding": (1, 2)}, (8, 11)),
        ({"padding": [1, [0, 2]]}, (8, 9)),
        ({"padding": np.array([[1, 0], [-1, 0]])}, (7, 6)),
        ({"stride": np.array([1, 2]), "dilation": [2, 1], "groups": np.int64(1)}, (4, 4)),
    ],
    ids=str,
)
def test_spellings_of_geometry(options, size):
    shape = xdnn.convolution_output_shape([2, 8, 9, 3], np.array([3, 3, 3, 4]), **options)
    assert shape == (2, *size, 4)
    assert all(type(n) is int for n in shape)


@pytest.mark.parametrize(
    ("x_type", "w_type", "out_dtype", "result"),
    [
        (BF16, F32, None, F32),
        (F32, F16, None, F32),
        (BF16, F16, None, F32),
        (BF16, BF16, F32, F32),
        (F32, F32, BF16, BF16),
        (BF16, BF16, "float16", F16),
        (BF16, I8, None, BF16),
        (U8, F32, None, F32),
        (U8, I8, None, F32),
        (F32, F64, None, F64),
    ],
    ids=str,
)
def test_mixed_types_and_a_bias_that_does_not_promote(
    backend, x64, x_type, w_type, out_dtype, result
):
    for case in (Case((2, 6, 7, 9), 19, padding=1), Case((2, 6, 7, 19), 19, groups=19)):
        x, w, bias = random(case.x, x_type), random(case.w, w_type), random((19,), F64)
        backend.check(
            functools.partial(xdnn.convolution, **case.options, out_dtype=out_dtype),
            (x, w, bias),
            oracle.convolution(x, w, **case.geometry) + bias,
            dtype=result,
        )


@pytest.mark.parametrize("fast_math", [False, True])
def test_f32_keeps_a_relative_error_under_1e_5_at_512_channels(native, fast_math):
    case = Case((2, 16, 16, 512), 64, padding=1)
    x, w = randoms(case.x, case.w)
    expected = oracle.convolution(x, w, **case.geometry)
    with xdnn.fast_math(fast_math):
        results = native.results(lambda x, w: xdnn.convolution(x, w, padding=1), x, w)
    for label, y in results.items():
        assert np.linalg.norm(y - expected) < 1e-5 * np.linalg.norm(expected), label


@pytest.mark.parametrize("by_default", [False, True])
def test_highest_precision_overrules_fast_math(backend, fast_math, by_default):
    """Winograd's algorithm would spread the large value's rounding error over a tile."""
    case = Case((2, 24, 24, 64), 64, padding=1)
    x, w = randoms(case.x, case.w)
    x[:, 9, 9] = 1e12
    outside = np.ones(case.y, F32)
    outside[:, 8:11, 8:11] = 0

    def layer(x, w):
        return (
            xdnn.convolution(x, w, padding=1, precision=None if by_default else "highest") * outside
        )

    with jax.default_matmul_precision("highest" if by_default else "default"):
        backend.check(layer, (x, w), oracle.convolution(x, w, **case.geometry) * outside)


def test_eager_calls_take_numpy_arrays_and_lists(backend):
    x = np.arange(5.0).reshape(1, 5, 1)
    w = [[[1.0]], [[10.0]]]
    assert xdnn.convolution(x, w, 0.5).ravel().tolist() == [10.5, 21.5, 32.5, 43.5]
    with jax.disable_jit():
        y = xdnn.deconvolution(jnp.asarray(x[:, 1:3]), w, stride=3)
    assert y.ravel().tolist() == [1, 10, 0, 2, 20]
