"""The tile loop and the strips, which SYCL and CUDA share, at their edges and in parts."""

import contextlib

import jax.numpy as jnp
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
from tests.harness import BF16, F32, I8, I32, U8, random, randoms

# Rows, depth and columns of products that each kernel computes. The first fills its tiles.
PRODUCTS = {
    "128x128": [*around((1024, 48, 1024)), (1020, 52, 1020)],
    "128x64": [(1024, 48, 64), (1023, 15, 63), (1025, 17, 129), (1020, 52, 60)],
    "64x128": [(64, 48, 1024), (63, 15, 1023), (129, 17, 1025), (60, 52, 1020)],
    "32x32": around((32, 32, 32)),
    "128x8": around((1024, 24, 8)),
    "strips": around((4, 9, 36)),
}


def as_on_a_gpu(backend, dtype):
    return stand_in(16) if backend == SYCL and dtype == F32 else contextlib.nullcontext()


@pytest.mark.parametrize("dtype", [F32, I8], ids=str)
@pytest.mark.parametrize("name", PRODUCTS)
def test_products_at_each_edge(kernels, name, dtype):
    with as_on_a_gpu(kernels, dtype):
        for sizes in PRODUCTS[name]:
            check_products(kernels, *sizes, dtype)


@pytest.mark.parametrize("name", PRODUCTS)
def test_the_products_reach_their_kernels(kernels, name):
    with as_on_a_gpu(kernels, F32):
        for sizes in PRODUCTS[name]:
            assert name in kernel_of(*sizes, F32), sizes
    if kernels == SYCL and name not in ("128x128", "64x128"):
        for sizes in PRODUCTS[name]:
            assert name in kernel_of(*sizes, I8) or "XMX" in kernel_of(*sizes, I8), sizes


@pytest.mark.parametrize("name", ["128x128", "32x32"])
def test_steps_by_column(kernels, name):
    with as_on_a_gpu(kernels, F32):
        check_steps_by_column(kernels, np.subtract(PRODUCTS[name][0], (3, 0, 4)), F32)


@pytest.mark.parametrize("name", PRODUCTS)
def test_nan_stays_in_its_row_and_column(kernels, name):
    with as_on_a_gpu(kernels, F32):
        check_nan_stays_in_its_lines(kernels, np.subtract(PRODUCTS[name][0], (0, 1, 1)), F32)


@pytest.mark.parametrize("name", PRODUCTS)
def test_zero_points_of_each_row_and_column(kernels, name):
    check_zero_points(kernels, PRODUCTS[name][0], U8, I8)
    check_zero_points(kernels, np.subtract(PRODUCTS[name][0], 1), I8, U8)


@pytest.mark.parametrize("size", [1, 8], ids=["strips", "tiles"])
def test_integer_parts_are_added_in_64_bits(kernels, size):
    check_sums_past_32_bits(kernels, 4 * size, size)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_the_parts_of_a_large_result_are_added_four_values_at_a_time(kernels, dtype):
    a, b = randoms((260, 2056), (2056, 264), dtype=dtype)
    with as_on_a_gpu(kernels, dtype):
        if kernels == SYCL:
            assert "parts" in xdnn.explain(xdnn.matmul)(a, b)[0].kernel
        kernels.check(xdnn.matmul, (a, b), oracle.real(a) @ oracle.real(b))


@pytest.mark.parametrize("dtype", [F32, BF16, U8], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_layers(kernels, name, dtype):
    with as_on_a_gpu(kernels, dtype):
        check_passes(kernels, LAYERS[name], dtype)


def test_axes_that_do_not_merge(kernels):
    """Five are summed and seven are batch axes, in different orders on the two sides."""
    a, b = randoms((2, 3) * 6 + (5,), (5,) + (3, 2) * 6)
    summed, batch = (0, 2, 4, 6, 8), (1, 3, 5, 7, 9, 10, 11)
    numbers = tuple((axes, tuple(12 - i for i in axes)) for axes in (summed, batch))
    expected = np.einsum(
        oracle.real(a), range(13), oracle.real(b), [13, *range(11, -1, -1)], [*batch, 12, 13]
    )
    kernels.check(lambda a, b: xdnn.dot_general(a, b, numbers), (a, b), expected)


@pytest.mark.parametrize("groups", [1, 16])
def test_a_weight_gradient_in_parts_has_the_same_bits_every_time(kernels, groups):
    case = Case((4, 40, 40, 16), 16, padding=1, groups=groups)
    x, dy = randoms(case.x, case.y)

    def gradient(dy, x):
        return xdnn.convolution_backward_weights(dy, x, case.w, **case.options)[0]

    if kernels == SYCL:
        assert "parts" in xdnn.explain(gradient)(dy, x)[0].kernel
    program = kernels.compile(gradient, dy, x)
    results = [program(dy, x) for _ in range(5)]
    assert len({np.asarray(result).tobytes() for result in results}) == 1
    kernels.check(gradient, (dy, x), oracle.backward_weights(dy, x, case.w, **case.geometry))


@pytest.mark.parametrize("stride", [2**9, 2**15, 2**22], ids=["32_bits", "64_bits", "more"])
def test_positions_of_any_width(kernels, stride):
    """Only the middle one of the outputs on each axis meets the image."""
    x, w = randoms((40, 3, 3, 3, 12), (3, 3, 3, 12, 40))
    expected = np.zeros((40, 3, 3, 3, 40))
    expected[:, 1, 1, 1] = np.tensordot(oracle.real(x), oracle.real(w), 4)
    options = {"stride": stride // 4, "padding": stride // 4}
    with as_on_a_gpu(kernels, F32):
        kernels.check(lambda x, w: xdnn.convolution(x, w, **options), (x, w), expected)


def test_an_input_past_2_to_the_31_elements(kernels):
    """A stride leaves two outputs, of which the second reads the last elements."""
    length, tail = 2**26 + 3, random((1, 3, 32), I8)
    dense, depthwise = random((3, 32, 32), I8, 1), random((3, 1, 32), I8, 2)

    def layers(tail):
        x = jnp.pad(tail, ((0, 0), (length - 3, 0), (0, 0)))
        return [
            xdnn.convolution(x, w, stride=length - 3, groups=32 // w.shape[1])[0]
            for w in (dense, depthwise)
        ]

    values = oracle.real(tail[0])
    sums = np.einsum("tc,tco->o", values, dense), np.einsum("tc,tc->c", values, depthwise[:, 0])
    kernels.check(layers, [tail], [np.stack([0 * last, last]) for last in sums], dtype=I32)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_the_microkernel_for_cpu_devices(kernels, dtype):
    sizes = (128, 128, 256)
    if "CPU" not in kernel_of(*sizes, dtype):
        pytest.skip("needs a CPU as the SYCL device")
    for edge in [*around(sizes), (132, 100, 260)]:
        check_products(SYCL, *edge, dtype)
    check_nan_stays_in_its_lines(SYCL, (125, 100, 250), dtype)
