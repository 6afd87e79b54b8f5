"""The bilinear and fused primitives: shapes, batching, derivatives and lowering."""

from __future__ import annotations

import jax

from jax_xpu_dnn.core.call import Call
from jax_xpu_dnn.primitives import bilinear, fused


def bind(call: Call, *operands: jax.Array) -> jax.Array:
    """Runs a call on the simplest primitive that can express it."""
    if call.is_fused:
        return fused.bind(call, *operands)[0]
    return bilinear.bind(call, *operands)
