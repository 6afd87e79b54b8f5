"""How the `Conv`, `Dense` and `Linear` of Flax compute a call. Flax is imported only on use."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import jax
from jax import lax


class WithoutBias:
    """A stand-in for `self` in Flax's own `__call__`: the same layer, whose product adds the bias.

    Flax adds the bias after its hook returns, which is too late for post-ops. So it is shown a
    layer without a bias, and the real one joins when types are promoted. This rests on the order of
    Flax's steps: it makes the kernel, calls `promote_dtype`, and only then calls the hook.
    """

    use_bias = False
    bias = None
    conv_general_dilated_cls = None
    dot_general_cls = None

    def __init__(
        self,
        layer: Any,
        hook: str,
        promote: Callable[[jax.Array, jax.Array], Any],
        product: Callable[..., jax.Array],
    ) -> None:
        """`hook` names the layer's attribute for lax's function.

        `promote(inputs, kernel)` makes the bias, and returns all three in their common type.
        `product(users_hook, bias, *args, **kwargs)` gets the user's own hook or None, and then what
        Flax passes to a hook.
        """
        self._layer, self._hook, self._promote, self._product = layer, hook, promote, product

    def __getattr__(self, name: str) -> Any:
        return self._call_hook if name == self._hook else getattr(self._layer, name)

    def promote_dtype(self, *arrays: Any, dtype: Any) -> tuple[jax.Array, jax.Array, None]:
        # linen passes three arguments, and nnx a tuple of them.
        inputs, kernel, _ = arrays[0] if len(arrays) == 1 else arrays
        inputs, kernel, self._promoted_bias = self._promote(inputs, kernel)
        return inputs, kernel, None

    def _call_hook(self, *args: Any, **kwargs: Any) -> jax.Array:
        make_hook = getattr(self._layer, f"{self._hook}_cls", None)
        hook = getattr(self._layer, self._hook) if make_hook is None else make_hook()
        users_hook = None if hook is getattr(lax, self._hook) else hook
        return self._product(users_hook, self._promoted_bias, *args, **kwargs)


def linen_padding(padding: Any, rank: int) -> Any:
    """A layer's `padding` as a string, or as a pair for each axis."""
    return importlib.import_module("flax.linen.linear").canonicalize_padding(padding, rank)


def nnx_padding(padding: Any, rank: int) -> Any:
    return importlib.import_module("flax.nnx.nn.linear").canonicalize_padding(padding, rank)
