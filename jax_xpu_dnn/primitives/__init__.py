"""One primitive for each operation, with rules that all follow from its `Problem`."""

from jax_xpu_dnn.primitives.definition import bind, bind_all, call_of

__all__ = ["bind", "bind_all", "call_of"]
