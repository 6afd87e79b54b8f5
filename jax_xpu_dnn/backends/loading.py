"""Importing a compiled extension that may not have been built."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from types import ModuleType


class Extension:
    """Calling it gives the module, or raises with `error`.

    It loads at once, because a deserialized program calls the handlers without lowering anything.
    """

    def __init__(self, name: str, remedy: str, set_up: Callable[[ModuleType], None]) -> None:
        self.error: str | None = None
        try:
            self._module = importlib.import_module(f"jax_xpu_dnn._{name.lower()}")
        except ImportError as error:
            self.error = f"the {name} extension did not load ({error}); {remedy}"
        else:
            set_up(self._module)

    def __call__(self) -> ModuleType:
        if self.error:
            raise RuntimeError(self.error)
        return self._module
