"""The optional SYCL extension, which serves "sycl", "onednn", and "native" on the oneAPI platform.

The extension holds only the handlers. It loads the kernels and Intel's runtime on first use.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import jax

from jax_xpu_dnn.backends import ffi
from jax_xpu_dnn.problem import Call

BACKENDS = ("sycl", "onednn")


@functools.cache
def _load() -> ModuleType | str:
    try:
        module = importlib.import_module("jax_xpu_dnn._sycl")
    except ImportError as error:
        return (
            f"the SYCL extension did not load ({error}); with Intel's compiler on the PATH, "
            '`pip install ".[sycl]" -Ccmake.define.JAX_XPU_DNN_SYCL=ON` builds it'
        )
    for platform, handlers in module.registrations().items():
        for name, handler in handlers.items():
            jax.ffi.register_ffi_target(name, handler, platform=platform)
    return module


@functools.cache
def load_error() -> str | None:
    """Why the extension is unusable, if it is. This starts the SYCL runtime."""
    loaded = _load()
    if isinstance(loaded, str):
        return loaded
    try:
        loaded.devices()
    except RuntimeError as error:
        return str(error)
    return None


def extension() -> ModuleType:
    loaded = _load()
    if isinstance(loaded, str):
        raise RuntimeError(loaded)
    return loaded


def kernel_name(call: Call, operands: Sequence[Any]) -> str:
    """The kernel that runs a call on operands of these shapes and types, for people to read."""
    kernels = extension().onednn if call.backend == "onednn" else extension()
    return ffi.kernel_name(kernels, call, operands)


# A deserialized program calls the handlers without lowering anything.
_load()
