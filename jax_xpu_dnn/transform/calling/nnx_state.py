"""Carries Flax nnx objects through a trace, and their changes back out of it.

They are pytrees, but flattening one copies it, which would lose updated batch statistics and RNG
counts without a word.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from jax_xpu_dnn import compat

# Under this tag, Flax matches the objects inside a call with those outside it.
CALL = "jax_xpu_dnn.accelerate"


def is_object(value: Any) -> bool:
    return isinstance(value, compat.nnx_object_types())


def holds_object(tree: Any) -> bool:
    return bool(compat.nnx_object_types()) and any(map(is_object, jax.tree.leaves(tree, is_object)))


class Flat(NamedTuple):
    """An object as plain data. What it shares with an earlier object is only in that one."""

    graphdef: Any
    leaves: list[Any]


def _is_flat(value: Any) -> bool:
    return isinstance(value, Flat)


def flatten(tree: Any, *, tag: str | None = CALL) -> Any:
    """`tree` with each object as a `Flat`. Without a tag, it is no part of the current call."""
    with compat.nnx_flattener(tag) as flatten_object:
        return jax.tree.map(
            lambda x: Flat(*flatten_object(x)) if is_object(x) else x,
            tree,
            is_leaf=is_object,
        )


def unflatten(tree: Any, *, inside: bool = False, tag: str | None = CALL) -> Any:
    """The reverse. Outside the trace, and with the tag, this updates the caller's objects."""
    with compat.nnx_unflattener(tag, inside=inside) as unflatten_object:
        return jax.tree.map(
            lambda x: unflatten_object(*x) if _is_flat(x) else x, tree, is_leaf=_is_flat
        )


@contextlib.contextmanager
def arguments_scope(tree: Any, has_objects: bool) -> Iterator[Any]:
    """Gives a call's arguments flattened, and must span the call until they are updated."""
    if not has_objects:
        yield tree
        return
    with compat.nnx_call_scope(CALL):
        yield flatten(tree)


def objects_in(tree: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(tree, is_object) if is_object(leaf)]


@dataclasses.dataclass(frozen=True)
class _Slot:
    """Stands in a result for one of the objects that were taken out of it."""

    index: int


def take_objects(result: Any) -> tuple[Any, list[Any]]:
    objects: list[Any] = []

    def take(leaf: Any) -> Any:
        if not is_object(leaf):
            return leaf
        objects.append(leaf)
        return _Slot(len(objects) - 1)

    return jax.tree.map(take, result, is_leaf=is_object), objects


def put_objects(result: Any, objects: Sequence[Any]) -> Any:
    if not objects:
        return result
    return jax.tree.map(lambda x: objects[x.index] if isinstance(x, _Slot) else x, result)


def watch(objects: Sequence[Any]) -> Callable[[], list[Any] | None]:
    """A function that gives the leaves that the objects have gained, or None if nothing changed."""
    structure: Any
    leaves, structure = jax.tree.flatten(flatten(objects, tag=None))

    def changes() -> list[Any] | None:
        new_leaves, new_structure = jax.tree.flatten(flatten(objects, tag=None))
        old = list(map(id, leaves))
        if structure == new_structure and old == list(map(id, new_leaves)):
            return None
        known = set(old)
        return [leaf for leaf in new_leaves if id(leaf) not in known]

    return changes
