"""`tests/release/test_loading.py` checks what users see of a JAX that is too old or too new."""

import jaxlib

from jax_xpu_dnn import compat
from jax_xpu_dnn.backends import cpu


def test_jaxlib_judges_a_handler_at_once(monkeypatch):
    register, outcomes = jaxlib._jax.register_custom_call_target, []
    monkeypatch.setattr(
        jaxlib._jax, "register_custom_call_target", lambda *args: outcomes.append(register(*args))
    )
    handler = next(iter(cpu.extension().registrations().values()))
    assert not compat.refuses_handler("probe", handler), "jaxlib refuses this version of the FFI"
    assert outcomes, "jaxlib registers handlers another way, so a refusal would stop JAX starting"
