"""Shares the conditions of a match's masks out among a window, lengths and a boolean array."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_xpu_dnn.core.types import Shape
from jax_xpu_dnn.operations.attention import Window
from jax_xpu_dnn.transform.graph.conditions import Condition
from jax_xpu_dnn.transform.patterns.attention.arrangement import Arrangement, View


class Part(NamedTuple):
    """A condition on the axes of one mask. Its array is the number of an operand."""

    condition: Condition
    shape: Shape  # The mask's.
    view: View  # From the mask to the scores.

    def evaluate(self, operands: Sequence[jax.Array]) -> jax.Array:
        array = None if self.condition.array is None else operands[self.condition.array]
        return self.view(self.condition.evaluate(array, self.shape))

    def steps(self) -> dict[tuple[int, ...], int]:
        """Those of its index that are not 0, by the dimensions of their axes."""
        steps = enumerate(self.condition.position.steps if self.condition.position else ())
        return {self.view.layout.dimensions_of([axis]): step for axis, step in steps if step}

    def varies_along(self, dimension: int) -> bool:
        axes = (axis for axis, source in enumerate(self.condition.move) if source is not None)
        by_position = any(dimension in dimensions for dimensions in self.steps())
        return by_position or dimension in self.view.layout.dimensions_of(axes)

    def is_length_of(self, dimension: int | None, arrangement: Arrangement) -> bool:
        """Whether it says that the position along this dimension is below a number of an array."""
        _, array, move, is_negated = self.condition
        varying = (axis for axis, source in enumerate(move) if source is not None)
        lengths = {arrangement.queries, arrangement.keys}
        is_by_batch = lengths.isdisjoint(self.view.layout.dimensions_of(varying))
        is_limit = array is not None and not is_negated and is_by_batch
        return is_limit and dimension is not None and self.steps() == {(dimension,): 1}

    def lengths(self, operands: Sequence[jax.Array]) -> jax.Array:
        assert self.condition.position
        low, high = self.condition.position.extremes(self.shape)
        limits = self.view(self.condition.smallest(operands[self.condition.array]))[..., 0, 0]
        return (jnp.clip(limits, low, high + 1) - low).astype(np.int32)


def all_of(parts: Iterable[Part], operands: Sequence[jax.Array]) -> jax.Array | None:
    """At the smallest shape that broadcasts to the scores. None if there are no parts."""
    masks = [part.evaluate(operands) for part in parts]
    return functools.reduce(jnp.logical_and, masks) if masks else None


@dataclasses.dataclass(frozen=True)
class Masking:
    window: Window = (None, None)
    query_lengths: tuple[Part, ...] = ()
    key_lengths: tuple[Part, ...] = ()
    others: tuple[Part, ...] = ()

    @classmethod
    def of(cls, parts: Sequence[Part], arrangement: Arrangement) -> Masking:
        queries, keys = arrangement.queries, arrangement.keys
        # `i - j + offset < 0` limits the left side of the window, and its mirror image the right.
        sides: list[Any] = [{(queries,): sign, (keys,): -sign} for sign in (1, -1)]
        limits: tuple[list[int], ...] = [], []
        query_lengths, key_lengths, others = [], [], []
        for part in parts:
            index, array = part.condition[:2]
            if index and array is None and part.steps() in sides:
                limits[sides.index(part.steps())].append(-index.offset - 1)
            elif part.is_length_of(queries, arrangement):
                query_lengths.append(part)
            elif part.is_length_of(keys, arrangement):
                key_lengths.append(part)
            else:
                others.append(part)
        left, right = (min(side, default=None) for side in limits)
        return cls((left, right), tuple(query_lengths), tuple(key_lengths), tuple(others))

    def may_empty_a_row(self, queries: int, keys: int) -> bool:
        """Whether some query may see no key, given how many there are of each."""
        if self != Masking(self.window):
            return True
        left, right = self.window
        is_left_open = left is None or left >= max(queries - keys, 0)
        return not (is_left_open and (right is None or right >= 0))

    def arguments(self, operands: Sequence[jax.Array]) -> dict[str, Any]:
        """Those of `attend`."""
        found = {"window": self.window, "mask": all_of(self.others, operands)}
        for name in "query_lengths", "key_lengths":
            if lengths := [part.lengths(operands) for part in getattr(self, name)]:
                found[name] = functools.reduce(jnp.minimum, lengths)
        return found
