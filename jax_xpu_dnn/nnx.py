"""`flax.nnx`'s Conv, ConvTranspose and Linear on our kernels, with `post_ops` in their calls.

They have Flax's arguments, parameters and initial values, so its checkpoints load.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
from flax import nnx

from jax_xpu_dnn import compat
from jax_xpu_dnn.api import flax_calls
from jax_xpu_dnn.api.chain import PostOps

__all__ = ["Conv", "ConvTranspose", "Linear"]


def _promote_with_bias(layer: Any, inputs: jax.Array, kernel: jax.Array) -> Any:
    bias = None if layer.bias is None else layer.bias[...]
    return layer.promote_dtype((inputs, kernel, bias), dtype=layer.dtype)


class Linear(nnx.Linear):
    """`flax.nnx.Linear`; the bias and `post_ops` are fused into the product."""

    def __call__(
        self, inputs: jax.Array, out_sharding: Any = None, *, post_ops: PostOps = ()
    ) -> jax.Array:
        promote = functools.partial(_promote_with_bias, self)
        view = flax_calls.fused_layer(self, "dot_general", promote, post_ops)
        return nnx.Linear.__call__(view, inputs, out_sharding)


class Conv(nnx.Conv):
    """`flax.nnx.Conv`; the bias and `post_ops` are fused into the convolution."""

    def __call__(
        self, inputs: jax.Array, out_sharding: Any = None, *, post_ops: PostOps = ()
    ) -> jax.Array:
        promote = functools.partial(_promote_with_bias, self)
        batch = flax_calls.batch_shape(self, inputs)
        view = flax_calls.fused_layer(self, "conv_general_dilated", promote, post_ops, batch)
        return nnx.Conv.__call__(view, inputs, out_sharding)


class ConvTranspose(nnx.ConvTranspose):
    """`flax.nnx.ConvTranspose` with groups; the bias and `post_ops` are fused into it.

    The kernel is `[*K, in / groups, out]`, or, with `transpose_kernel`, `[*K, out / groups, in]`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: int | Sequence[int],
        strides: int | Sequence[int] | None = None,
        *,
        feature_group_count: int = 1,
        transpose_kernel: bool = False,
        kernel_init: Any = nnx.initializers.lecun_normal(),  # noqa: B008
        **options: Any,
    ) -> None:
        shape = flax_calls.transposed_kernel_shape(
            in_features, out_features, kernel_size, feature_group_count, transpose_kernel
        )
        super().__init__(
            in_features,
            out_features,
            kernel_size,
            strides,
            transpose_kernel=transpose_kernel,
            kernel_init=lambda key, _, dtype: kernel_init(key, shape, dtype),
            **options,
        )
        self.kernel_shape = shape
        self.feature_group_count = feature_group_count

    def __call__(self, inputs: jax.Array, *, post_ops: PostOps = ()) -> jax.Array:
        arrays = _promote_with_bias(self, inputs, flax_calls.masked(self.kernel[...], self.mask))
        padding = compat.nnx_padding(self.padding, len(self.kernel_shape) - 2)
        return flax_calls.conv_transpose(self, padding, post_ops, *arrays)
