"""Layers and checks for the kernels that SYCL and CUDA share."""

import contextlib

import numpy as np

import jax_xpu_dnn as xdnn
from jax_xpu_dnn.backends import sycl
from tests import oracle
from tests.cases import Case
from tests.harness import BF16, F16, F32, I8, U8, Backend, random, randoms

SYCL = Backend("sycl")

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
    """Every product is 510 * 510, the farthest from 0."""
    for depth in (2**13, 2**13 + 1, 2**15, 2**16 + 3):
        a = xdnn.Quantized(np.full((rows, depth), 255, U8), 1.0, -255)
        b = xdnn.Quantized(np.full((depth, columns), 255, U8), 1.0, -255)
        expected = np.full((rows, columns), np.float32(510 * 510 * depth))
        backend.check(xdnn.matmul, (a, b), expected, slack=0)


def check_steps_by_column(backend, sizes, dtype):
    """The chains that a tile applies from registers, into each type of result."""
    rows, depth, columns = sizes
    a, b = randoms((rows, depth), (depth, columns), dtype=dtype)
    a[0, 0] = np.nan
    bias, scale, shift = randoms(*[(columns,)] * 3)
    sums = oracle.real(a) @ oracle.real(b)
    affine = (sums + bias) * scale * 0.5 + shift

    def chain(a, b, activation, **result):
        steps = [xdnn.Binary("mul", scale), xdnn.Binary("mul", 0.5), xdnn.Binary("add", shift)]
        return xdnn.matmul(a, b, bias, post_ops=[*steps, *activation], **result)

    def floats(a, b):
        return [
            chain(a, b, [], out_dtype=F32),
            chain(a, b, ["relu"], out_dtype=BF16),
            chain(a, b, ["relu6"], out_dtype=F16),
        ]

    backend.check(floats, (a, b), [affine, np.maximum(affine, 0), np.clip(affine, 0, 6)])

    # Small integers and powers of two make every value exact, with many ties and both limits.
    a, b = (np.round(4 * x).astype(dtype) for x in (a, b))
    divisor = 2.0 ** (np.arange(columns) % 3)
    for out in (I8, U8):
        steps = np.nan_to_num(oracle.real(a) @ oracle.real(b) / divisor) + 3
        expected = np.clip(np.round(steps), np.iinfo(out).min, np.iinfo(out).max)
        result = {"out_dtype": out, "out_scale": divisor, "out_zero_point": 3}
        backend.check(lambda a, b, r=result: xdnn.matmul(a, b, **r).values, (a, b), expected)
