"""The arrays inside objects that are not pytrees.

Such an object is static, so its arrays become constants of the compiled program. That program is
right only while they stay the same.
"""

from __future__ import annotations

import gc
import hashlib
import logging
import types
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jax_xpu_dnn import compat

# NumPy arrays can change in place, so every call reads them. This much takes tens of milliseconds.
MAX_NUMPY_BYTES = 64 << 20

ATOMS = frozenset((bool, int, float, complex, str, bytes, type(None)))

_ARRAYS = (jax.Array, jax.core.Tracer, jax.Ref, np.ndarray, np.generic)
# From these, much of the process can be reached.
_NOT_ENTERED = (types.ModuleType, types.FrameType, types.BuiltinFunctionType, logging.Logger)


def arrays_in(
    roots: Iterable[Any], *, closures: bool = False, classes: bool = False
) -> Iterator[Any]:
    """Each reference to an array, of any library, that these objects hold.

    With `closures` that includes what their functions close over, and with `classes` also what the
    methods do of classes that were defined inside a function.
    """
    stack, seen = list(roots), set()
    while stack:
        value = stack.pop()
        if type(value) in ATOMS or id(value) in seen:
            continue
        if isinstance(value, _ARRAYS) or hasattr(type(value), "__dlpack__"):
            yield value
            continue
        seen.add(id(value))
        if isinstance(value, types.FunctionType):
            stack += (value.__closure__, value.__defaults__, value.__kwdefaults__) * closures
        elif isinstance(value, type):
            stack += (*vars(value).values(),) * (classes and "<locals>" in value.__qualname__)
        elif _is_wrapper(value):
            stack += (value.__wrapped__,) * closures
        elif not isinstance(value, _NOT_ENTERED):
            stack += gc.get_referents(value)


def holds_tracer(value: Any, trace: Any) -> bool:
    """Whether an object, or a function in it, holds an array that belongs to this trace."""
    return any(compat.belongs_to(trace, array) for array in arrays_in([value], closures=True))


def _is_wrapper(value: Any) -> bool:
    """Whether this is a function with caches of its own, such as the result of `jax.jit`."""
    is_method = isinstance(value, types.MethodType)  # It shows its function's attributes.
    return callable(value) and not is_method and "__wrapped__" in getattr(value, "__dict__", ())


class _Identity:
    """Equal for the very same object, which it keeps alive so that no other gets its id."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


def fingerprint(name: str, value: Any) -> tuple[Hashable, ...]:
    """Changes when any array in the static argument `value` does."""
    parts: list[Hashable] = []
    numpy_bytes = 0
    for array in arrays_in([value]):
        if isinstance(array, (np.ndarray, np.generic)):
            numpy_bytes += array.nbytes
            if numpy_bytes > MAX_NUMPY_BYTES:
                raise _refusal(name, f"over {MAX_NUMPY_BYTES >> 20} MB of NumPy arrays")
            parts.append((array.shape, array.dtype, hashlib.sha256(array.tobytes()).digest()))
        elif isinstance(array, _ARRAYS):
            parts.append(_Identity(array))
        else:
            raise _refusal(name, f"an array of the type {type_name(array)}")
    return tuple(parts)


def _refusal(name: str, what: str) -> TypeError:
    return TypeError(
        f"the argument {name} is or holds {what}, so accelerate cannot tell when it changes: pass "
        "JAX or NumPy arrays, alone or in a pytree, or name the argument in static_argnames if it "
        "never changes"
    )


def type_name(value: Any) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"
