"""Sums of equal terms, whose roundings all go one way, keep a relative error under 1e-5."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_xpu_dnn as xdnn
from tests.cases import Case, check_float_passes, check_products
from tests.cpu.test_winograd import VECTOR_ISAS
from tests.harness import BF16, F32, using_isa

# Among 200,000 numbers, those that a plain chain of 600, 1024 or 2048 additions sums worst.
CONSTANTS = np.array([1.7015686, 1.0071106, 1.0189819, 0.1], F32)


def check_constants(isa, operation, first, second, terms):
    """One operand holds ones, and the other a constant."""
    program = isa.compile(lambda c: operation(jnp.full(first, c), jnp.ones(second)), CONSTANTS[0])
    for constant in CONSTANTS:
        with using_isa(*isa.isas):
            sums = np.asarray(program(constant))
        np.testing.assert_allclose(sums, terms * float(constant), 1e-5)


@VECTOR_ISAS
@pytest.mark.parametrize(
    ("rows", "depth", "columns", "transposed"),
    [
        (20, 2048, 20, False),
        (20, 1 << 19, 9, False),
        (17, 1 << 19, 1, False),
        (2, 1 << 19, 5, False),
        (1, 4096, 5, True),
        (1, 1 << 22, 2, True),
        (1, 1 << 24, 1, False),
    ],
    ids=["one_chunk", "packed", "dot", "by_rows", "short_by_columns", "by_columns", "vectors"],
)
def test_matmul(isa, rows, depth, columns, transposed):
    b = (columns, depth) if transposed else (depth, columns)
    check_constants(
        isa, lambda a, b: xdnn.matmul(a, b, transpose_b=transposed), (rows, depth), b, depth
    )


@VECTOR_ISAS
@pytest.mark.parametrize(
    ("taps", "channels", "features", "groups"),
    [
        (1, 2048, 9, 1),
        (4, 1 << 17, 9, 1),
        (1 << 20, 4, 1, 1),
        (1 << 19, 1, 1, 8),
        (1 << 17, 4, 4, 2),
    ],
    ids=["one_chunk", "dense", "dot", "depthwise", "grouped"],
)
def test_convolution_and_data_gradient(isa, taps, channels, features, groups):
    def both(x, w):
        turned = w.reshape(taps, features, groups * channels)
        options = {"groups": groups, "padding": taps - 1}
        return xdnn.convolution(x, w, groups=groups), xdnn.deconvolution(x, turned, **options)

    x, w = (1, taps + 1, groups * channels), (taps, channels, groups * features)
    check_constants(isa, both, x, w, taps * channels)


@VECTOR_ISAS
@pytest.mark.parametrize(
    ("pixels", "channels", "groups"),
    [(1 << 23, 1, 1), (1 << 20, 8, 8), (1 << 20, 8, 2)],
    ids=["dense", "depthwise", "grouped"],
)
def test_weight_gradient(isa, pixels, channels, groups):
    def gradient(x, dy):
        w = (1, channels // groups, channels)
        return xdnn.convolution_backward_weights(dy, x, w, groups=groups)[0]

    check_constants(isa, gradient, (4, pixels // 4, channels), (4, pixels // 4, channels), pixels)


@pytest.mark.parametrize("depth", [640, 2048, 1 << 19])
def test_auto_keeps_the_bound_for_thin_operations(depth):
    def sums(a, b):
        def dots(a, b, axis):
            return jax.vmap(xdnn.matmul, axis)(a, b)

        x, w = a[..., None], b.T[..., None, :]
        return {
            "gram": xdnn.matmul(a, b, transpose_b=True),
            "transposed": xdnn.matmul(a.T, b.T, transpose_a=True),
            "vector": xdnn.matmul(a[0], b.T),
            "inner": xdnn.matmul(a[0], b[0]),
            "batch": dots(a, b, 0),
            "batch_last": dots(a.T, b.T, 1),
            "convolution": xdnn.convolution(x, w),
            "weights": xdnn.convolution_backward_weights(x[:1], b[:1, :, None], (1, 1, 1))[0],
        }

    for constant in CONSTANTS:
        a = np.full((3, depth), constant)
        for name, y in jax.jit(sums)(a, np.ones_like(a)).items():
            np.testing.assert_allclose(y, depth * float(constant), 1e-5, err_msg=name)


@VECTOR_ISAS
def test_every_term_is_in_one_part(isa):
    """Random values, since equal ones would not show a term that is taken from the wrong place."""
    check_float_passes(isa, Case((2, 4, 30_011), 5, padding=1))
    check_float_passes(isa, Case((1, 7, 3), 30_011, kernel=5, stride=2, padding=2), BF16)
    check_products(isa, 3, 70_001, 5, F32)
