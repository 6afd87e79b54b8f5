"""JAX's primitives for cuDNN's fused attention.

They are private. `jax.nn.dot_product_attention` will not do instead: it rounds the softmax's
statistics to 16 bits, and has no backward pass that takes saved results.
"""

from __future__ import annotations

import functools
import importlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_xpu_dnn.compat.avals import varying_axes


class FusedAttention(NamedTuple):
    """One problem. Its first three arrays have one 16-bit type, which `table` has too."""

    query: Any  # [batch, length, heads, depth], or with the heads before the length.
    key: Any  # Each of its heads serves as many neighbouring heads of the query.
    value: Any
    table: Any = None  # Added to the scores, [batch or 1, heads or 1, queries, keys].
    key_lengths: Any = None  # One int32 for each example.
    scale: float = 1.0
    heads_first: bool = False
    is_causal: bool = False
    window: int | None = None  # The most keys that a causal query sees.

    def forward(self) -> list[jax.Array]:
        """The result, and the log-sum-exp of the scores as [batch, heads, queries] in f32."""
        return self._bind(_module()._dot_product_attention_fwd_p, False, is_training=True)

    def backward(
        self, result: jax.Array, log_sums: jax.Array, cotangent: jax.Array, *, of_table: bool
    ) -> list[jax.Array]:
        """The gradients of query, key and value, and perhaps that of the table."""
        primitive = _module()._dot_product_attention_bwd_p
        return self._bind(primitive, of_table, log_sums, result, cotangent)

    def _bind(self, primitive: Any, of_table: bool, *saved: Any, **params: Any) -> list[jax.Array]:
        module, absent = _module(), jnp.zeros(0, self.query.dtype)
        lengths, kinds = [absent] * 2, ("NO_MASK", "CAUSAL")
        if self.key_lengths is not None:
            queries = jnp.full_like(self.key_lengths, self.query.shape[1 + self.heads_first])
            lengths, kinds = [queries, self.key_lengths], ("PADDING", "PADDING_CAUSAL")
        results = primitive.bind(
            *(*self[:3], absent if self.table is None else self.table, *lengths),
            *[absent] * 4,  # The offsets of packed sequences, and the tables of a paged cache.
            *saved,
            scale=self.scale,
            seed=0,
            dropout_rate=0.0,
            variadic_args=(self.table is not None, of_table),
            mask_type=module.MaskType[kinds[self.is_causal]],
            layout=module.AttentionLayout["BNTH" if self.heads_first else "BTNH"].value,
            sliding_window_length=self.window,
            **params,
        )
        return [_varying_like(self.query, each) for each in results]


def _varying_like(like: jax.Array, x: jax.Array) -> jax.Array:
    """In jax 0.10, the results do not say that they vary within a `shard_map`."""
    missing = varying_axes(jax.typeof(like)) - varying_axes(jax.typeof(x))
    return lax.pcast(x, tuple(missing), to="varying") if missing else x


def _module() -> Any:
    return importlib.import_module("jax._src.cudnn.fused_attention_stablehlo")


@functools.cache
def has_fused_attention() -> bool:
    """Whether this JAX has the primitives, with the operands and parameters that are used here."""

    def both_passes(x: jax.Array) -> list[jax.Array]:
        problem = FusedAttention(x, x, x)
        result, log_sums = problem.forward()
        return problem.backward(result, log_sums, x, of_table=False)

    try:
        jax.eval_shape(both_passes, jax.ShapeDtypeStruct((1, 64, 1, 64), np.float16))
    except (ImportError, AttributeError, KeyError, TypeError, ValueError):
        return False
    return True


class Card(NamedTuple):
    capability: tuple[int, ...]
    cudnn_version: int  # 91200 is 9.12.


@functools.cache
def cuda_card() -> Card | None:
    """The oldest NVIDIA GPU of this process. None if there is none, or if cuDNN does not load."""
    try:
        cards = jax.local_devices(backend="cuda")
        capability = min(tuple(map(int, x.compute_capability.split("."))) for x in cards)
        return Card(capability, _module().check_cudnn_version())
    except (RuntimeError, ImportError, AttributeError):
        return None
