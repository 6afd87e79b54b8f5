"""Arrays past 2**31 elements. They take several GB, so only `make test-large` runs this file.

Each large array is zero but for its last rows, so the oracle needs only those.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_xpu_dnn as xdnn
from jax_xpu_dnn.backends import cpu
from tests import oracle
from tests.cases import Case, expected_passes
from tests.harness import BF16, F32, I8, assert_close, random, randoms, using_isa

ELEMENTS = 2**31


def after_zeros(tail, axis, count):
    """`tail` after `count` rows of zeros, which cost no memory where XLA reads them in place."""
    shape = (*tail.shape[:axis], count + tail.shape[axis], *tail.shape[axis + 1 :])
    size = math.prod(shape) * tail.itemsize
    memory = np.zeros(size + 64, np.uint8)
    array = memory[-memory.ctypes.data % 64 :][:size].view(tail.dtype).reshape(shape)
    array.swapaxes(0, axis)[count:] = tail.swapaxes(0, axis)
    return array


def rows_to_pass_the_limit(shape, axis):
    return -(-ELEMENTS * shape[axis] // math.prod(shape))


def check(backend, function, args, tail, axis=0):
    """On each instruction set, the result must end in `tail` along `axis`, and be zero before."""
    program = backend.compile(function, *args)

    def run(label):
        result = np.asarray(program(*args)).swapaxes(0, axis)
        count = len(result) - tail.shape[axis]
        assert_close(result[count:].swapaxes(0, axis), tail, label)
        bits = np.bitwise_or.reduce(result[:count].view(f"u{result.itemsize}"), None)
        assert bits.view(result.dtype) == 0, label

    if backend.has_gpu_kernels:
        return run(backend.name)
    for isa in (isa for isa in cpu.extension().supported_isas() if isa in cpu.ISAS):
        with using_isa(isa):
            run(isa)


def check_passes(backend, case, dtype, axis, x_rows, y_rows, geometry):
    """All passes of `case`, with more rows in x and y, under a `geometry` that suits those."""
    x, w, dy = randoms(case.x, case.w, case.y, dtype=dtype)
    expected = expected_passes(case, x, w, dy)
    x, dy = after_zeros(x, axis, x_rows), after_zeros(dy, axis, y_rows)
    assert max(x.size, dy.size) > ELEMENTS
    data = functools.partial(xdnn.convolution_backward_data, input_shape=x.shape, **geometry)

    def weights(dy, x):
        return xdnn.convolution_backward_weights(dy, x, w.shape, **geometry)[0]

    check(backend, functools.partial(xdnn.convolution, **geometry), (x, w), expected.y, axis)
    check(backend, weights, (dy, x), expected.dw)
    if dtype != F32:  # That gradient alone would take 9 GB.
        check(backend, data, (dy, w), expected.dx, axis)


@pytest.mark.parametrize(
    ("case", "dtype", "fast_math"),
    [
        (Case((1, 18, 64, 64), 64), F32, False),
        (Case((1, 18, 64, 64), 64), F32, True),
        (Case((1, 9, 64, 40), 40, groups=40), F32, False),
        (Case((1, 9, 64, 32), 32, groups=8), BF16, False),
    ],
    ids=["dense", "winograd", "depthwise", "groups_of_4"],
)
def test_the_last_rows_of_one_large_image(native, case, dtype, fast_math):
    rows = rows_to_pass_the_limit(case.x, 1)
    with xdnn.fast_math(fast_math):
        check_passes(native, case, dtype, 1, rows, 0, case.geometry | {"padding": [(-rows, 0), 0]})


@pytest.mark.parametrize("groups", [1, 32])
def test_a_large_batch(native, groups):
    case = Case((2, 66, 66, 32), 32, kernel=2, stride=64, groups=groups)
    images = rows_to_pass_the_limit(case.x, 0)
    check_passes(native, case, BF16, 0, images, images, case.geometry)


def test_a_large_result_and_its_gradients(native):
    case = Case((1, 2, 512, 1), 64, kernel=1)
    rows = rows_to_pass_the_limit(case.y, 1)
    check_passes(native, case, BF16, 1, rows, rows, case.geometry)


@pytest.mark.parametrize("groups", [1, 32])
def test_a_large_quantized_image(native, groups):
    case = Case((1, 9, 64, 32), 32, padding=((0, 1), (1, 1)), groups=groups)
    x, w, rows = random(case.x, I8), random(case.w, I8), rows_to_pass_the_limit(case.x, 1)
    cropped = dataclasses.replace(case, padding=((-rows, 1), (1, 1)))

    def layer(x, w):
        return xdnn.convolution(xdnn.Quantized(x, 1.0, 5), w, **cropped.geometry)

    expected = oracle.convolution(oracle.real(x) - 5, w, **case.geometry)
    check(native, layer, (after_zeros(x, 1, rows), w), expected)


@pytest.mark.parametrize("large", ["rows", "columns", "depth"])
def test_a_large_factor(native, large):
    a, b = randoms((3, 1024), (1024, 2), dtype=I8 if large == "rows" else BF16)
    expected = oracle.real(a) @ oracle.real(b)
    if large == "rows":
        check(native, xdnn.matmul, (after_zeros(a, 0, ELEMENTS // 1024), b), expected)
    elif large == "columns":
        check(native, xdnn.matmul, (a, after_zeros(b, 1, ELEMENTS // 1024)), expected, 1)
    else:
        args = [after_zeros(x, 0, ELEMENTS // 1024) for x in (a, b[:3])]
        product = functools.partial(xdnn.matmul, transpose_a=True)
        check(native, product, args, oracle.real(a.T) @ oracle.real(b[:3]))


def test_a_large_residual_and_dropout_mask(native):
    a, b, residual = (random(shape, I8) // 16 for shape in ((2, 1), (1, 4096), (2, 4096)))
    key, rows = jax.random.key(0), ELEMENTS // 4096

    def layer(a, b, residual):
        return xdnn.matmul(
            a, b, post_ops=[xdnn.Sum(residual), xdnn.Dropout(key, 0.5)], out_dtype=I8
        )

    words = np.asarray(jax.random.bits(key, (2,), jnp.uint32))
    keep = oracle.keep(words, 0.5, ELEMENTS + np.arange(residual.size).reshape(residual.shape))
    expected = oracle.requantize(2 * keep * (oracle.real(a) @ b + residual), 1, 0, I8)
    check(native, layer, (after_zeros(a, 0, rows), b, after_zeros(residual, 0, rows)), expected)
