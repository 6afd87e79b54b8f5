"""The optional SYCL extension, which serves "sycl", "onednn", and "native" on the oneAPI platform.

The extension holds only the handlers. It loads the kernels and Intel's runtime on first use.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from jax_xpu_dnn.backends import ffi, loading
from jax_xpu_dnn.core.call import Call

BACKENDS = ("sycl", "onednn")

extension = loading.Extension(
    "SYCL",
    "with Intel's compiler on the PATH, "
    '`pip install ".[sycl]" -Ccmake.define.JAX_XPU_DNN_SYCL=ON` builds it',
    lambda module: module.registrations(),
)


@functools.cache
def load_error() -> str | None:
    """Why the extension is unusable, if it is. This starts the SYCL runtime."""
    try:
        extension().devices()
    except RuntimeError as error:
        return str(error)
    return None


def operations() -> list[str]:
    """The names of those that it has kernels for."""
    return list(extension().operations())


def plan(call: Call, operands: Sequence[Any]) -> ffi.Plan:
    return ffi.plan(extension().onednn if call.backend == "onednn" else extension(), call, operands)
