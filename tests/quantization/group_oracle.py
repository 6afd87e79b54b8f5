"""Random weights in groups and in cells, and what they stand for in float64 NumPy."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_xpu_dnn as xdnn
from jax_xpu_dnn.api import fusion
from jax_xpu_dnn.operations.weight_products.quantizing import QuantizingMatmul
from tests import oracle
from tests.harness import BF16, F32, U8, random

_QUANTIZED = jax.tree.structure(xdnn.Quantized(np.zeros((), U8), np.float32(1)))


def weights(shape, dtype, scales, zero_points=(), scale_type=F32):
    """With NumPy arrays as its leaves, which saves compiling their checks."""
    limits, generator = jnp.iinfo(dtype), np.random.default_rng(shape)
    values = generator.integers(limits.min, limits.max, shape, endpoint=True).astype(dtype)
    zero_point = np.asarray(generator.integers(-5, 9, zero_points, np.int32))
    return _QUANTIZED.unflatten([values, random(scales, scale_type), zero_point])


def real(w):
    """Of an array or a `Quantized`."""

    def whole(part):
        part = oracle.real(np.asarray(part))
        part = part.reshape((1,) * (w.ndim - part.ndim) + part.shape)
        for axis, size in enumerate(w.shape):
            part = part.repeat(size // max(part.shape[axis], 1), axis)
        return part

    if not isinstance(w, xdnn.Quantized):
        return oracle.real(w)
    return (np.asarray(w.values).astype(float) - whole(w.zero_point)) * whole(w.scale)


def stack(layers, depth, columns, bits):
    """Cells of any bytes, so also the ends of the range and padding that is not zero."""
    shape = (layers, -(-columns // 16), -(-depth // 32))
    return random((*shape, bits, 64), U8), random((*shape, 16), BF16)


def decoded(values, scales):
    """One matrix of cells, as the header of the problem describes their layout."""
    panels, groups, bits, _ = values.shape
    k, n = np.ogrid[: 32 * groups, : 16 * panels]
    byte = values[n // 16, k // 32, k % 32 // (32 // bits), n % 16 * 4 + k % 4].astype(int)
    integers = byte - 128 if bits == 8 else (byte >> (k & 4) & 15) - 8
    return integers * scales[n // 16, k // 32, n % 16].astype(float)


def rounded(x, error=0):
    """Rows of activations as a matmul by cells sees them, padded to whole groups.

    `error` is the relative error of the factor that takes a group's largest value to 127.
    """
    groups = np.pad(x.astype(F32), [(0, 0), (0, -x.shape[1] % 32)]).reshape(len(x), -1, 32)
    largest = abs(groups).max(-1, keepdims=True)
    with np.errstate(all="ignore"):
        factor = np.float32(127) / largest * np.float32(1 + error)
        found = np.round(groups * factor) * (largest.astype(float) / 127)
    return np.where(largest == 0, 0, found).reshape(len(x), -1)


def multiply(x, values, scales, layer, columns, passes=1, **fused):
    """Our matmul by cells, which otherwise only `freeze` writes."""
    inputs = x, values, scales, jnp.asarray(layer, jnp.int32)
    return fusion.run_problem(QuantizingMatmul(0, columns, passes), inputs, out_dtype=F32, **fused)
