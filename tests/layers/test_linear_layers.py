"""A fused layer whose post-ops are linear can be transposed, as the unfused expression can."""

import jax
import numpy as np
import pytest

import jax_xpu_dnn as xdnn

A, B, RESIDUAL, DY = np.random.default_rng(0).standard_normal((4, 5, 5), np.float32)


@pytest.mark.parametrize("backend", ["native", "xla"])
def test_linear_transpose_of_a_scaled_product_with_a_residual(backend):
    weights = xdnn.Quantized(np.round(B * 20).astype(np.int8), 0.5, 3)

    def layer(a, residual):
        return xdnn.matmul(a, weights, post_ops=[xdnn.Binary("mul", 2.0), xdnn.Sum(residual, 4.0)])

    with xdnn.use_backend(backend):
        da, dresidual = jax.jit(jax.linear_transpose(layer, A, RESIDUAL))(DY)
    np.testing.assert_allclose(da, DY @ (np.round(B * 20) - 3).T, atol=1e-3)
    np.testing.assert_allclose(dresidual, 4 * DY)
