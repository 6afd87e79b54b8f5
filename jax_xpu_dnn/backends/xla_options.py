"""The options that the user has given XLA, for the few that change what we may hand it."""

from __future__ import annotations

import contextlib
import contextvars
import os
from collections.abc import Iterator, Mapping
from typing import Any

_of_functions: contextvars.ContextVar[tuple[tuple[str, Any], ...]] = contextvars.ContextVar(
    "compiler_options", default=()
)


@contextlib.contextmanager
def compiling_with(jit_options: Mapping[str, Any]) -> Iterator[None]:
    """For the passes of a function with these options of `jax.jit`. Lowering cannot see them."""
    own = (jit_options.get("compiler_options") or {}).items()
    token = _of_functions.set((*_of_functions.get(), *own))
    try:
        yield
    finally:
        _of_functions.reset(token)


def values(*names: str) -> set[str]:
    """Every value that one of these options was given, in lower case. A bare flag gives ""."""
    flags = (each.lstrip("-").partition("=") for each in os.environ.get("XLA_FLAGS", "").split())
    given = [*{name: value for name, _, value in flags}.items(), *_of_functions.get()]
    return {str(value).lower() for name, value in given if name in names}
