"""A layer for each family of CPU kernels, with its results from the oracle. It needs no JAX."""

import dataclasses

import numpy as np

from tests import oracle


@dataclasses.dataclass
class Layer:
    """A 3x3 convolution with padding 1, and then a bias and `tanh`."""

    channels: int
    groups: int = 1
    stride: int = 1
    dtype: type = np.float32
    fast_math: bool = False

    def __post_init__(self):
        generator = np.random.default_rng(0)

        def draw(*shape):
            return (generator.standard_normal(shape) / 4).astype(self.dtype)

        self.geometry = {
            "stride": (self.stride,) * 2,
            "padding": ((1, 1),) * 2,
            "dilation": (1, 1),
            "groups": self.groups,
        }
        self.x = draw(2, 13, 13, self.channels)
        self.w = draw(3, 3, self.channels // self.groups, self.channels)
        self.bias = draw(self.channels)
        self.y = np.tanh(oracle.convolution(self.x, self.w, **self.geometry) + self.bias)
        self.dy = draw(*self.y.shape)
        self.dx = oracle.backward_data(self.dy, self.w, self.x.shape, **self.geometry)
        self.dw = oracle.backward_weights(self.dy, self.x, self.w.shape, **self.geometry)

    def check(self, y, dx, dw):
        tolerance = max(2e-5, np.finfo(self.dtype).eps)
        for actual, expected in (y, self.y), (dx, self.dx), (dw, self.dw):
            assert actual.dtype == self.dtype
            np.testing.assert_allclose(actual, expected, 0, tolerance * np.abs(expected).max())


LAYERS = {
    "dense": Layer(64),
    "winograd": Layer(64, fast_math=True),
    "strided": Layer(20, stride=2),
    "grouped": Layer(32, groups=8),
    "depthwise": Layer(20, groups=20),
    "f16": Layer(20, stride=2, dtype=np.float16),
}

BYTES = [np.random.default_rng(0).integers(-128, 128, s, np.int8) for s in ((21, 67), (67, 35))]
BYTES_PRODUCT = oracle.real(BYTES[0]) @ oracle.real(BYTES[1])
