"""The oldest JAX that works, and which FFI handlers its jaxlib accepts."""

from __future__ import annotations

from typing import Any

import jax
import jaxlib

_OLDEST = (0, 10, 2)

if min(jax.version.__version_info__, jaxlib.version.__version_info__) < _OLDEST:
    raise ImportError(
        f"jax_xpu_dnn needs jax and jaxlib {'.'.join(map(str, _OLDEST))} or newer, and found "
        f"jax {jax.__version__} with jaxlib {jaxlib.version.__version__}: "
        "pip install --upgrade jax jaxlib"
    )


def refuses_handler(name: str, handler: Any) -> bool:
    """Whether a handler's version of the FFI is too new or too old for this jaxlib.

    The public function only queues a handler, and the refusal then comes while JAX starts. So this
    registers it at once, under a `name` of its own and for a platform that does not exist.
    """
    try:
        jaxlib._jax.register_custom_call_target(name, handler, "jax_xpu_dnn", 1)
    except jax.errors.JaxRuntimeError:
        return True
    except (AttributeError, TypeError):
        pass  # The call is private to jaxlib. A release that moves it is no reason to stop.
    return False
