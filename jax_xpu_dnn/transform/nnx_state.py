"""Carries Flax nnx objects through a trace, and their changes back out of it.

They are pytrees, but flattening one copies it, which would lose updated batch statistics and RNG
counts without a word. Flax is never imported here: if no one has, no argument can be from it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import jax

_TAG = "jax_xpu_dnn.accelerate"


def _nnx() -> Any:
    return sys.modules.get("flax.nnx")


def is_object(value: Any) -> bool:
    return _nnx() is not None and isinstance(value, (_nnx().Pytree, _nnx().Variable))


def holds_object(tree: Any) -> bool:
    return _nnx() is not None and any(map(is_object, jax.tree.leaves(tree, is_object)))


@dataclasses.dataclass(frozen=True)
class _Slot:
    """Stands in a pytree for one of the objects that were taken out of it."""

    index: int


def _take_objects(tree: Any) -> tuple[Any, list[Any]]:
    objects: list[Any] = []

    def take(leaf: Any) -> Any:
        if not is_object(leaf):
            return leaf
        objects.append(leaf)
        return _Slot(len(objects) - 1)

    return jax.tree.map(take, tree, is_leaf=is_object), objects


def _put_objects(tree: Any, objects: list[Any]) -> Any:
    return jax.tree.map(lambda leaf: objects[leaf.index] if isinstance(leaf, _Slot) else leaf, tree)


def _split(objects: Any) -> Any:
    with _nnx().split_context(_TAG) as context:
        return context.split(objects)


def _merge(parts: Any, *, inside: bool) -> Any:
    with _nnx().merge_context(_TAG, inside) as context:
        return context.merge(*parts)


def _snapshot(objects: Any) -> tuple[Any, list[Any]]:
    leaves, structure = jax.tree.flatten(_nnx().split(objects))
    return structure, leaves


def scope(arguments: Any) -> contextlib.AbstractContextManager[Any]:
    """Spans one call: `pack`, the traced `run`, and `unpack`."""
    return _nnx().update_context(_TAG) if holds_object(arguments) else contextlib.nullcontext()


def pack(arguments: Any) -> tuple[Any, Any]:
    """The arguments as plain data."""
    if not holds_object(arguments):
        return arguments, None
    rest, objects = _take_objects(arguments)
    return rest, _split(objects)


def run(function: Callable[[Any], Any], packed: tuple[Any, Any]) -> tuple[Any, Any]:
    """Calls `function` on the arguments, and packs its result with the objects' new state."""
    rest, parts = packed
    if parts is None:
        return function(rest), None
    objects = _merge(parts, inside=True)
    structure, leaves = _snapshot(objects)
    result, returned = _take_objects(function(_put_objects(rest, objects)))
    new_structure, new_leaves = _snapshot(objects)
    # Objects that were only read are not written to, so they may belong to an outer trace.
    if structure == new_structure and list(map(id, leaves)) == list(map(id, new_leaves)):
        if not returned:
            return result, None
        objects = []
    return result, _split((objects, returned))


def unpack(packed: tuple[Any, Any]) -> Any:
    """The function's result. Updates the caller's objects."""
    result, parts = packed
    return result if parts is None else _put_objects(result, _merge(parts, inside=False)[1])
