"""The calls of the Flax layers, shared by `linen` and `nnx`. Nothing here imports Flax."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_xpu_dnn import compat
from jax_xpu_dnn.api import lax_calls
from jax_xpu_dnn.api.chain import PostOps
from jax_xpu_dnn.api.layer_epilogue import LayerEpilogue
from jax_xpu_dnn.core import arguments
from jax_xpu_dnn.core.types import Shape
from jax_xpu_dnn.operations.convolution import dilated_extent

Product = Callable[..., jax.Array]

_OURS: dict[str, Product] = {
    "conv_general_dilated": lax_calls.convolve,
    "dot_general": lax_calls.multiply,
}


def _epilogue(
    bias: jax.Array | None, post_ops: PostOps | None, batch_shape: Shape = ()
) -> LayerEpilogue:
    if not isinstance(post_ops, (list, tuple)):
        post_ops = () if post_ops is None else (post_ops,)  # type: ignore[assignment]
    ops = tuple(post_ops)  # type: ignore[arg-type]
    return LayerEpilogue(bias, ops, batch_shape if ops and len(batch_shape) > 1 else None)


def batch_shape(layer: Any, inputs: jax.Array) -> Shape:
    """The axes of a convolution layer's input before its spatial ones."""
    rank = len(arguments.shape("kernel_size", layer.kernel_size))
    if jnp.ndim(inputs) <= rank:
        raise ValueError(
            f"inputs has shape {jnp.shape(inputs)}, but kernel_size={layer.kernel_size} needs "
            f"{rank} spatial axes and a channel axis"
        )
    return jnp.shape(inputs)[: -rank - 1]


def fused_layer(
    layer: Any,
    hook: str,
    promote: Callable[[jax.Array, jax.Array], Any],
    post_ops: PostOps | None,
    batch_shape: Shape = (),
) -> Any:
    """A stand-in for `self` in Flax's own `__call__`, with the bias and post-ops fused."""

    def product(users_hook: Product | None, bias: Any, *args: Any, **kwargs: Any) -> jax.Array:
        epilogue = _epilogue(bias, post_ops, batch_shape)
        if users_hook is None:
            return _OURS[hook](*args, epilogue=epilogue, **kwargs)
        return epilogue.apply(users_hook(*args, **kwargs))

    return compat.WithoutBias(layer, hook, promote, product)


def transposed_kernel_shape(
    in_features: int, out_features: int, kernel_size: Any, groups: int, transpose_kernel: bool
) -> Shape:
    """Flax's shape for one group. With more, the second axis from the end is per group."""
    groups = arguments.integer("feature_group_count", groups, 1)
    if in_features % groups or out_features % groups:
        raise ValueError(
            f"feature_group_count={groups} must divide the {in_features} input features "
            f"and the {out_features} output features"
        )
    size = arguments.shape("kernel_size", kernel_size)
    if transpose_kernel:
        return (*size, out_features // groups, in_features)
    return (*size, in_features // groups, out_features)


def masked(kernel: jax.Array, mask: jax.Array | None) -> jax.Array:
    if mask is not None and mask.shape != kernel.shape:
        raise ValueError(f"mask has shape {mask.shape}, but must have the kernel's, {kernel.shape}")
    return kernel if mask is None else kernel * mask


def _wrap_around(
    x: jax.Array, extents: Shape, strides: Shape, transpose_kernel: bool
) -> tuple[jax.Array, list[tuple[int, int]]]:
    """A periodic extension of `x`, and the padding that leaves one period of the result.

    Flax folds the result's overhang back instead, which would have to come before any post-op.
    """
    wraps, padding = [], []
    for extent, stride in zip(extents, strides, strict=True):
        start = (max(extent - stride, 0) + transpose_kernel) // 2
        before, after = (extent - 1 - start) // stride, (stride - 1 + start) // stride
        wraps.append((before, after))
        padding.append((extent - 1 - start - before * stride, stride - 1 + start - after * stride))
    return jnp.pad(x, [(0, 0), *wraps, (0, 0)], mode="wrap"), padding


def conv_transpose(
    layer: Any,
    padding: Any,
    post_ops: PostOps | None,
    inputs: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None,
) -> jax.Array:
    """Either `ConvTranspose`, which has no hook, on promoted arrays and canonical padding."""
    batch, size = batch_shape(layer, inputs), kernel.shape[:-2]
    strides, dilation = (
        arguments.integers_per_axis(name, 1 if value is None else value, len(size), 1)
        for name, value in (("strides", layer.strides), ("kernel_dilation", layer.kernel_dilation))
    )
    x = inputs.reshape(math.prod(batch), *inputs.shape[len(batch) :])
    if isinstance(padding, str):
        padding = arguments.choice("padding", padding, ("same", "valid", "circular"))
    if padding == "circular":
        extents = dilated_extent(size, dilation)
        x, padding = _wrap_around(x, extents, strides, bool(layer.transpose_kernel))
    y = lax_calls.convolve_transposed(
        x,
        kernel,
        strides,
        padding,
        rhs_dilation=dilation,
        transpose_kernel=layer.transpose_kernel,
        feature_group_count=layer.feature_group_count,
        precision=layer.precision,
        preferred_element_type=layer.preferred_element_type,
        epilogue=_epilogue(bias, post_ops, batch),
    )
    return y.reshape(*batch, *y.shape[1:])
