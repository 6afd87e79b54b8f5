"""Shares the conditions on a score out among cuDNN's own masks, a table, and XLA.

cuDNN selects by a causal window and by key lengths, and skips the tiles that those hide. Where the
keys' order does not matter, a padding mask becomes lengths too: the keys that it allows go first.
Whatever else hides a key becomes a table, which cuDNN adds to the scores. A query that sees nothing
is ours to finish, since cuDNN gives it zeros or NaN.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_xpu_dnn.backends.cudnn.folding import Folding, hidden_score
from jax_xpu_dnn.operations.attention import Arrays, Attention

# In f32, a number of this size is a multiple of 8. A score that is added to it is lost in rounding.
HUGE = 2.0**26


def hides_wholly(fill: float, dtype: Any) -> bool:
    """Whether a score of `fill` has no weight beside any score that means something in `dtype`."""
    return fill <= max(-HUGE, float(jnp.finfo(dtype).min))


def all_of(conditions: Sequence[jax.Array], rank: int) -> jax.Array:
    """At the smallest shape of this rank that broadcasts to the scores."""
    found: jax.Array = functools.reduce(jnp.logical_and, conditions)
    return jnp.expand_dims(found, range(rank - found.ndim))


@dataclasses.dataclass(frozen=True)
class Sharing:
    """Who applies each part of a mask."""

    is_causal: bool = False
    window: int | None = None  # The most keys that a causal query sees.
    has_lengths: bool = False
    sorts_keys: bool = False  # Then the lengths count the keys that the mask allows.
    tabled_window: tuple[int | None, int | None] = (None, None)
    tabled_arrays: tuple[str, ...] = ()
    may_empty_rows: bool = False

    @classmethod
    def of(cls, problem: Attention, arrays: Arrays) -> Sharing:
        queries, keys = (x.shape[problem.length_axis] for x in arrays[:2])
        left, right = (
            None if limit is None or limit >= size - 1 else limit
            for limit, size in zip(problem.window, (queries, keys), strict=True)
        )
        mask, lengths = arrays.mask, arrays.key_lengths
        is_by_example = Folding.of(problem, arrays).is_by_example
        has_lengths = lengths is not None and is_by_example(lengths)
        tabled = ("mask",) * (mask is not None and mask.shape[-1] > 1)
        tabled += ("key_lengths",) * (lengths is not None and not has_lengths)
        is_padding = tabled == ("mask",) and mask.shape[-2] == 1 and is_by_example(mask)
        if is_padding and left is None and right is None:
            return cls(has_lengths=True, sorts_keys=True, may_empty_rows=True)
        # cuDNN's sliding window goes with nothing else, and needs a key for each query.
        is_plain = right == 0 and not tabled and not has_lengths and queries <= keys
        slides = is_plain and left is not None and left > 0
        return cls(
            is_causal=right == 0,
            window=left + 1 if slides and left else None,
            has_lengths=has_lengths,
            tabled_window=(None if slides else left, right or None),
            tabled_arrays=tabled,
            may_empty_rows=any(x is not None for x in (mask, lengths, arrays.query_lengths))
            or (left is not None and left < max(queries - keys, 0))
            or (right is not None and right < 0),
        )

    @property
    def has_table(self) -> bool:
        return bool(self.tabled_arrays) or self.tabled_window != (None, None)

    def tabled(self, problem: Attention, arrays: Arrays) -> jax.Array | None:
        """Where the table allows a score, if there is a table."""
        if not self.has_table:
            return None
        some = Arrays(*arrays[:3], **{name: getattr(arrays, name) for name in self.tabled_arrays})
        conditions = dataclasses.replace(problem, window=self.tabled_window).conditions(some)
        return all_of(conditions, arrays.query.ndim)

    def empty_rows(self, problem: Attention, arrays: Arrays) -> jax.Array | None:
        """The queries that see no key, on the query's axes. XLA stores no mask to find them."""
        if not self.may_empty_rows:
            return None
        sees = all_of(problem.conditions(arrays), arrays.query.ndim).any(-1, keepdims=True)
        return jnp.moveaxis(~sees, -2, problem.length_axis)


def allowed_keys(problem: Attention, arrays: Arrays) -> jax.Array:
    """By the mask and the lengths, as [*batch, keys], where those treat all queries alike."""
    unlimited = dataclasses.replace(problem, window=(None, None))
    conditions = unlimited.conditions(arrays._replace(query_lengths=None))
    return all_of(conditions, arrays.query.ndim)[..., 0, :]


def as_table(allowed: jax.Array, dtype: Any) -> jax.Array:
    return jnp.where(allowed, jnp.zeros((), dtype), hidden_score(dtype))


def with_harmless_keys(
    key: jax.Array, allowed: jax.Array, length_axis: int
) -> tuple[jax.Array, jax.Array | None]:
    """Adding a table hides no NaN, as selecting does. So such keys become zeros.

    Also gives the rows, as [*batch, queries, 1], that may see one and must be NaN for that.
    """
    by_key = jnp.moveaxis(allowed.mT, -2, length_axis)  # The queries take the place of the depth.
    sharers = [axis for axis, size in enumerate(key.shape[:-1]) if size == 1] + [key.ndim - 1]
    is_seen = by_key.any(sharers, keepdims=True)
    if is_seen.shape == by_key.shape:  # A key is hidden from all or none.
        return jnp.where(is_seen, key, 0), None
    is_finite = jnp.isfinite(key).all(-1, keepdims=True)
    faults = jnp.moveaxis(~is_finite, length_axis, -2).astype(key.dtype)
    weights = jnp.broadcast_to(allowed, (*allowed.shape[:-1], faults.shape[-2])).astype(key.dtype)
    counts = jnp.einsum("...qk,...kd->...qd", weights, faults, preferred_element_type=np.float32)
    return jnp.where(is_seen & is_finite, key, 0), counts > 0
