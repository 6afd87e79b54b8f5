"""Packing channels in fours, and unpacking them."""

import jax
import numpy as np
import pytest

import jax_xpu_dnn as xdnn
from tests.harness import BF16, F32, I8, random


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((2, 5, 3, 2), F32),
        ((2, 8, 1, 3), BF16),
        ((3, 2, 2), I8),
        ((2, 3), bool),
        ((3,), np.complex64),
    ],
    ids=str,
)
def test_packing_and_its_inverse(shape, dtype):
    x = (random(shape) * 9).astype(dtype)
    images = x.reshape((1,) * (4 - x.ndim) + shape)
    batch, channels, *size = images.shape
    blocks = -(-channels // 4)
    expected = np.zeros((batch * blocks, *size, 4), dtype)
    for n, c in np.ndindex(batch, channels):
        expected[n * blocks + c // 4, ..., c % 4] = images[n, c]
    packed = jax.jit(xdnn.nchw_to_nc4hw)(x)
    np.testing.assert_array_equal(packed, expected, strict=True)
    np.testing.assert_array_equal(
        jax.jit(lambda p: xdnn.nc4hw_to_nchw(p, shape))(packed), x, strict=True
    )


def test_each_is_the_others_gradient():
    x, ct = random((2, 5, 3, 2)), random((4, 3, 2, 4))
    np.testing.assert_array_equal(
        jax.vjp(xdnn.nchw_to_nc4hw, x)[1](ct)[0], xdnn.nc4hw_to_nchw(ct, x.shape)
    )
    pullback = jax.vjp(lambda packed: xdnn.nc4hw_to_nchw(packed, x.shape), ct)[1]
    np.testing.assert_array_equal(pullback(x)[0], xdnn.nchw_to_nc4hw(x))
