"""Makes XLA store an array, where it would compute the array again for each reader."""

from __future__ import annotations

import jax
import jax.numpy as jnp


def stored(integers: jax.Array) -> jax.Array:
    """The same integers, which must be from 0 to 4095.

    XLA repeats cheap operations in each reader and never a square root. `optimization_barrier`
    does not stop it on jax 0.10. A GPU's root may fall just short, so it is rounded.
    """
    squares = jnp.square(integers.astype(jnp.int32)).astype(jnp.float32)
    return (jnp.sqrt(squares) + 0.5).astype(integers.dtype)
