"""Recognises the activations of `jax.nn` in a graph.

The patterns are the epilogue's own formulas. A match is thus the very expression that the fused
step is differentiated as, whichever version of JAX spelled it.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from jax_xpu_dnn import compat
from jax_xpu_dnn.core import epilogue
from jax_xpu_dnn.transform.graph import axes, matcher
from jax_xpu_dnn.transform.graph.graph import Graph, aval
from jax_xpu_dnn.transform.graph.matcher import SCALAR, Pattern

# "round" is left out: it would turn the fused step's finer rounding into a jump of 1.
_PLAIN = tuple(name for name in epilogue.UNARY if name != "round")
_WITH_ALPHA = ("leaky_relu", "elu")

# The longest activation has a dozen equations, and JAX writes those of its derivative among them.
_MOST_EQUATIONS = 32
_ELEMENTWISE = compat.ELEMENTWISE | {"custom_jvp_call"}


@dataclasses.dataclass(frozen=True)
class Activation:
    name: str  # Of its step.
    alpha: float | None = None

    def __call__(self, x: jax.Array) -> jax.Array:
        if self.alpha is None:
            return epilogue.UNARY[self.name](x)
        return epilogue.PARAMETRIC[self.name][0](x, self.alpha)


def _formula(name: str, x: jax.Array, alpha: Any) -> jax.Array:
    return Activation(name, alpha if name in _WITH_ALPHA else None)(x)


@functools.cache
def _patterns(dtype: np.dtype[Any]) -> dict[str, Pattern]:
    return {
        name: Pattern(functools.partial(_formula, name), dtype, x="elements", alpha=SCALAR)
        for name in (*_PLAIN, *_WITH_ALPHA)
    }


def _followers(graph: Graph, source: Var) -> Iterator[Var]:
    """The nearest values of the source's type that elementwise equations compute from it."""
    found = [source]
    for var in found:
        for user in graph.users(var)[:_MOST_EQUATIONS]:
            if not user or user.primitive.name not in _ELEMENTWISE or len(user.outvars) != 1:
                continue
            result = user.outvars[0]
            if result not in found and aval(result).shape == aval(source).shape:
                found.append(result)
                if aval(result).dtype == aval(source).dtype:
                    yield result
            if len(found) > _MOST_EQUATIONS:
                return


def find(graph: Graph, source: Var) -> tuple[Activation, tuple[JaxprEqn, ...]] | None:
    """The longest activation of `source`, and its equations, whose values may have other users."""
    if not jnp.issubdtype(aval(source).dtype, np.floating):
        return None
    shape, patterns = aval(source).shape, _patterns(aval(source).dtype)
    in_place = tuple(None if shape[axis] == 1 else axis for axis in axes.identity(len(shape)))
    found = [
        (Activation(name, match.scalars.get("alpha")), match.eqns)
        for root in _followers(graph, source)
        for name, pattern in patterns.items()
        for match in matcher.matches(graph, pattern, root, x=source)
        if match.move("x") == in_place
    ]
    return max(found, key=lambda each: len(each[1]), default=None)
