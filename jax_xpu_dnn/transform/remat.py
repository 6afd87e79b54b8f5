"""Lets a `jax.checkpoint` policy, which knows lax's primitives, decide about ours."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from jax_xpu_dnn.core.call import Call
from jax_xpu_dnn.transform.passes.contractions import is_ours


@dataclasses.dataclass(frozen=True)
class Policy:
    """`original`, shown each of our primitives as the one of lax's that it stands for."""

    original: Callable[..., Any]

    def __call__(self, primitive: Any, *operands: Any, **params: Any) -> Any:
        if not is_ours(primitive):
            return self.original(primitive, *operands, **params)
        call = Call(**params)
        return self.original(
            call.problem.lax_primitive,
            *operands[:2],
            precision=(call.precision, call.precision),
            preferred_element_type=call.out_dtype,
            out_sharding=None,
            **call.problem.lax_parameters(),
        )
