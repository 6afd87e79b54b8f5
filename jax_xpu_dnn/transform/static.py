"""Separates the arrays in a pytree, which are traced, from all else, which is static."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

_TRACED = object()


def _is_array(leaf: Any) -> bool:
    if isinstance(leaf, (np.ndarray, np.generic)):
        return leaf.dtype.kind not in "OSUMm"
    return isinstance(leaf, (jax.Array, jax.core.Tracer, jax.Ref, jax.ShapeDtypeStruct))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Skeleton:
    """A pytree without its arrays. It is itself a pytree with no leaves, so `jit` keys on it."""

    structure: Any
    leaves: tuple[Any, ...]

    def fill(self, arrays: Sequence[Any]) -> Any:
        remaining = iter(arrays)
        leaves = (next(remaining) if leaf is _TRACED else leaf for leaf in self.leaves)
        return jax.tree.unflatten(self.structure, leaves)

    def check_hashable(self) -> None:
        for leaf in self.leaves:
            try:
                hash(leaf)
            except TypeError:
                raise TypeError(
                    f"an argument holds {leaf!r}, which is neither an array nor hashable: "
                    "whatever is not an array is static, and selects the compiled program"
                ) from None

    @functools.cached_property
    def _key(self) -> tuple[Any, ...]:
        # 1, 1.0 and True are equal, as are 0.0 and -0.0, yet they give different programs.
        return self.structure, tuple(
            (type(leaf), repr(leaf) if isinstance(leaf, (float, complex)) else leaf)
            for leaf in self.leaves
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Skeleton) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self.structure)


def split(tree: Any) -> tuple[Skeleton, list[Any]]:
    leaves, structure = jax.tree.flatten(tree)
    static = tuple(_TRACED if _is_array(leaf) else leaf for leaf in leaves)
    return Skeleton(structure, static), [leaf for leaf in leaves if _is_array(leaf)]
