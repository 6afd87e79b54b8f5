"""Checks and spellings that the public functions share."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def choice(name: str, value: Any, choices: Collection[str]) -> str:
    """One of `choices`, in any letter case."""
    if isinstance(value, str) and value.lower() in choices:
        return value.lower()
    raise ValueError(f"{name}={value!r} is unknown: it must be one of {', '.join(choices)}")


def integer(name: str, value: Any, minimum: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must hold static integers, not {value!r}") from None
    if minimum is not None and number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {number}")
    return number


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, (int, np.bool_, np.integer)):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def switch(name: str, text: str) -> bool:
    """An environment variable that is on or off, in the spellings that JAX's own take."""
    on, off = ("1", "true", "t", "yes", "y", "on"), ("0", "false", "f", "no", "n", "off")
    return choice(name, text, on + off) in on


def is_sequence(value: Any) -> bool:
    return isinstance(value, (list, tuple, range)) or getattr(value, "ndim", 0) > 0


def one_per_axis(name: str, value: Any, rank: int) -> list[Any]:
    """A sequence's entries, or a single value repeated."""
    if not is_sequence(value):
        return [value] * rank
    if len(value) != rank:
        raise ValueError(f"{name}={value!r} must have one entry for each of {rank} spatial axes")
    return list(value)


def integers_per_axis(name: str, value: Any, rank: int, minimum: int) -> tuple[int, ...]:
    return tuple(integer(name, entry, minimum) for entry in one_per_axis(name, value, rank))


def shape(name: str, value: Any) -> tuple[int, ...]:
    """Sizes, of which symbolic ones pass unchanged."""
    given = value if is_sequence(value) else (value,)
    sizes: list[Any] = [n if jax.export.is_symbolic_dim(n) else integer(name, n, 0) for n in given]
    return tuple(sizes)


def array(name: str, value: Any) -> jax.Array:
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be an array, not {value!r}") from None


def real_array(name: str, value: Any) -> jax.Array:
    result = array(name, value)
    if not any(jnp.issubdtype(result.dtype, t) for t in (jnp.floating, jnp.integer, jnp.bool)):
        raise TypeError(f"{name} must hold real numbers, not {result.dtype}")
    return result


def dtype(name: str, value: Any, allowed: Sequence[np.dtype[Any]]) -> np.dtype[Any]:
    """One of `allowed`, narrowed as JAX does while 64-bit types are off."""
    try:
        result = jax.dtypes.canonicalize_dtype(value)
    except TypeError:
        result = None
    if result is None or result not in allowed:
        given = repr(value) if result is None else result
        raise TypeError(f"{name} must be one of {', '.join(map(str, allowed))}, not {given}")
    return np.dtype(result)


def typed_array(name: str, value: Any, types: Sequence[np.dtype[Any]]) -> jax.Array:
    result = array(name, value)
    dtype(f"the type of {name}", result.dtype, types)
    return result


def axes(name: str, value: Any, rank: int) -> list[int]:
    """One axis of the array x or several, counted from the front."""
    entries = [integer(name, entry) for entry in (value if is_sequence(value) else (value,))]
    if not all(-rank <= entry < rank for entry in entries):
        raise ValueError(f"{name}={value!r} is out of range for x, which has {rank} axes")
    return [entry % rank for entry in entries]


def known_value(value: Any) -> np.ndarray[Any, Any] | None:
    """The value of anything that is not traced, so that it can be checked now."""
    return None if isinstance(value, jax.core.Tracer) else np.asarray(value)
