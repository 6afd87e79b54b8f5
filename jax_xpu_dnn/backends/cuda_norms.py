"""Which norms "auto" gives to our kernels on an NVIDIA GPU."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from jax_xpu_dnn.backends import cuda
from jax_xpu_dnn.core.call import Call
from jax_xpu_dnn.core.types import Shape
from jax_xpu_dnn.operations.channel_norm import ChannelNorm, ChannelNormBackward
from jax_xpu_dnn.operations.norm import Norm, NormBackward

NORMS = (Norm, NormBackward, ChannelNorm, ChannelNormBackward)

# Below this many elements a call is all launch, and XLA can join a norm with its neighbours.
_FEWEST_ELEMENTS = 1 << 17


def left_to_xla(call: Call, operands: Sequence[Any]) -> str | None:
    """Why XLA runs one of the `NORMS` faster than our kernels, if it does."""
    if math.prod(operands[0].shape) < _FEWEST_ELEMENTS:
        return f"XLA is as fast at a {call.problem.name} of fewer than {_FEWEST_ELEMENTS} elements"
    if call.kept is not None or not cuda.plan(call, operands).tuned:
        return "none of our tuned kernels takes it"
    return None


def fuses(call: Call, step_operands: Sequence[Any], shape: Shape) -> bool:
    """Whether the tuned kernels apply the steps of a call whose first result has that shape.

    They add the gradient of a connection around the norm, and XLA is better at any other step.
    """
    return (
        isinstance(call.problem, (NormBackward, ChannelNormBackward))
        and [step.name for step in call.steps] == ["add"]
        and [(x.shape, x.dtype) for x in step_operands] == [(shape, call.out_dtype)]
    )
