"""Which wrappers share compiled programs, and when those are freed.

Programs hold what their function closes over, so they must go when it does. Yet `accelerate(fn)`
may be written anew in a loop, and must then find them again.
"""

from __future__ import annotations

import collections
import functools
import types
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax

from jax_xpu_dnn.transform import static
from jax_xpu_dnn.transform.calling import contents, nnx_state
from jax_xpu_dnn.transform.calling.dispatch import Dispatcher
from jax_xpu_dnn.transform.calling.options import Options, signature_of
from jax_xpu_dnn.transform.calling.program import Function

# By the id of a living function or model, then by options: its arrays' fingerprint and programs.
_BY_OWNER: dict[int, dict[Hashable, tuple[Hashable, Dispatcher]]] = {}

# A model that is a pytree passes its arrays as arguments, and training replaces it with every step.
# So models of one structure share programs, which outlive them unless they hold arrays.
_BY_STRUCTURE = collections.OrderedDict[Hashable, Dispatcher]()
_MOST_STRUCTURES = 64


def _call(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return fn(*args, **kwargs)


def _as_pytree(fn: Callable[..., Any]) -> Any:
    """A callable pytree with the arrays and nnx objects that `fn` carries, or None."""
    if isinstance(fn, types.MethodType) and nnx_state.is_object(fn.__self__):
        return jax.tree_util.Partial(fn.__func__, fn.__self__)
    if type(fn) is functools.partial:
        inner = _as_pytree(fn.func)
        if not nnx_state.holds_object((inner, fn.args, fn.keywords)):
            return None
        head = (fn.func,) if inner is None else (_call, inner)
        return jax.tree_util.Partial(*head, *fn.args, **fn.keywords)
    return fn if nnx_state.is_object(fn) or not jax.tree_util.all_leaves([fn]) else None


def _described(fn: Callable[..., Any], reference: Callable[[], Any], carried: int) -> Function:
    named: Any = fn
    while isinstance(named, functools.partial):
        named = named.func
    name = str(getattr(named, "__name__", type(named).__name__))
    signature = signature_of(fn)
    if signature is not None:  # Defaults and annotations may hold arrays.
        bare = (
            x.replace(default=None if x.default is not x.empty else x.empty, annotation=x.empty)
            for x in signature.parameters.values()
        )
        signature = signature.replace(parameters=[*bare], return_annotation=signature.empty)
    return Function(reference, carried, name, signature, getattr(named, "__code__", None))


def _holds_arrays(parts: list[Any]) -> bool:
    return any(True for _ in contents.arrays_in(parts, closures=True, classes=True))


def _kept_with(
    owner: Any, parts: list[Any], key: Hashable, create: Callable[[], Dispatcher]
) -> Dispatcher | None:
    """The dispatcher that lives as long as `owner` does, while the arrays in `parts` stay the same.

    None if either cannot be known.
    """
    try:
        fingerprint = contents.fingerprint("fn", parts)
        if id(owner) not in _BY_OWNER:
            weakref.finalize(owner, _BY_OWNER.pop, id(owner), None)
    except TypeError:
        return None
    kept = _BY_OWNER.setdefault(id(owner), {})
    if key not in kept or kept[key][0] != fingerprint:
        kept[key] = fingerprint, create()
    return kept[key][1]


def _for_function(fn: Callable[..., Any], options: Options) -> Dispatcher:
    kept = _kept_with(
        fn, [fn], options.key, lambda: Dispatcher(_described(fn, weakref.ref(fn), 0), options)
    )
    return kept or Dispatcher(_described(fn, lambda: fn, 0), options)


def _for_pytree(fn: Callable[..., Any], tree: Any, options: Options) -> Dispatcher:
    flat = nnx_state.flatten(tree, tag=None) if nnx_state.holds_object(tree) else tree
    leaves, structure = jax.tree.flatten(flat)
    objects = [x for x in leaves if not static.is_array(x) and type(x) not in contents.ATOMS]
    create = functools.partial(Dispatcher, _described(fn, lambda: _call, 1), options)
    if _holds_arrays([structure, *objects]):
        return _kept_with(fn, [structure, *objects], options.key, create) or create()

    # Functions among the leaves may differ in their names and parameters.
    key = structure, tuple(map(id, objects)), options.key

    def forget_if_it_holds_arrays(parts: list[Any]) -> None:
        if _holds_arrays(parts):
            _BY_STRUCTURE.pop(key, None)

    dispatcher = _BY_STRUCTURE.pop(key, None) or create(forget_if_it_holds_arrays)
    _BY_STRUCTURE[key] = dispatcher
    if len(_BY_STRUCTURE) > _MOST_STRUCTURES:
        _BY_STRUCTURE.popitem(last=False)
    return dispatcher


def dispatcher_for(fn: Callable[..., Any], options: Options) -> tuple[Dispatcher, tuple[Any, ...]]:
    """The dispatcher, and the arguments that go before those of each call."""
    tree = _as_pytree(fn)
    if tree is None:
        return _for_function(fn, options), ()
    return _for_pytree(fn, tree, options), (tree,)
