"""Lets a `jax.checkpoint` policy, which knows lax's primitives, decide about ours."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from jax_xpu_dnn import primitives


@dataclasses.dataclass(frozen=True)
class Policy:
    """`original`, shown each of our primitives as the one of lax's that it stands for."""

    original: Callable[..., Any]

    def __call__(self, primitive: Any, *operands: Any, **params: Any) -> Any:
        call = primitives.call_of(primitive, params)
        if call is None or (stands_for := call.problem.as_lax(call)) is None:
            return self.original(primitive, *operands, **params)
        lax_primitive, lax_params = stands_for
        return self.original(
            lax_primitive, *(x.values for x in call.inputs(operands)), **lax_params
        )
