"""Importing a compiled extension, which may be missing or built for another jaxlib."""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jaxlib

from jax_xpu_dnn import compat

Handlers = dict[str, dict[str, Any]]  # By platform, then by target name.


class Extension:
    """Calling it gives the module, or raises with `error`.

    It loads at once, because a deserialized program calls the handlers without lowering anything.
    """

    def __init__(self, name: str, remedy: str, handlers: Callable[[ModuleType], Handlers]) -> None:
        self.error: str | None = None
        try:
            self._module = importlib.import_module(f"jax_xpu_dnn._{name.lower()}")
        except ImportError as error:
            self.error = f"the {name} extension did not load ({error}); {remedy}"
            return
        by_platform = handlers(self._module).items()
        targets = [
            (platform, *target) for platform, named in by_platform for target in named.items()
        ]
        # A handler that jaxlib refuses would stop the whole platform from starting.
        if compat.refuses_handler(name, targets[0][-1]):
            self.error = (
                f"the {name} extension was built with the headers of jaxlib "
                f"{self._module.jaxlib_version}, which jaxlib {jaxlib.version.__version__} does "
                "not accept; install that release of jax, or a jax_xpu_dnn built for this one"
            )
            warnings.warn(f"jax_xpu_dnn: {self.error}", stacklevel=2)
            return
        for platform, target, handler in targets:
            jax.ffi.register_ffi_target(target, handler, platform=platform)

    def __call__(self) -> ModuleType:
        if self.error:
            raise RuntimeError(self.error)
        return self._module
