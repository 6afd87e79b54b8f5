"""The bias and post-ops of a Flax layer, on their way through lax's calling convention."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from jax_xpu_dnn.api import fusion
from jax_xpu_dnn.core import arguments
from jax_xpu_dnn.core.types import FLOAT_TYPES, Shape


@dataclasses.dataclass(frozen=True)
class LayerEpilogue:
    """What a layer does to a product whose channels are last.

    With a `batch_shape`, the post-ops see the product's first axis unfolded to that shape.
    """

    bias: jax.Array | None = None
    post_ops: Sequence[Any] = ()
    batch_shape: Shape | None = None

    def __bool__(self) -> bool:
        return self.bias is not None or bool(self.post_ops)

    def unfold(self, x: jax.Array) -> jax.Array:
        return x if self.batch_shape is None else x.reshape(*self.batch_shape, *x.shape[1:])

    def apply(self, y: jax.Array) -> jax.Array:
        """Runs unfused, on a product that something else has computed."""
        y = y if self.bias is None else y + self.bias.reshape((1,) * (y.ndim - 1) + (-1,))
        if not self.post_ops:
            return y
        arguments.dtype("the type of a result that has post_ops", y.dtype, FLOAT_TYPES)
        return fusion.apply_post_ops(self.unfold(y), self.post_ops).reshape(y.shape)


NO_EPILOGUE = LayerEpilogue()
