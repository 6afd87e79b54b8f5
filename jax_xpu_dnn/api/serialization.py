"""Registers the public pytrees with `jax.export` and `flax.serialization`, which each keep a list.

The names of the classes and of their fields end up in users' files, and so must not change.
"""

from __future__ import annotations

import importlib.abc
import json
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from jax_xpu_dnn.core.post_ops import Binary, Dropout, Eltwise, PRelu, Sum
from jax_xpu_dnn.core.quantized import Quantized

# The children of each are attributes, and its static data is None or a tuple of strings.
_PYTREES = (Binary, Dropout, Eltwise, PRelu, Quantized, Sum)


def _register_with_export() -> None:
    for cls in _PYTREES:
        jax.export.register_pytree_node_serialization(
            cls,
            serialized_name=f"jax_xpu_dnn.{cls.__name__}",
            serialize_auxdata=lambda static: json.dumps(static).encode(),
            deserialize_auxdata=_static_data,
        )


def _static_data(serialized: bytes) -> tuple[str, ...] | None:
    names = json.loads(serialized)
    return None if names is None else tuple(names)


def _fields(node: Any) -> tuple[dict[str, Any], Any]:
    """A pytree's own children by name, and the structure that holds them."""
    children, structure = jax.tree.flatten_with_path(node, is_leaf=lambda x: x is not node)
    return {key.name: child for (key,), child in children}, structure


def _is_key(value: Any) -> bool:
    """Flax cannot write a typed random key, so one is saved as its integers."""
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def _register_with_flax(flax: ModuleType) -> None:
    def save(node: Any) -> dict[str, Any]:
        return {
            name: jax.random.key_data(child) if _is_key(child) else flax.to_state_dict(child)
            for name, child in _fields(node)[0].items()
        }

    def restore_field(name: str, target: Any, state: Any) -> Any:
        if _is_key(target):
            return jax.random.wrap_key_data(state, impl=jax.random.key_impl(target))
        return flax.from_state_dict(target, state, name=name)

    def restore(target: Any, state: Any) -> Any:
        fields, structure = _fields(target)
        if not isinstance(state, dict) or state.keys() != fields.keys():
            found = list(state) if isinstance(state, dict) else f"a {type(state).__name__}"
            raise ValueError(
                f"the state of a {type(target).__name__} must have the fields {list(fields)}, "
                f"not {found}, at path {flax.current_path()}"
            )
        return structure.unflatten(restore_field(k, x, state[k]) for k, x in fields.items())

    for cls in _PYTREES:
        flax.register_serialization_state(cls, save, restore, override=True)


def _when_imported(name: str, action: Callable[[ModuleType], None]) -> None:
    """Calls `action` on a module: now if it has been imported, or else as soon as it is."""
    if module := sys.modules.get(name):
        action(module)
    else:
        sys.meta_path.insert(0, _ImportWatcher(name, action))


class _ImportWatcher(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Has one module found and loaded as it would be anyway, and then calls `action` on it."""

    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name, self._action = name, action
        self._loader: Any = None

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        later_finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (x.find_spec(name, path, target) for x in later_finders)), None)
        if spec is not None:
            self._loader, spec.loader = spec.loader, self
        return spec

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._action(module)


_register_with_export()
# Flax is optional and slow to import, so its turn comes when something else imports it.
_when_imported("flax.serialization", _register_with_flax)
