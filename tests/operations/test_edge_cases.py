"""Kinds of input that have broken other libraries."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_xpu_dnn as xdnn
from tests import oracle
from tests.cases import (
    Case,
    check_float_passes,
    check_integer_passes,
    check_passes,
    expected_passes,
    three_passes,
)
from tests.harness import BF16, F16, F32, F64, I8, I32, U8, Backend, random, randoms, with_gradients

# One layer for each family of kernels.
FAMILIES = {
    "dense": Case((2, 6, 7, 33), 20, padding=1),
    "stem": Case((2, 6, 7, 3), 20, stride=2, padding=1),
    "two_outputs": Case((2, 6, 7, 33), 2, padding=1),
    "depthwise": Case((2, 6, 7, 20), 20, padding=1, groups=20),
    "groups_of_4": Case((2, 6, 7, 16), 16, padding=1, groups=4),
    "groups_of_5": Case((2, 6, 7, 20), 20, stride=2, padding=1, groups=4),
}


def both_ways(case, x, w, y, **fused):
    return (
        xdnn.convolution(x, w, **case.options, **fused),
        xdnn.deconvolution(y, w, **case.transposed_options, **fused),
    )


def expected_both_ways(case, x, w, y):
    x, w, y = map(oracle.dequantize, (x, w, y))
    with np.errstate(invalid="ignore"):
        return (
            oracle.convolution(x, w, **case.geometry),
            oracle.backward_data(y, w, case.x, **case.geometry),
        )


@pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=str)
@pytest.mark.parametrize(("rows", "columns"), [(32, 64), (2, 3)])
def test_a_tail_does_not_read_the_next_row(native, rows, columns, dtype):
    depths = [edge + step for edge in (2, 4, 8, 16, 32, 64, 128) for step in (-1, 0, 1)]
    operands = [(np.full((rows, k), np.nan, dtype), np.ones((k, columns), dtype)) for k in depths]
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

    backend.check(functools.partial(both_ways, case), (x, w, y), expected_both_ways(case, x, w, y))


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.parametrize("groups", [1, 2, 4])
def test_nan_stays_in_its_group_and_its_example(backend, groups, dtype):
    case = Case((2, 7, 4), 8, kernel=2, groups=groups)
    x, w, y = randoms(*((2, *shape) for shape in (case.x, case.w, case.y)), dtype=dtype)
    x[0, 1, 3, 0] = y[0, 0, 2, 0] = np.nan
    expected = [expected_passes(case, *example) for example in zip(x, w, y, strict=True)]
    passes = three_passes(case)
    with jax.enable_x64(dtype == F64):
        backend.check(passes, (x[0], w[0], y[0]), expected[0])
        backend.check(jax.vmap(passes), (x, w, y), [*map(np.stack, zip(*expected, strict=True))])


def test_a_transposed_bf16_factor_that_a_batch_shares(backend):
    """As a product of bf16 into f32, XLA compiles this for a CPU and then cannot run it."""
    a, b = randoms((49, 59), (2, 49, 239), dtype=BF16)
    product = jax.vmap(functools.partial(xdnn.matmul, transpose_a=True), (None, 0))
    backend.check(product, (a, b), oracle.real(a).T @ oracle.real(b), dtype=BF16)


def test_extreme_bytes_do_not_saturate_in_16_bits(backend):
    extremes = [np.full((32, 32), n, dtype) for n, dtype in ((127, I8), (-128, I8), (255, U8))]
    pairs = [(a, b) for a in extremes for b in extremes]

    def products(pairs):
        return [(xdnn.matmul(a, b), xdnn.matmul(a[0], b)) for a, b in pairs]

    sums = [oracle.real(a) @ oracle.real(b) for a, b in pairs]
    backend.check(products, [pairs], [(y, y[0]) for y in sums], dtype=I32)


@pytest.mark.parametrize("name", FAMILIES)
def test_extreme_bytes_do_not_saturate_in_a_convolution(backend, name):
    case = FAMILIES[name]
    operands = [
        (np.full(case.x, n, dtype), np.full(case.w, m, I8), np.full(case.y, n, dtype))
        for n, dtype, m in ((255, U8, 127), (255, U8, -128), (-128, I8, -128))
    ]
    backend.check(
        lambda operands: [both_ways(case, *own) for own in operands],
        [operands],
        [expected_both_ways(case, *own) for own in operands],
        dtype=I32,
    )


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


@pytest.mark.parametrize("name", ["one_channel", *FAMILIES])
def test_padding_and_holes_are_real_zero(backend, name):
    case = FAMILIES.get(name, Case((1, 4, 4, 1), 1, padding=1))
    x, y = (xdnn.Quantized(np.full(shape, 50, U8), 1.0, 50) for shape in (case.x, case.y))
    weights = np.ones(case.w, I8), xdnn.Quantized(random(case.w, U8), 1.0, 3), np.ones(case.w, F32)
    backend.check(
        lambda x, weights, y: [both_ways(case, x, w, y) for w in weights],
        (x, weights, y),
        [(np.zeros(case.y), np.zeros(case.x))] * 3,
        slack=0,
    )


@pytest.mark.parametrize(("dtype", "zero_point"), [(I8, 0), (U8, 100)], ids=str)
@pytest.mark.parametrize("name", ["dense", "depthwise", "groups_of_4", "groups_of_5"])
def test_saturation_comes_once_and_last(backend, name, dtype, zero_point):
    case = FAMILIES[name]
    x, w, y = random(case.x, I8) // 8, random(case.w, I8) // 16, random(case.y, I8) // 8
    sums = expected_both_ways(case, x, w, y)
    assert ((abs(sums[0]) > 128) & (abs(sums[0]) < 250)).any() and (abs(sums[0]) > 256).any()
    fused = {"out_scale": 2, "out_zero_point": zero_point, "out_dtype": dtype}
    backend.check(
        lambda *args: [result.values for result in both_ways(case, *args, **fused)],
        (x, w, y),
        [oracle.requantize(v, 2, zero_point, dtype) for v in sums],
        dtype=dtype,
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


@pytest.mark.parametrize("dtype", [F32, BF16, U8], ids=str)
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_takes_negative_and_oversized_padding(native, name, dtype):
    check_passes(native, dataclasses.replace(FAMILIES[name], padding=((-1, 4), (4, -1))), dtype)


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
def test_a_padded_input_past_32_bits_is_never_built(backend, case, dtype):
    check_passes(backend, case, dtype)


@pytest.mark.parametrize("dtype", [F32, BF16, U8], ids=str)
@pytest.mark.parametrize("kernel", [1, 3])
def test_a_lone_output_takes_no_memory_for_its_stride(native, kernel, dtype):
    check_passes(native, Case((1, 7, 40), 129, kernel, stride=2**39, padding=1), dtype)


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


@pytest.mark.parametrize("sizes", [(0, 4, 5), (4, 0, 5), (4, 5, 0)], ids=str)
def test_empty_products_have_zero_gradients(backend, sizes):
    a, b = randoms(sizes[:2], sizes[1:])
    expected = [np.zeros(shape) for shape in (sizes[::2], a.shape, b.shape)]
    backend.check(with_gradients(xdnn.matmul), (a, b), expected)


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


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_every_broadcast_operands_gradient_is_summed_in_f32(backend, dtype):
    """Adding ones in 16 bits stops at 256, or at 2048."""
    x, w, one = np.ones((2, 1600, 1), dtype), np.ones((1, 1, 1), dtype), np.ones(1, dtype)

    def gradients(layer):
        def loss(w, bias, term, factor):
            post_ops = [xdnn.Binary("mul", factor), xdnn.Sum(term)]
            return layer(x, w, bias, post_ops=post_ops).astype(F32).sum()

        return lambda *args: [x.ravel() for x in jax.grad(loss, range(4))(*args)]

    for layer in (xdnn.convolution, xdnn.deconvolution, xdnn.matmul):
        backend.check(gradients(layer), (w, 0 * one, one, one), [np.array([3200])] * 4, dtype=dtype)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_a_wider_result_leaves_each_gradient_in_its_operands_type(backend, dtype):
    case = Case((2, 6, 6, 5), 7, kernel=1)
    x, w = randoms(case.x, case.w, dtype=dtype)
    wide = {"preferred_element_type": F32}
    layers = (
        functools.partial(xdnn.convolution, out_dtype=F32),
        functools.partial(xdnn.conv_transpose, strides=(1, 1), padding="VALID", **wide),
        lambda x, w: xdnn.matmul(x, w, post_ops="linear", out_dtype=F32),
        lambda x, w: xdnn.dot_general(x, w[0, 0], (((3,), (0,)), ((), ())), **wide),
    )
    _, *expected = expected_passes(case, x, w, random(case.y, seed=99))
    backend.check(
        lambda x, w: [with_gradients(layer)(x, w)[1] for layer in layers],
        (x, w),
        [expected] * 4,
        dtype=dtype,
    )


@pytest.mark.parametrize(("x_type", "w_type"), [(I8, F32), (U8, BF16)], ids=str)
def test_float_weights_have_a_gradient_beside_plain_bytes(backend, x_type, w_type):
    case = Case((2, 6, 5), 7, stride=2)
    x, w, y = random(case.x, x_type), random(case.w, w_type), random(case.y, x_type)

    def gradients(w):
        return [with_gradients(lambda w, i=i: both_ways(case, x, w, y)[i])(w)[1] for i in range(2)]

    dy, dx = (random(shape, w_type, seed=99) for shape in (case.y, case.x))
    expected = [
        oracle.backward_weights(*pair, case.w, **case.geometry) for pair in ((dy, x), (y, dx))
    ]
    backend.check(gradients, [w], expected, dtype=w_type)


def test_an_f64_operand_beside_a_narrower_result_gets_an_f64_gradient(backend, x64):
    if backend.has_gpu_kernels:
        pytest.skip("the GPU kernels have no float64")
    a, b = random((5, 70), F64), random((70, 3))
    gradients = with_gradients(functools.partial(xdnn.matmul, out_dtype=F32))
    expected = oracle.real(random((5, 3), seed=99)) @ oracle.real(b).T
    backend.check(lambda a, b: gradients(a, b)[1][0], (a, b), expected, dtype=F64)


def test_a_data_gradient_with_stride_and_dilation_on_a_small_map(backend):
    """A lax convolution of this form ends the process in XLA's compiler."""
    case = Case((2, 4, 8, 2), 3, (3, 2), (5, 2), ((1, 1), (1, 2)), (2, 1))
    check_float_passes(backend, case)
