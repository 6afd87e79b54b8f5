"""The abstract values of a call's results."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from jax.sharding import PartitionSpec

from jax_xpu_dnn.core.call import Call

# On every backend, so that no count of bytes overflows: that ends the process inside XLA.
MAX_ELEMENTS = 1 << 56


def result_types(call: Call, operands: Sequence[Any]) -> list[Any]:
    """They keep the operands' mesh and varying axes."""
    like = next((x for x in operands if not x.sharding.mesh.empty), operands[0])
    return [
        like.update(
            shape=shape,
            dtype=dtype,
            sharding=like.sharding.update(spec=PartitionSpec(*[None] * len(shape))),
            weak_type=False,
        )
        for shape, dtype in call.result_types(operands)
    ]


def checked_result_types(call: Call, operands: Sequence[Any]) -> list[Any]:
    """Raises if the call is beyond a limit, so that the error comes while it is traced."""
    problem = call.problem
    needs_kernels = call.backend not in ("auto", "xla") and call.is_binding
    if needs_kernels and (reason := problem.beyond_limits(call.inputs(operands))):
        raise ValueError(f"backend={call.backend!r} cannot run {problem.name}: {reason}")
    results = result_types(call, operands)
    for array in (*operands, *results):
        if math.prod(n for n in array.shape if isinstance(n, int) and n) > MAX_ELEMENTS:
            raise ValueError(
                f"{problem.name} has an array of shape {array.shape}, and the limit on the "
                "product of its sizes is 2**56"
            )
    return results
