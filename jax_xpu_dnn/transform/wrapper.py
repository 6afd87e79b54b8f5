"""`accelerate`: its calling convention, and the cache of its compiled programs."""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

from jax_xpu_dnn.backends.selection import requested_backend
from jax_xpu_dnn.transform import nnx_state, static
from jax_xpu_dnn.transform.rewrite import Rewriter

P = ParamSpec("P")
R = TypeVar("R")
Function = Callable[..., Any]

# A program refers to its function weakly, so that both go when the function's last user does.
_PROGRAMS: weakref.WeakKeyDictionary[Function, tuple[Callable[[], Any], Any]]
_PROGRAMS = weakref.WeakKeyDictionary()


def _call(fn: Function, /, *args: Any, **kwargs: Any) -> Any:
    return fn(*args, **kwargs)


def _lift_state(fn: Function) -> tuple[Function, tuple[Any, ...]]:
    """A function and its first arguments, which hold whatever arrays and objects `fn` carries."""
    if isinstance(fn, types.MethodType) and nnx_state.is_object(fn.__self__):
        return fn.__func__, (fn.__self__,)
    if type(fn) is functools.partial:
        function, first = _lift_state(fn.func)
        if nnx_state.holds_object((first, fn.args, fn.keywords)):
            return _call, (jax.tree_util.Partial(function, *first, *fn.args, **fn.keywords),)
    if nnx_state.is_object(fn) or not jax.tree_util.all_leaves([fn]):
        return _call, (fn,)
    return fn, ()


def _jitted(get_function: Callable[[], Any]) -> Any:
    def call(arguments: tuple[Any, Any]) -> Any:
        return get_function()(*arguments[0], **arguments[1])

    def accelerated(skeleton: static.Skeleton, arrays: list[Any]) -> Any:
        rewritten = Rewriter(requested_backend()).function(functools.partial(nnx_state.run, call))
        return static.split(rewritten(skeleton.fill(arrays)))

    return jax.jit(accelerated)


class Program:
    """The rewritten `fn`. It is traced once for each set of types, static values and backend."""

    def __init__(self, fn: Function) -> None:
        if not callable(fn):
            raise TypeError(f"fn must be callable, not {fn!r}")
        function, self._first = _lift_state(fn)
        try:
            if function not in _PROGRAMS:
                _PROGRAMS[function] = (reference := weakref.ref(function)), _jitted(reference)
            get_function, self._jitted = _PROGRAMS[function]
            self._function = get_function()  # Keeps the cache's key, perhaps only equal, alive.
        except TypeError:  # It cannot be hashed, or referred to weakly.
            self._jitted = _jitted(lambda: function)

    def _operands(self, arguments: Any) -> tuple[static.Skeleton, list[Any]]:
        skeleton, arrays = static.split(nnx_state.pack(arguments))
        skeleton.check_hashable()
        return skeleton, arrays

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments = self._first + args, kwargs
        with nnx_state.scope(arguments):
            skeleton, arrays = self._jitted(*self._operands(arguments))
            return nnx_state.unpack(skeleton.fill(arrays))

    def trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, list[Any]]:
        """The jaxpr, and the arrays that it would run on. No argument is updated."""
        arguments = self._first + args, kwargs
        with nnx_state.scope(arguments):
            skeleton, arrays = self._operands(arguments)
            return self._jitted.trace(skeleton, arrays).jaxpr, arrays


def accelerate(fn: Callable[P, R]) -> Callable[P, R]:
    """`fn`, compiled like `jax.jit`, with its convolutions and matmuls on our kernels.

    A bias, inference batch norm, residual or activation is fused into the operation before it, and
    results are those of `fn` up to rounding. Arguments that are not arrays are static. Flax nnx
    objects among the arguments, or as `fn` itself, are updated in place.

        logits = accelerate(model.apply)(variables, images, train=False)
    """
    program = Program(fn)

    # A module's attributes are its state, which must not be copied onto the function.
    @functools.wraps(fn, updated=())
    def accelerated(*args: P.args, **kwargs: P.kwargs) -> R:
        result: R = program.run(args, kwargs)
        return result

    return accelerated
