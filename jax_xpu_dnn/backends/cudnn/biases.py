"""A bias as cuDNN's table, with every mask written into it.

A bias often is a mask itself, which adds -1e9 or the type's minimum. Where it hides a whole row,
the sums round the products away, and the row averages the values whose entries are the largest.
cuDNN would overflow there, so each such row is shifted to zero, and gets a query of zeros.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_xpu_dnn.backends.cudnn import masks
from jax_xpu_dnn.backends.cudnn.folding import hidden_score
from jax_xpu_dnn.operations.attention import Arrays, Attention

# The backward kernel gets its weights from a log-sum-exp in f32. Past this, that is too coarse.
FAR = 2.0**14


class Bias(NamedTuple):
    table: jax.Array
    shift: jax.Array  # What was taken from each row, [*batch, queries, 1] in f32.
    allowed: jax.Array | None  # Where no mask selects the fill.

    @classmethod
    def of(cls, problem: Attention, arrays: Arrays) -> Bias:
        dtype, entries, allowed = arrays.query.dtype, arrays.bias.astype(np.float32), None
        if masks.Sharing.of(problem, arrays) != masks.Sharing():
            allowed = masks.all_of(problem.conditions(arrays), entries.ndim)
            fill = min(problem.fill, -masks.HUGE)  # That of f16 is too small to lose a product.
            entries = jnp.where(
                allowed, entries, fill + entries if problem.bias_after_mask else fill
            )
        largest = entries.max(-1, keepdims=True)
        shift = jnp.where(abs(largest) < FAR, 0, largest)
        entries = jnp.where(entries - shift < -masks.HUGE / 2, hidden_score(dtype), entries - shift)
        return cls(jnp.maximum(entries, hidden_score(dtype)).astype(dtype), shift, allowed)

    @property
    def loses_products(self) -> jax.Array:
        return abs(self.shift) >= masks.HUGE
