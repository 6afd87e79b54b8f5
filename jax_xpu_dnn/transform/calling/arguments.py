"""One call's arguments as leaves, and which of the leaves are static."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import itertools
import types
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax

from jax_xpu_dnn import compat
from jax_xpu_dnn.transform import static
from jax_xpu_dnn.transform.calling import contents
from jax_xpu_dnn.transform.calling.options import Key, Selection

Tree = tuple[tuple[Any, ...], dict[str, Any]]  # Positional and keyword arguments.

_NUMBERS = (int, float, complex)


@dataclasses.dataclass(frozen=True)
class Declared:
    """Makes one leaf of an argument that `static_argnums` or `static_argnames` names."""

    value: Any


def declare(tree: Tree, selection: Selection, carried: int) -> Tree:
    """Marks the selected arguments. The first `carried` come with the function, not the call."""
    args, kwargs = tree
    count = len(args) - carried
    return (
        tuple(
            Declared(value) if position >= 0 and selection.has(position, count) else value
            for position, value in enumerate(args, -carried)
        ),
        {key: Declared(x) if selection.has(key, count) else x for key, x in kwargs.items()},
    )


class Arguments(NamedTuple):
    given: Tree
    tree: Tree  # The same, with its nnx objects flattened.
    leaves: list[Any]
    treedef: Any
    classes: tuple[type, ...]  # Of the leaves.

    @classmethod
    def of(cls, given: Tree, tree: Tree) -> Arguments:
        leaves, treedef = jax.tree_util.tree_flatten(tree)
        return cls(given, tree, leaves, treedef, tuple(map(type, leaves)))


@dataclasses.dataclass(frozen=True, eq=False)
class Parameter:
    """One argument. Those that the function carries have negative positions."""

    key: Key
    name: str
    treedef: Any
    leaves: range  # Its positions among the leaves of the call.
    declared: bool

    @property
    def is_carried(self) -> bool:
        return isinstance(self.key, int) and self.key < 0

    def value(self, tree: Tree, carried: int) -> Any:
        return tree[1][self.key] if isinstance(self.key, str) else tree[0][self.key + carried]


@dataclasses.dataclass(frozen=True)
class Roles:
    """Positions among the leaves of a call. The leaves that are in none of these are arrays."""

    static: tuple[int, ...]
    objects: tuple[int, ...]  # The static leaves that may hold arrays.
    numbers: tuple[int, ...]  # The Python numbers that are traced.

    def with_static(self, numbers: Iterable[int]) -> Roles:
        static = {*self.static, *{*numbers}.intersection(self.numbers)}
        traced = tuple(i for i in self.numbers if i not in static)
        return Roles(tuple(sorted(static)), self.objects, traced)


class Signature:
    """What the calls whose arguments have one pytree structure have in common."""

    def __init__(
        self, arguments: Arguments, carried: int, python_signature: inspect.Signature | None
    ) -> None:
        args, kwargs = arguments.tree
        self.treedef, self.count = arguments.treedef, len(args) - carried
        self.parameters: list[Parameter] = []
        keys: list[Key] = [*range(-carried, self.count), *sorted(kwargs)]
        values = [*args, *(kwargs[key] for key in sorted(kwargs))]
        treedefs = (child for part in self.treedef.children() for child in part.children())
        end = 0
        for key, value, treedef in zip(keys, values, treedefs, strict=True):
            start, end = end, end + treedef.num_leaves
            name = _parameter_name(key, python_signature)
            declared = isinstance(value, Declared)
            self.parameters.append(Parameter(key, name, treedef, range(start, end), declared))
        self.known_roles: dict[tuple[type, ...], Roles] = {}  # By the classes of the leaves.

    def roles(self, arguments: Arguments) -> Roles:
        if (known := self.known_roles.get(arguments.classes)) is not None:
            return known
        classes = arguments.classes
        others = [i for i, leaf in enumerate(arguments.leaves) if not static.is_array(leaf)]
        is_setting = _inside_equinox_modules(arguments.tree) if others else []
        numbers = tuple(i for i in others if classes[i] in _NUMBERS and not is_setting[i])
        plain = (*contents.ATOMS, types.FunctionType, Declared)
        objects = tuple(i for i in others if classes[i] not in plain)
        roles = Roles(tuple(sorted({*others} - {*numbers})), objects, numbers)
        self.known_roles[classes] = roles
        return roles

    @functools.cached_property
    def leaf_names(self) -> list[str]:
        """Each leaf as users write it, such as `config['width']`."""
        return [
            parameter.name + jax.tree_util.keystr(path)
            for parameter in self.parameters
            for path in _leaf_paths(parameter.treedef)
        ]

    def static_values(self, leaves: Sequence[Any], positions: Sequence[int]) -> tuple[Any, ...]:
        values = tuple(static.key(_undeclared(leaves[i])) for i in positions)
        for i, value in zip(positions, values, strict=True):
            try:
                hash(value)
            except TypeError:
                raise TypeError(
                    f"the argument {self.leaf_names[i]} holds {_undeclared(leaves[i])!r}, which is "
                    f"{'static but not' if type(leaves[i]) is Declared else 'neither an array nor'}"
                    " hashable: static values select the compiled program"
                ) from None
        return values

    def fingerprints(self, leaves: Sequence[Any], roles: Roles) -> dict[int, Hashable]:
        """For each static object that holds arrays, what identifies their present values."""
        found: dict[int, Hashable] = {}
        # A model repeats a few objects, such as its activation, in every layer.
        for i in {id(leaves[i]): i for i in roles.objects}.values():
            if fingerprint := contents.fingerprint(self.leaf_names[i], leaves[i]):
                found[i] = fingerprint
        return found


def _undeclared(leaf: Any) -> Any:
    return leaf.value if type(leaf) is Declared else leaf


def _parameter_name(key: Key, signature: inspect.Signature | None) -> str:
    if isinstance(key, str):
        return key
    if key < 0:
        return "fn"
    parameters = signature.parameters.values() if signature else ()
    names = [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    return names[key] if key < len(names) else f"argument_{key}"


def _leaf_paths(treedef: Any) -> list[Any]:
    try:
        tree = treedef.unflatten(range(treedef.num_leaves))
        paths = [path for path, _ in jax.tree.leaves_with_path(tree)]
    except Exception:  # A user's node may refuse these stand-ins for its leaves.
        paths = []
    return paths if len(paths) == treedef.num_leaves else [()] * treedef.num_leaves


def _inside_equinox_modules(tree: Tree) -> list[bool]:
    """For each leaf. Equinox's layers keep their settings there, and test their types."""
    module = compat.equinox_module_type()
    branches = jax.tree.leaves(tree, lambda node: isinstance(node, module))
    flags = ([isinstance(x, module)] * len(jax.tree.leaves(x)) for x in branches)
    return list(itertools.chain.from_iterable(flags))
