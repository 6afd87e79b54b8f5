"""Orders of axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jax_xpu_dnn.core.types import Shape


def permuted(shape: Sequence[int], axes: Sequence[int]) -> Shape:
    return tuple(shape[axis] for axis in axes)


def inverse(axes: Sequence[int | None], rank: int | None = None) -> tuple[Any, ...]:
    """The place in `axes` of each axis of an array, or None for one that is left out.

    Without the array's `rank`, `axes` is a permutation.
    """
    every_axis = range(len(axes) if rank is None else rank)
    return tuple(axes.index(axis) if axis in axes else None for axis in every_axis)
