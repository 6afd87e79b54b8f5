"""Runs the part of a frozen function that depends on its arguments."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jax_xpu_dnn import compat
from jax_xpu_dnn.backends import cpu
from jax_xpu_dnn.transform.memory.keeper import Keeper
from jax_xpu_dnn.transform.memory.pool import Claim
from jax_xpu_dnn.transform.memory.sizes import Estimate

# An argument adds a few microseconds to each call. So the smallest weights, up to this many bytes
# in all, are constants instead, of which each program has its own copy.
_CONSTANT_BYTES = 8 << 20


def _smallest(arrays: Sequence[jax.Array]) -> set[int]:
    order = sorted(range(len(arrays)), key=lambda i: arrays[i].nbytes)
    totals = itertools.accumulate(arrays[i].nbytes for i in order)
    return {i for i, total in zip(order, totals, strict=True) if total <= _CONSTANT_BYTES}


class Server:
    """A `jax.jit` of `run(*prepared, *leaves)`.

    The large weights are its arguments, so that all programs share them.
    """

    def __init__(
        self,
        run: Callable[..., Any],
        name: str,
        prepared: Sequence[jax.Array],
        platform: str,
        donated: Sequence[int] = (),
        temporaries: Estimate | None = None,
    ) -> None:
        """`donated` has positions among the leaves. `temporaries` is for an opaque `run`."""

        # One of the weights on each set of devices shows JAX and the keeper where the program runs.
        self._placed = list({x.sharding: x for x in prepared if x.committed}.values())
        has_constants = platform == "cpu" and all(x.sharding.num_devices == 1 for x in self._placed)
        constant = _smallest(prepared) if has_constants else set()
        constant -= {i for i in constant if any(prepared[i] is x for x in self._placed)}

        def function(large: Sequence[jax.Array], *leaves: Any) -> Any:
            given = iter(large)
            return run(
                *(x if i in constant else next(given) for i, x in enumerate(prepared)), *leaves
            )

        def jit_with_spares(function: Callable[..., Any]) -> Any:
            return compat.jit(function, donate_argnums=[0, *(i + 2 for i in donated)])

        function.__name__ = name
        self.prepared = prepared
        self._large = tuple(x for i, x in enumerate(prepared) if i not in constant)
        self._jitted = compat.jit(function, donate_argnums=[i + 1 for i in donated])
        self._keeper = None
        if platform == "cpu" and not cpu.extension.error:
            self._keeper = Keeper(
                self._jitted, jit_with_spares, goes_with_function=False, known=temporaries
            )

    def __call__(self, leaves: Sequence[Any], claim: Claim) -> Any:
        if self._keeper is None:
            return self._jitted(self._large, *leaves)
        return self._keeper.call((self._large, *leaves), {}, [*leaves, *self._placed], claim)
