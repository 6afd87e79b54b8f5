"""`flax.linen`'s Conv, ConvTranspose and Dense on our kernels, with `post_ops` in their calls.

They have Flax's names, arguments, parameters and initial values, so its checkpoints load.
"""

from __future__ import annotations

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jax_xpu_dnn import compat
from jax_xpu_dnn.api import flax_calls
from jax_xpu_dnn.api.chain import PostOps

__all__ = ["Conv", "ConvTranspose", "Dense"]


def _promote_with_bias(layer: Any, inputs: jax.Array, kernel: jax.Array) -> Any:
    bias = None
    if layer.use_bias:
        bias = layer.param("bias", layer.bias_init, (layer.features,), layer.param_dtype)
    return layer.promote_dtype(inputs, kernel, bias, dtype=layer.dtype)


class Dense(nn.Dense):
    """`flax.linen.Dense`; the bias and `post_ops` are fused into the product."""

    @nn.compact
    def __call__(self, inputs: jax.Array, post_ops: PostOps = ()) -> jax.Array:
        promote = functools.partial(_promote_with_bias, self)
        view = flax_calls.fused_layer(self, "dot_general", promote, post_ops)
        return nn.Dense.__call__(view, inputs)


class Conv(nn.Conv):
    """`flax.linen.Conv`; the bias and `post_ops` are fused into the convolution."""

    @nn.compact
    def __call__(self, inputs: jax.Array, post_ops: PostOps = ()) -> jax.Array:
        promote = functools.partial(_promote_with_bias, self)
        batch = flax_calls.batch_shape(self, inputs)
        view = flax_calls.fused_layer(self, "conv_general_dilated", promote, post_ops, batch)
        return nn.Conv.__call__(view, inputs)


class ConvTranspose(nn.ConvTranspose):
    """`flax.linen.ConvTranspose` with groups; the bias and `post_ops` are fused into it.

    The kernel is `[*K, in / groups, out]`, or, with `transpose_kernel`, `[*K, out / groups, in]`.
    """

    feature_group_count: int = 1

    @nn.compact
    def __call__(self, inputs: jax.Array, post_ops: PostOps = ()) -> jax.Array:
        shape = flax_calls.transposed_kernel_shape(
            jnp.shape(inputs)[-1],
            self.features,
            self.kernel_size,
            self.feature_group_count,
            self.transpose_kernel,
        )
        kernel = self.param("kernel", self.kernel_init, shape, self.param_dtype)
        arrays = _promote_with_bias(self, inputs, flax_calls.masked(kernel, self.mask))
        padding = compat.linen_padding(self.padding, len(shape) - 2)
        return flax_calls.conv_transpose(self, padding, post_ops, *arrays)
