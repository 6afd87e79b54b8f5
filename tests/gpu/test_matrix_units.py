"""The microkernel for matrix units: on tensor cores, and under SYCL on a stand-in for XMX."""

import itertools
import re

import numpy as np
import pytest

import jax_xpu_dnn as xdnn
from tests import oracle
from tests.cases import Case, check_passes, check_products
from tests.gpu.checks import (
    LAYERS,
    SYCL,
    around,
    check_nan_stays_in_its_lines,
    check_steps_by_column,
    check_sums_past_32_bits,
    check_zero_points,
    kernel_of,
    stand_in,
)
from tests.harness import BF16, F16, F32, I8, U8, random, randoms

# For each unit, rows, depth and columns of a product that each of its tiles computes.
PRODUCTS = {
    "XMX": {"128x64": (128, 64, 64)},
    "tensor-core": {"256x64": (1024, 320, 64), "128x128": (512, 384, 384)},
}

# Every pass can read these in whole vectors, even of bytes.
WHOLE_VECTORS = {
    "3x3": Case((3, 9, 10, 48), 80, padding=1),
    "3x3_wide": Case((2, 9, 10, 64), 144, padding=1),
    "strided_3d": Case((2, 5, 6, 7, 48), 48, stride=(2, 1, 2), padding=1, dilation=(1, 2, 1)),
}


@pytest.fixture(params=[8, 16], ids="{}_lanes".format)
def units(request, kernels):
    if kernels == SYCL:
        with stand_in(request.param):
            yield kernels
    elif request.param == 16:
        yield kernels
    else:
        pytest.skip("only Intel's matrix units come in two widths")


def name_of(units):
    return "XMX" if units == SYCL else "tensor-core"


@pytest.mark.parametrize("dtype", [BF16, F16, I8], ids=str)
def test_products_at_each_edge(units, dtype):
    for tile, sizes in PRODUCTS[name_of(units)].items():
        expected = tile.replace("256", "128") if dtype == I8 else tile
        assert re.match(f"{expected} .* {name_of(units)}", kernel_of(*sizes, dtype))
        for edge in [*around(sizes)[:3], np.subtract(sizes, 16)]:
            check_products(units, *edge, dtype)
    for sizes in [(9, 17, 7), (33, 600, 17), (144, 1200, 80)]:
        check_products(units, *sizes, dtype)


@pytest.mark.parametrize("dtype", [BF16, U8], ids=str)
@pytest.mark.parametrize("name", ["wide", "wide_odd", "narrow_groups", "phases_without_taps"])
def test_layers(units, name, dtype):
    check_passes(units, LAYERS[name], dtype)


@pytest.mark.parametrize("dtype", [BF16, I8], ids=str)
@pytest.mark.parametrize("name", WHOLE_VECTORS)
def test_layers_of_whole_vectors(units, name, dtype):
    check_passes(units, WHOLE_VECTORS[name], dtype)


@pytest.mark.parametrize("sizes", [(35, 21, 19), (120, 40, 56)], ids=str)
def test_nan_stays_in_its_row_and_column(units, sizes):
    check_nan_stays_in_its_lines(units, sizes, BF16)


def test_steps_by_column(units):
    check_steps_by_column(units, (125, 48, 72), BF16)


def test_zero_points(units):
    for types in itertools.product([I8, U8], repeat=2):
        for sizes in [(250, 126, 123), (130, 80, 112)]:
            assert name_of(units) in kernel_of(*sizes, *types)
            check_zero_points(units, sizes, *types)
    check_sums_past_32_bits(units, *((2, 2) if units == SYCL else (64, 64)))


@pytest.mark.parametrize("dtype", [I8, U8], ids=str)
@pytest.mark.parametrize("zeros", [(3, 0, 127), (-255, 5, 255)], ids=["bytes", "beyond"])
@pytest.mark.parametrize("channels", [48, 45])
def test_padding_counts_as_the_zero_point(units, dtype, zeros, channels):
    """Even if that is no value of the type."""
    case = Case((3, 7, 6, channels), 64, padding=1)
    x = xdnn.Quantized(random(case.x, dtype), 1.0, np.reshape(zeros, (3, 1, 1, 1)))
    w = xdnn.Quantized(random(case.w, I8), 1.0, np.resize(zeros, case.features))

    def layer(x, w):
        return xdnn.convolution(x, w, **case.options)

    assert name_of(units) in xdnn.explain(layer)(x, w)[0].kernel
    expected = oracle.convolution(oracle.dequantize(x), oracle.dequantize(w), **case.geometry)
    units.check(layer, (x, w), expected, slack=0)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_quantized_weights_and_an_epilogue(units, dtype):
    a, bias = randoms((100, 56), (70,), dtype=dtype)
    b = xdnn.Quantized(random((56, 70), U8), 2.0**-8, random((70,), U8, 1))
    assert name_of(units) in kernel_of(100, 56, 70, dtype, U8)
    expected = np.tanh(oracle.real(a) @ oracle.dequantize(b) + oracle.real(bias))
    units.check(lambda *args: xdnn.matmul(*args, post_ops="tanh"), (a, b, bias), expected)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("byte", [I8, U8], ids=str)
def test_a_byte_less_its_zero_point_keeps_nine_bits(units, dtype, byte):
    """In either factor. An infinity in the other stays one, and padding stays 0."""
    zeros = np.resize([-255, 255, 3, -130, 0], 70)
    a = np.round(4 * random((100, 600), F32)).astype(dtype)
    a[0, 0] = np.inf
    values = random((600, 70), byte)
    b, transposed = (
        xdnn.Quantized(values, 1.0, zeros),
        xdnn.Quantized(values.T, 1.0, zeros[:, None]),
    )
    case = Case((3, 7, 6, 48), 70, padding=1)
    x = xdnn.Quantized(random(case.x, byte), 1.0, zeros[:3].reshape(3, 1, 1, 1))
    w = np.round(4 * random(case.w, F32)).astype(dtype)

    def products(a, b, transposed, x, w):
        return [
            xdnn.matmul(a, b, out_dtype=F32),
            xdnn.matmul(transposed, a, transpose_b=True, out_dtype=F32),
            xdnn.convolution(x, w, out_dtype=F32, **case.options),
        ]

    arrays = a, b, transposed, x, w
    assert [name_of(units) in call.kernel for call in xdnn.explain(products)(*arrays)] == [True] * 3
    with np.errstate(invalid="ignore"):
        sums = np.einsum("ik,kj->ij", oracle.real(a), oracle.dequantize(b))
    layer = oracle.convolution(oracle.dequantize(x), oracle.real(w), **case.geometry)
    units.check(products, arrays, [sums, sums.T, layer], slack=0)


def test_other_types_are_left_alone(units):
    for types in [(F32, F32), (F32, I8), (BF16, F32), (BF16, F16)]:
        assert name_of(units) not in kernel_of(128, 64, 64, *types)
