"""Kinds of input that have broken other libraries."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_xpu_dnn as xdnn
from tests import oracle
from tests.cases import Case, check_float_passes, check_integer_passes, check_passes
from tests.harness import BF16, F16, F32, I8, I32, U8, Backend, random, randoms, with_gradients


@pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=str)
def test_a_tail_does_not_read_the_next_row(native, dtype):
    depths = [edge + step for edge in (2, 8, 16, 32, 64) for step in (-1, 0, 1)]
    operands = [(np.full((32, k), np.nan, dtype), np.ones((k, 64), dtype)) for k in depths]
    for a, _ in operands:
        a[0] = 1

    def products(operands):
        return [(xdnn.matmul(a, b), xdnn.matmul(b.T, a, transpose_b=True).T) for a, b in operands]

    native.check(products, [operands], [[oracle.real(a) @ oracle.real(b)] * 2 for a, b in operands])


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize(
    "case",
    [
        Case((2, 20, 21, 65), 64, padding=1),
        Case((2, 20, 21, 3), 17, kernel=5, stride=2, padding=2),
        Case((2, 20, 21, 33), 2, dilation=2, padding=2),
        Case((2, 20, 21, 19), 19, padding=1, groups=19),
        Case((2, 20, 21, 20), 20, padding=1, groups=5),
        Case((2, 20, 21, 9), 15, stride=2, padding=1, groups=3),
    ],
    ids=["dense", "stem", "two_outputs", "depthwise", "groups_of_4", "groups_of_3"],
)
def test_nan_and_inf_reach_exactly_the_windows_that_hold_them(backend, case, dtype):
    x, w, y = randoms(case.x, case.w, case.y, dtype=dtype)
    for array in (x, y):
        array[0, 3, 0, 0], array[1, 0, 5, -1], array[1, 7, -1, 1] = np.nan, np.inf, -np.inf

    def layers(x, w, y):
        return xdnn.convolution(x, w, **case.options), xdnn.deconvolution(
            y, w, **case.transposed_options
        )

    with np.errstate(invalid="ignore"):
        expected = (
            oracle.convolution(x, w, **case.geometry),
            oracle.backward_data(y, w, case.x, **case.geometry),
        )
    backend.check(layers, (x, w, y), expected)


def test_extreme_bytes_do_not_saturate_in_16_bits(backend):
    extremes = [np.full((32, 32), n, dtype) for n, dtype in ((127, I8), (-128, I8), (255, U8))]
    pairs = [(a, b) for a in extremes for b in extremes]

    def products(pairs):
        return [(xdnn.matmul(a, b), xdnn.matmul(a[0], b)) for a, b in pairs]

    sums = [oracle.real(a) @ oracle.real(b) for a, b in pairs]
    backend.check(products, [pairs], [(y, y[0]) for y in sums], dtype=I32)


def test_long_integer_sums_pass_32_bits_and_plain_int32_wraps(backend):
    depth = 70_000
    a, b = np.full((7, depth), 255, U8), np.full((depth, 3), -128, I8)

    def sums(a, b):
        x, w = xdnn.Quantized(a, 1.0, -255), xdnn.Quantized(b, 1.0, 255)
        images = xdnn.Quantized(a.reshape(7, 2, -1), 1.0, -255)
        kernel = xdnn.Quantized(b.reshape(2, -1, 3), 1.0, 255)
        column = xdnn.Quantized(b.T[None], 1.0, 255)
        return (
            xdnn.matmul(a, b),
            xdnn.matmul(a, b, out_dtype=F32),
            xdnn.matmul(x, w),
            xdnn.convolution(images, kernel)[:, 0],
            xdnn.deconvolution(xdnn.Quantized(a[:, None], 1.0, -255), column, padding=-20)[:, 20],
        )

    plain, centred = (np.full((7, 3), depth * n) for n in (255 * -128, 510 * -383))
    backend.check(sums, (a, b), (plain.astype(I32), plain, centred, centred, centred))


def test_padding_and_holes_are_real_zero(backend):
    x = xdnn.Quantized(np.full((1, 4, 4, 1), 50, U8), 1.0, 50)

    def layers(x, w):
        return xdnn.convolution(x, w, padding=1), xdnn.deconvolution(x, w, stride=2)

    backend.check(
        layers, (x, np.ones((3, 3, 1, 1), I8)), (np.zeros((1, 4, 4, 1)), np.zeros((1, 9, 9, 1)))
    )


def test_saturation_comes_once_and_last(backend):
    case = Case((1, 6, 6, 20), 20, groups=4)
    x, w = random(case.x, I8) // 8, random(case.w, I8) // 16
    sums = oracle.convolution(x, w, **case.geometry)
    assert ((abs(sums) > 128) & (abs(sums) < 250)).any() and (abs(sums) > 256).any()
    backend.check(
        lambda x, w: xdnn.convolution(x, w, groups=4, out_scale=2).values,
        (x, w),
        oracle.requantize(sums, 2, 0, I8),
        dtype=I8,
    )


@pytest.mark.parametrize("x_type", [I8, U8], ids=str)
def test_grouped_int8(backend, x_type):
    check_integer_passes(backend, Case((1, 1, 1, 4), 2, kernel=1, groups=2), x_type)
    check_integer_passes(backend, Case((2, 7, 6, 4), 6, stride=2, padding=1, groups=2), x_type)


@pytest.mark.parametrize(("padding", "extra", "size"), [(0, 1, 10), (1, 1, 8), (0, 5, 14)])
def test_output_padding_gets_the_bias(backend, padding, extra, size):
    x, w, bias = randoms((1, 4, 4, 2), (3, 3, 5, 2), (5,))
    geometry = Case(x.shape, 5, stride=2, padding=padding).geometry
    backend.check(
        functools.partial(xdnn.deconvolution, **geometry, output_padding=extra),
        (x, w, bias),
        oracle.backward_data(x, w, (1, size, size, 5), **geometry) + bias,
    )


@pytest.mark.parametrize(
    "case",
    [
        Case((5, 11, 14, 2), 3, padding=4),
        Case((5, 11, 14, 2), 3, padding=-1),
        Case((2, 9, 9, 16), 16, padding=((-1, 1), (-1, 1))),
        Case((2, 9, 9, 16), 16, padding=((3, 1), (3, 1))),
        Case((2, 5, 4), 3, padding=((-7, 9),)),
    ],
    ids=lambda case: str(case.padding[0]),
)
def test_negative_and_oversized_padding(backend, case):
    check_float_passes(backend, case)
    if backend.name == "xla":
        check_float_passes(Backend("auto"), case)


@pytest.mark.parametrize("dtype", [F32, U8], ids=str)
@pytest.mark.parametrize(
    "case",
    [
        Case((1, 3, 3, 20), 20, padding=50_000, dilation=50_000),
        Case((1, 3, 3, 20), 20, padding=50_000, dilation=50_000, groups=20),
        Case((1, 3, 3, 3), 20, padding=50_000, stride=50_000),
        Case((2, 5, 20), 20, padding=2**32, dilation=2**32),
    ],
    ids=["dilated", "depthwise", "strided", "1d"],
)
def test_a_padded_input_past_32_bits_is_never_built(native, case, dtype):
    check_passes(native, case, dtype)


@pytest.mark.parametrize(
    "case",
    [
        Case((0, 5, 5, 3), 4),
        Case((0, 5, 5, 4), 4, groups=4),
        Case((2, 5, 5, 0), 4),
        Case((2, 5, 5, 3), 0),
        Case((2, 0, 5, 3), 4, padding=2),
    ],
    ids=["no_images", "no_images_depthwise", "no_channels", "no_features", "only_padding"],
)
def test_empty_convolutions_write_zeros(backend, case):
    check_float_passes(backend, case)


@pytest.mark.parametrize("dtype", [F32, BF16, I8], ids=str)
def test_an_empty_sum_still_gets_its_epilogue(backend, dtype):
    a, b, bias = np.ones((4, 0), dtype), np.ones((0, 4), dtype), np.float32([-1, 0, 1, 2])

    def products(a, b, bias):
        fused = {"bias": bias, "post_ops": "relu"}
        return (
            xdnn.matmul(a, b),
            xdnn.matmul(b, a),
            xdnn.matmul(a, b, **fused),
            xdnn.convolution(a[None], b[None], **fused)[0],
        )

    finished = np.tile([0, 0, 1, 2], (4, 1))
    backend.check(products, (a, b, bias), (np.zeros((4, 4)), np.zeros((0, 0)), finished, finished))


def test_bf16_gradients_are_summed_in_f32(backend):
    x, w, bias = np.ones((1, 80, 80, 1), BF16), np.ones((3, 3, 1, 1), BF16), np.zeros(1, BF16)
    geometry = {"stride": 2, "padding": 1}

    def gradients(x, w, bias):
        loss = jax.grad(lambda w, bias: xdnn.convolution(x, w, bias, **geometry).sum(), (0, 1))
        dy = jnp.ones((1, 40, 40, 1), BF16)
        return loss(w, bias), xdnn.convolution_backward_weights(dy, x, w.shape, **geometry)

    expected = np.outer([39, 40, 40], [39, 40, 40]).reshape(w.shape), np.array([1600])
    backend.check(gradients, (x, w, bias), [expected] * 2, dtype=BF16)


def test_a_wider_result_leaves_each_gradient_in_its_operands_type(backend):
    case = Case((2, 6, 6, 5), 7)
    x, w = randoms(case.x, case.w, dtype=BF16)
    dy = random(case.y, seed=99)
    expected = (
        oracle.backward_data(dy, w, case.x, **case.geometry),
        oracle.backward_weights(dy, x, case.w, **case.geometry),
    )
    layer = with_gradients(functools.partial(xdnn.convolution, out_dtype=F32))
    backend.check(lambda x, w: layer(x, w)[1], (x, w), expected, dtype=BF16)


def test_a_data_gradient_with_stride_and_dilation_on_a_small_map(backend):
    """A lax convolution of this form ends the process in XLA's compiler."""
    case = Case((2, 4, 8, 2), 3, (3, 2), (5, 2), ((1, 1), (1, 2)), (2, 1))
    check_float_passes(backend, case)
