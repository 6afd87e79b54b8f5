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

# By the id of a living function or model.
_BY_OWNER: dict[int, dict[Hashable, Dispatcher]] = {}

# A model that is a pytree passes its arrays as arguments, so models of one structure can share.
_BY_STRUCTURE = weakref.WeakValueDictionary[Hashable, Dispatcher]()

# Training replaces such a model with every step. These outlive their models, and are only for
# structures that close over no arrays.
_RECENT = collections.deque[Dispatcher](maxlen=16)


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


def _belongings(owner: Any) -> dict[Hashable, Dispatcher] | None:
    """What is kept for as long as `owner` lives, unless that cannot be known."""
    if id(owner) not in _BY_OWNER:
        try:
            weakref.finalize(owner, _BY_OWNER.pop, id(owner), None)
        except TypeError:
            return None
    return _BY_OWNER.setdefault(id(owner), {})


def _for_function(fn: Callable[..., Any], options: Options) -> Dispatcher:
    # The arrays of an object, such as a bound method's, may have changed since it was last wrapped.
    is_fixed = not any(True for _ in contents.arrays_in([fn]))
    kept = _belongings(fn) if is_fixed else None
    if kept is None:
        return Dispatcher(_described(fn, lambda: fn, 0), options)
    if options.key not in kept:
        kept[options.key] = Dispatcher(_described(fn, weakref.ref(fn), 0), options)
    return kept[options.key]


def _for_pytree(fn: Callable[..., Any], tree: Any, options: Options) -> Dispatcher:
    flat = nnx_state.flatten(tree, tag=None) if nnx_state.holds_object(tree) else tree
    leaves, structure = jax.tree.flatten(flat)
    objects = [x for x in leaves if not static.is_array(x) and type(x) not in contents.ATOMS]
    # The dispatcher's programs keep these objects alive, or else nothing depends on which they are.
    key = structure, tuple(map(id, objects)), options.key
    dispatcher = _BY_STRUCTURE.get(key)
    if dispatcher is None:
        dispatcher = _BY_STRUCTURE[key] = Dispatcher(_described(fn, lambda: _call, 1), options)
        closed_over = contents.arrays_in([structure, *objects], closures=True, classes=True)
        if not any(True for _ in closed_over):
            _RECENT.append(dispatcher)
    kept = _belongings(fn.__self__ if isinstance(fn, types.MethodType) else fn)
    if kept is not None:
        kept[key] = dispatcher
    return dispatcher


def dispatcher_for(fn: Callable[..., Any], options: Options) -> tuple[Dispatcher, tuple[Any, ...]]:
    """The dispatcher, and the arguments that go before those of each call."""
    tree = _as_pytree(fn)
    if tree is None:
        return _for_function(fn, options), ()
    return _for_pytree(fn, tree, options), (tree,)
