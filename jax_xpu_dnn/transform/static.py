"""Separates the arrays in a pytree from its other leaves, which cannot pass through a trace."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

_TRACED = object()
_TYPES = (jax.ShapeDtypeStruct, jax.core.ShapedArray)


def is_array(leaf: Any) -> bool:
    if isinstance(leaf, (np.ndarray, np.generic)):
        return leaf.dtype.kind not in "OSUMm"
    return isinstance(leaf, (jax.Array, jax.core.Tracer, jax.Ref, *_TYPES))


def key(leaf: Any) -> tuple[type, Any]:
    """Tells apart 1, 1.0 and True, and 0.0 and -0.0, which give different programs."""
    return type(leaf), repr(leaf) if isinstance(leaf, (float, complex)) else leaf


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Skeleton:
    """A pytree without its arrays. It is itself a pytree with no leaves, so `jit` keys on it."""

    structure: Any
    leaves: tuple[Any, ...]

    @property
    def static_leaves(self) -> list[Any]:
        return [leaf for leaf in self.leaves if leaf is not _TRACED]

    def fill(self, arrays: Sequence[Any], convert: Callable[[Any], Any] = lambda x: x) -> Any:
        """The pytree, with its static leaves passed through `convert`."""
        remaining = iter(arrays)
        leaves = (next(remaining) if leaf is _TRACED else convert(leaf) for leaf in self.leaves)
        return jax.tree.unflatten(self.structure, leaves)

    @functools.cached_property
    def _key(self) -> tuple[Any, ...]:
        return self.structure, tuple(map(key, self.leaves))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Skeleton) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self.structure)


def split(tree: Any) -> tuple[Skeleton, list[Any]]:
    leaves, structure = jax.tree.flatten(tree)
    static = tuple(_TRACED if is_array(leaf) else leaf for leaf in leaves)
    return Skeleton(structure, static), [leaf for leaf in leaves if is_array(leaf)]
