"""Whether XLA has been asked for results that repeat bit for bit.

cuDNN's backward kernel does not repeat. XLA then picks another, but in jaxlib 0.11.2 only for the
first of several equal calls, and the program fails as it starts. So attention stays with XLA.
"""

from __future__ import annotations

import contextlib
import contextvars
import os
from collections.abc import Iterator, Mapping
from typing import Any

_OPTIONS = ("xla_gpu_deterministic_ops", "xla_gpu_exclude_nondeterministic_ops")

_by_options = contextvars.ContextVar("deterministic", default=False)


def _asks(options: Mapping[str, Any]) -> bool:
    return any(str(options.get(name)).lower() in ("", "1", "true") for name in _OPTIONS)


@contextlib.contextmanager
def compiling_with(jit_options: Mapping[str, Any]) -> Iterator[None]:
    """For the passes of a function with these options of `jax.jit`. Lowering cannot see them."""
    token = _by_options.set(_by_options.get() or _asks(jit_options.get("compiler_options") or {}))
    try:
        yield
    finally:
        _by_options.reset(token)


def is_requested() -> bool:
    flags = (each.lstrip("-").partition("=") for each in os.environ.get("XLA_FLAGS", "").split())
    return _by_options.get() or _asks({name: value for name, _, value in flags})
