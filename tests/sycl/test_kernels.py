"""Each GPU kernel at the edges of its tiles, strips and parts.

Tests that take `kernels` run on whichever backend has the general GPU kernels. Those that take
`xmx` run the XMX microkernel through its scalar stand-in, on a SYCL device.
"""

import contextlib
import itertools

import jax.numpy as jnp
import numpy as np
import pytest

import jax_xpu_dnn as xdnn
from jax_xpu_dnn.backends import sycl
from tests import oracle
from tests.cases import Case, check_passes, check_products
from tests.harness import BF16, F16, F32, I8, I32, U8, Backend, random, randoms

SYCL = Backend("sycl")

# Rows, depth and columns of a product that each kernel computes, as it does those `around` it.
PRODUCTS = {
    "128x64": (1024, 16, 256),
    "32x32": (32, 32, 32),
    "128x8": (1024, 24, 8),
    "strips": (4, 9, 36),
}

LAYERS = {
    "wide": Case((2, 12, 11, 16), 64, padding=1),
    "wide_odd": Case((2, 11, 11, 63), 61, stride=(1, 2), padding=((2, 0), (-1, 3))),
    "narrow_groups": Case((2, 13, 10, 24), 24, padding=1, groups=3),
    "phases_that_merge": Case((2, 17, 16, 4), 24, kernel=4, stride=4),
    "phases_without_taps": Case((2, 23, 22, 6), 20, kernel=2, stride=(5, 6), dilation=(2, 3)),
    "3d": Case((2, 5, 6, 7, 8), 12, stride=(2, 1, 1), padding=1, dilation=(1, 2, 1)),
    **{f"depthwise_{n}": Case((2, 6, n, n), n, padding=1, groups=n) for n in (3, 4, 5, 7, 8, 9)},
    "depthwise_column": Case((2, 9, 5, 8), 8, kernel=(7, 1), padding=((3, 3), (1, 0)), groups=8),
    "depthwise_unpadded": Case((2, 14, 12), 12, kernel=6, groups=12),
    "depthwise_strided": Case((2, 11, 12, 8), 8, kernel=5, stride=2, padding=2, groups=8),
    "depthwise_dilated": Case((2, 41, 8), 8, stride=2, padding=((4, 0),), dilation=2, groups=8),
    "depthwise_3d": Case((2, 4, 5, 6, 8), 8, padding=1, groups=8),
    "depthwise_in_many_parts": Case((3, 83, 81, 4), 4, padding=1, groups=4),
    "multiplier": Case((2, 7, 9, 5), 10, padding=1, groups=5),
    "groups_of_2": Case((2, 7, 9, 16), 16, padding=1, groups=8),
}


@contextlib.contextmanager
def stand_in(lanes):
    """Also hides the microkernel for CPU devices, so that f32 runs as it does on a GPU."""
    sycl.extension().use_xmx_stand_in(lanes)
    try:
        yield
    finally:
        sycl.extension().use_xmx_stand_in(0)


@pytest.fixture
def kernels(native):
    if not native.has_gpu_kernels or native.name == "onednn":
        pytest.skip("only for our own GPU kernels")
    return native


@pytest.fixture(params=[8, 16], ids="{}_lanes".format)
def xmx(request):
    with xdnn.use_backend("sycl"), stand_in(request.param):
        yield SYCL


def as_on_a_gpu(backend, dtype):
    return stand_in(16) if backend == SYCL and dtype == F32 else contextlib.nullcontext()


def kernel_of(rows, depth, columns, a_type, b_type=None):
    a, b = np.zeros((rows, depth), a_type), np.zeros((depth, columns), b_type or a_type)
    (record,) = xdnn.explain(xdnn.matmul)(a, b)
    return record.kernel


def around(sizes):
    """One below, at and above each size, in all axes at once and in each alone."""
    steps = [(0, 0, 0), (1, 1, 1), (-1, -1, -1), (1, 0, 0), (0, -1, 0), (0, 0, -1)]
    return [tuple(map(int, np.add(sizes, step))) for step in steps]


def check_nan_stays_in_its_lines(backend, sizes, dtype):
    """The last elements are those next to the zeros that fill a tile."""
    rows, depth, columns = sizes
    a, b = randoms((rows, depth), (depth, columns), dtype=dtype)
    a[-1, -1], a[1, 0], b[-1, -1], b[0, 1] = np.nan, np.inf, np.nan, -np.inf
    with np.errstate(invalid="ignore"):
        expected = np.einsum("ik,kj->ij", oracle.real(a), oracle.real(b))
    assert np.isfinite(expected).sum() == (rows - 2) * (columns - 2)
    backend.check(xdnn.matmul, (a, b), expected)


def check_zero_points(backend, sizes, a_type, b_type):
    rows, depth, columns = sizes
    a = xdnn.Quantized(random((rows, depth), a_type), 1.0, random((rows, 1), a_type, 1))
    b = xdnn.Quantized(random((depth, columns), b_type, 2), 1.0, random((columns,), b_type, 3))
    backend.check(xdnn.matmul, (a, b), oracle.dequantize(a) @ oracle.dequantize(b), slack=0)


def check_sums_past_32_bits(backend, rows, columns):
    """Every product is 255 * -255, the farthest from 0."""
    for depth in (2**15, 2**15 + 1, 2**16 + 3):
        a = xdnn.Quantized(np.full((rows, depth), 255, U8), 1.0, 0)
        b = xdnn.Quantized(np.full((depth, columns), -128, I8), 1.0, 127)
        expected = np.full((rows, columns), np.float32(-65025 * depth))
        backend.check(xdnn.matmul, (a, b), expected, slack=0)


@pytest.mark.parametrize("dtype", [F32, I8], ids=str)
@pytest.mark.parametrize("name", PRODUCTS)
def test_products_at_each_edge(kernels, name, dtype):
    with as_on_a_gpu(kernels, dtype):
        for sizes in around(PRODUCTS[name]):
            check_products(kernels, *sizes, dtype)


@pytest.mark.parametrize("dtype", [F32, I8], ids=str)
@pytest.mark.parametrize("name", PRODUCTS)
def test_the_products_reach_their_kernels(name, dtype):
    with xdnn.use_backend("sycl"), as_on_a_gpu(SYCL, dtype):
        for sizes in around(PRODUCTS[name]):
            assert name in kernel_of(*sizes, dtype), sizes


@pytest.mark.parametrize("name", PRODUCTS)
def test_nan_stays_in_its_row_and_column(kernels, name):
    with as_on_a_gpu(kernels, F32):
        check_nan_stays_in_its_lines(kernels, np.subtract(PRODUCTS[name], (0, 1, 1)), F32)


@pytest.mark.parametrize("name", PRODUCTS)
def test_zero_points_of_each_row_and_column(kernels, name):
    check_zero_points(kernels, PRODUCTS[name], U8, I8)
    check_zero_points(kernels, np.subtract(PRODUCTS[name], 1), I8, U8)


@pytest.mark.parametrize("size", [1, 8], ids=["strips", "tiles"])
def test_integer_parts_are_added_in_64_bits(kernels, size):
    check_sums_past_32_bits(kernels, 4 * size, size)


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
def test_the_microkernel_for_cpu_devices(dtype):
    sizes = (128, 128, 256)
    with xdnn.use_backend("sycl"):
        if "CPU" not in kernel_of(*sizes, dtype):
            pytest.skip("the SYCL device is not a CPU")
        for edge in [*around(sizes), (132, 100, 260)]:
            check_products(SYCL, *edge, dtype)
        check_nan_stays_in_its_lines(SYCL, (125, 100, 250), dtype)


@pytest.mark.parametrize("dtype", [BF16, F16, I8], ids=str)
def test_xmx_products_at_each_edge(xmx, dtype):
    assert "XMX" in kernel_of(128, 64, 64, dtype)
    for sizes in [*around((128, 64, 64))[:3], (9, 17, 7), (33, 600, 17)]:
        check_products(xmx, *sizes, dtype)


@pytest.mark.parametrize("dtype", [BF16, U8], ids=str)
@pytest.mark.parametrize("name", ["wide", "wide_odd", "narrow_groups", "phases_without_taps"])
def test_xmx_layers(xmx, name, dtype):
    check_passes(xmx, LAYERS[name], dtype)


def test_xmx_keeps_nan_in_its_row_and_column(xmx):
    check_nan_stays_in_its_lines(xmx, (35, 21, 19), BF16)


def test_xmx_zero_points(xmx):
    for types in itertools.product([I8, U8], repeat=2):
        check_zero_points(xmx, (130, 70, 68), *types)
    check_sums_past_32_bits(xmx, 2, 2)


def test_xmx_counts_padding_as_the_zero_point(xmx):
    case = LAYERS["wide"]
    x = xdnn.Quantized(random(case.x, U8), 1.0, random((2, 1, 1, 1), U8, 1))
    w = xdnn.Quantized(random(case.w, I8), 1.0, random((case.features,), I8, 2))
    expected = oracle.convolution(oracle.dequantize(x), oracle.dequantize(w), **case.geometry)
    xmx.check(lambda x, w: xdnn.convolution(x, w, **case.options), (x, w), expected, slack=0)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_xmx_takes_quantized_weights_and_an_epilogue(xmx, dtype):
    a, bias = randoms((40, 50), (70,), dtype=dtype)
    b = xdnn.Quantized(random((50, 70), U8), 2.0**-8, random((70,), U8, 1))
    assert "XMX" in kernel_of(40, 50, 70, dtype, U8)
    expected = np.tanh(oracle.real(a) @ oracle.dequantize(b) + oracle.real(bias))
    xmx.check(lambda *args: xdnn.matmul(*args, post_ops="tanh"), (a, b, bias), expected)


def test_xmx_leaves_other_types_alone(xmx):
    for types in [(F32, F32), (F32, I8), (BF16, F32), (BF16, F16)]:
        assert "XMX" not in kernel_of(128, 64, 64, *types)
