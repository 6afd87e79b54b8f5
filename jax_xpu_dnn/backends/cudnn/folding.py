"""Takes attention's arrays, which may have any batch axes, to cuDNN's four axes and back."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_xpu_dnn import compat
from jax_xpu_dnn.core.permutations import inverse, permuted
from jax_xpu_dnn.core.types import Shape
from jax_xpu_dnn.operations.attention import Arrays, Attention

# A log-sum-exp that leaves a row no weight in the backward kernel.
WEIGHTLESS = 2.0**100


def hidden_score(dtype: Any) -> np.ndarray:
    """cuDNN scales a score and its row's largest apart. A power of two rounds alike in both."""
    return np.asarray(max(-(2.0**100), float(jnp.finfo(dtype).min)), dtype)


def _padded(x: jax.Array, shape: Sequence[int], value: Any = 0) -> jax.Array:
    pads = [(0, size - given) for size, given in zip(shape, x.shape, strict=True)]
    return x if tuple(shape) == x.shape else jnp.pad(x, pads, constant_values=value)


def _cropped(x: jax.Array, shape: Sequence[int]) -> jax.Array:
    return x[tuple(map(slice, shape))]


@dataclasses.dataclass(frozen=True)
class Folding:
    """Which batch axes become the examples, and which the heads. The usual orders copy nothing."""

    batch: Shape  # The query's.
    length_axis: int
    examples: tuple[int, ...]
    heads: tuple[int, ...]  # Those along which the keys are shared come last.

    @classmethod
    def of(cls, problem: Attention, arrays: Arrays) -> Folding:
        batch, of_keys = (problem.batch_of(x.shape) for x in arrays[:2])
        shared = [axis for axis, size in enumerate(batch) if of_keys[axis] != size]
        own = [axis for axis in range(len(batch)) if axis not in shared]
        leading = problem.length_axis
        if math.prod(batch[leading:]) == 1:  # The heads are before the length, if there are any.
            leading = min(leading, 1)
        examples = tuple(axis for axis in own if axis < leading)
        return cls(batch, problem.length_axis, examples, (*own[len(examples) :], *shared))

    @property
    def heads_first(self) -> bool:
        return math.prod(self.batch[self.length_axis :]) == 1

    def is_by_example(self, lengths: Any) -> bool:
        return all(lengths.shape[axis] == 1 for axis in self.heads)

    def _groups(self) -> list[tuple[int, ...]]:
        """The axes of a query, key or value that make up each of cuDNN's."""
        examples, heads = (
            tuple(axis + (axis >= self.length_axis) for axis in axes)
            for axes in (self.examples, self.heads)
        )
        middle = [(self.length_axis,), heads][:: -1 if self.heads_first else 1]
        return [examples, *middle, (len(self.batch) + 1,)]

    def _score_groups(self) -> list[tuple[int, ...]]:
        return [self.examples, self.heads, (len(self.batch),), (len(self.batch) + 1,)]

    def fold(self, x: jax.Array) -> jax.Array:
        return _merged(x, self._groups())

    def unfold(self, x: jax.Array, shape: Shape) -> jax.Array:
        return _split(x, self._groups(), shape)

    def fold_scores(self, x: jax.Array) -> jax.Array:
        """From [*batch, rows, columns]. Examples or heads that all share it keep the size 1."""
        shape = list(x.shape)
        for axes in self.examples, self.heads:
            if any(shape[axis] > 1 for axis in axes):
                shape = [self.batch[i] if i in axes else size for i, size in enumerate(shape)]
        return _merged(jnp.broadcast_to(x, shape), self._score_groups())

    def unfold_scores(self, x: jax.Array, rows: int, columns: int) -> jax.Array:
        return _split(x, self._score_groups(), (*self.batch, rows, columns))


def _merged(x: jax.Array, groups: Sequence[tuple[int, ...]]) -> jax.Array:
    sizes = [math.prod(x.shape[axis] for axis in axes) for axes in groups]
    return x.transpose(sum(groups, ())).reshape(sizes)


def _split(x: jax.Array, groups: Sequence[tuple[int, ...]], shape: Shape) -> jax.Array:
    """Undoes `_merged`, and drops any padding."""
    order = sum(groups, ())
    x = _cropped(x, [math.prod(shape[axis] for axis in axes) for axes in groups])
    return x.reshape(permuted(shape, order)).transpose(inverse(order))


@dataclasses.dataclass(frozen=True)
class Kernels:
    """cuDNN's two passes, for arrays on attention's own axes. Rows are [*batch, queries, 1]."""

    folding: Folding
    shapes: tuple[Shape, ...]  # Of the query, the key and the value.
    fused: compat.FusedAttention

    @classmethod
    def of(
        cls, problem: Attention, arrays: Arrays, is_causal: bool = False, window: int | None = None
    ) -> Kernels:
        """Of the optional arrays it reads the bias, which is the table, and the key lengths."""
        folding, table, lengths = Folding.of(problem, arrays), arrays.bias, arrays.key_lengths
        axis, folded = 1 + folding.heads_first, [folding.fold(x) for x in arrays[:3]]
        keys, examples = folded[1].shape[axis], folded[0].shape[0]
        # cuDNN needs one depth, in multiples of 16 bytes. With a table it needs even lengths.
        depth = -(-max(x.shape[-1] for x in folded) // 8) * 8
        for index, x in enumerate(folded):
            shape = [*x.shape[:-1], depth]
            shape[axis] += shape[axis] % 2 * (table is not None)
            folded[index] = _padded(x, shape)
        padded_queries, padded_keys = (x.shape[axis] for x in folded[:2])
        if table is not None:
            table = folding.fold_scores(table)
            rows = arrays.query.shape[problem.length_axis]
            # The backward kernel gives wrong gradients for one row that all queries share.
            table = jnp.broadcast_to(table, (*table.shape[:2], rows, keys))
            shape = [*table.shape[:2], padded_queries, padded_keys]
            table = _padded(table, shape, hidden_score(table.dtype))
        if lengths is not None:
            lengths = folding.fold_scores(jnp.clip(lengths, 1, keys)[..., None, None]).ravel()
        # Without lengths, the backward kernel of some versions gives scores of 0 to the rest of
        # a half-filled tile of keys. Their weights overflow if all true scores are below -88.
        elif padded_keys % 128 == 64:
            lengths = jnp.asarray(keys)
        if lengths is not None:
            lengths = jnp.broadcast_to(lengths.astype(np.int32), examples)
        query, key, value = folded
        fused = compat.FusedAttention(
            query, key, value, table, lengths, problem.scale, folding.heads_first, is_causal, window
        )
        return cls(folding, tuple(x.shape for x in arrays[:3]), fused)

    @property
    def _lengths(self) -> list[int]:
        return [shape[self.folding.length_axis] for shape in self.shapes[:2]]

    def forward(self) -> tuple[jax.Array, jax.Array]:
        """The result, and the log-sum-exp of each row."""
        result, log_sums = self.fused.forward()
        return (
            self.folding.unfold(result, (*self.shapes[0][:-1], self.shapes[2][-1])),
            self.folding.unfold_scores(log_sums[..., None], self._lengths[0], 1),
        )

    def backward(
        self, result: jax.Array, log_sums: jax.Array, cotangent: jax.Array, *, of_table: bool
    ) -> list[jax.Array]:
        """The table's gradient is [*batch, queries, keys], whatever shares the table."""
        folding, fused = self.folding, self.fused
        result, cotangent = (
            _padded(folding.fold(x), fused.query.shape) for x in (result, cotangent)
        )
        log_sums = folding.fold_scores(log_sums)[..., 0]
        rows = *log_sums.shape[:2], fused.query.shape[1 + folding.heads_first]
        if of_table:  # cuDNN would sum a shared one with atomics, in 16 bits.
            fused = fused._replace(
                table=jnp.broadcast_to(fused.table, (*rows, fused.table.shape[-1]))
            )
        log_sums = _padded(log_sums, rows, WEIGHTLESS)
        found = fused.backward(result, log_sums, cotangent, of_table=of_table)
        return [
            *map(folding.unfold, found[:3], self.shapes),
            *(folding.unfold_scores(x, *self._lengths) for x in found[3:]),
        ]
