"""Which norms "auto" gives to our kernels on an NVIDIA GPU."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from jax_xpu_dnn.backends import cuda
from jax_xpu_dnn.core.call import Call
from jax_xpu_dnn.core.problem import Problem
from jax_xpu_dnn.core.types import Shape
from jax_xpu_dnn.operations.channel_norm import ChannelNorm, ChannelNormBackward
from jax_xpu_dnn.operations.norm import Norm, NormBackward

NORMS = (Norm, NormBackward, ChannelNorm, ChannelNormBackward)

# Below this many elements a call is all launch, and XLA can join a norm with its neighbours.
_FEWEST_ELEMENTS = 1 << 17

# A block of a batch norm or group norm takes at most one example and `_SLAB` channels, and has a
# multiprocessor to itself. Where blocks have to queue, each needs enough work to repay its start.
_SLAB, _BLOCKS_AT_ONCE, _FEWEST_IN_A_BLOCK = 512, 128, 1 << 14


def _has_many_small_blocks(problem: Problem, shape: Shape) -> bool:
    forward = problem.forward if isinstance(problem, ChannelNormBackward) else problem
    if not isinstance(forward, ChannelNorm):
        return False
    blocks = math.prod(shape[: forward.example_axes]) * math.ceil(shape[-1] / _SLAB)
    return blocks > _BLOCKS_AT_ONCE and math.prod(shape) < blocks * _FEWEST_IN_A_BLOCK


def left_to_xla(call: Call, operands: Sequence[Any]) -> str | None:
    """Why XLA runs one of the `NORMS` faster than our kernels, if it does."""
    if math.prod(operands[0].shape) < _FEWEST_ELEMENTS:
        return f"XLA is as fast at a {call.problem.name} of fewer than {_FEWEST_ELEMENTS} elements"
    if _has_many_small_blocks(call.problem, operands[0].shape):
        return "XLA is faster at many examples or channels with few pixels"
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
