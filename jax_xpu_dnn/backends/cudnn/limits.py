"""The calls for which cuDNN gives attention's result, and gives it faster than XLA's own form."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_xpu_dnn import compat
from jax_xpu_dnn.backends import xla_options
from jax_xpu_dnn.backends.cudnn import masks
from jax_xpu_dnn.core.call import Call
from jax_xpu_dnn.operations.attention import Arrays, Attention, AttentionBackward

_OLDEST_CARD, _OLDEST_CUDNN = (8, 0), 90800

# The kernels' tiles are 64 or 128 long. Below this they are too empty to beat XLA.
_SHORTEST = 64

_LARGEST_GRID = 65535  # Examples and heads are each an axis of the kernels' grid.

# cuDNN's backward kernel does not repeat bit for bit. Under these options XLA picks another, but in
# jaxlib 0.11.2 only for the first of several equal calls, and the program fails as it starts.
_DETERMINISM = ("xla_gpu_deterministic_ops", "xla_gpu_exclude_nondeterministic_ops")


def serves(call: Call) -> bool:
    return isinstance(call.problem, Attention | AttentionBackward)


def forward_of(call: Call) -> Attention:
    problem: Any = call.problem
    return problem if isinstance(problem, Attention) else problem.forward


def _of_types(call: Call, arrays: Arrays, operands: Sequence[Any]) -> str | None:
    # The result of the forward pass, or its cotangent.
    result_type = call.out_dtype if isinstance(call.problem, Attention) else operands[-1].dtype
    types = {result_type, *(x.dtype for x in arrays[:4] if x is not None)}
    if types not in ({np.dtype(jnp.bfloat16)}, {np.dtype(np.float16)}):
        return "cuDNN's attention needs all its arrays in bf16, or all in f16"
    return None


def _of_sizes(problem: Attention, arrays: Arrays, card: compat.Card) -> str | None:
    query, key, value = (x.shape for x in arrays[:3])
    if any(map(jax.export.is_symbolic_dim, (*query, *key, *value))):
        return "its sizes are not known"
    if 0 in (*query, *value) or min(x[problem.length_axis] for x in (query, key)) < _SHORTEST:
        return f"with under {_SHORTEST} queries or keys, cuDNN's attention gains nothing"
    deepest = 256 if card.capability == (9, 0) else 128
    if max(query[-1], value[-1]) > deepest:
        return f"cuDNN's attention takes depths up to {deepest} on this card"
    sizes = [math.prod(shape[:-1]) * max(query[-1], value[-1]) for shape in (query, key)]
    if arrays.bias is not None or masks.Sharing.of(problem, arrays).has_table:
        sizes.append(math.prod(query[:-1]) * key[problem.length_axis])
    if max(sizes) >= 1 << 31 or math.prod(problem.batch_of(query)) > _LARGEST_GRID:
        return "it is too large for cuDNN's attention"
    return None


def _of_meaning(problem: Attention, arrays: Arrays) -> str | None:
    if arrays.keep is not None:
        return "cuDNN's attention takes no dropout mask"
    if not 2.0**-20 <= problem.scale <= 2.0**20:
        return "cuDNN's attention needs a positive scale of an ordinary size"
    is_masked = masks.Sharing.of(problem, arrays) != masks.Sharing()
    if is_masked and not masks.hides_wholly(problem.fill, arrays.query.dtype):
        return f"a masked score of {problem.fill:g} can keep some weight, which cuDNN would drop"
    return None


def obstacle(call: Call, operands: Sequence[Any]) -> str | None:
    """Why cuDNN should not run a call that it `serves`. Both passes get the same answer."""
    problem, arrays = forward_of(call), Arrays.of(call.inputs(operands))
    card = compat.cuda_card()
    if card is None or card.capability < _OLDEST_CARD or card.cudnn_version < _OLDEST_CUDNN:
        return "cuDNN's attention needs cuDNN 9.8, and a card of compute capability 8.0"
    if xla_options.values(*_DETERMINISM) & {"", "1", "true"}:
        return "XLA was asked for results that repeat, which cuDNN's attention does not give"
    if not compat.has_fused_attention():
        return "this version of JAX has changed its interface to cuDNN's attention"
    return (
        _of_types(call, arrays, operands)
        or _of_sizes(problem, arrays, card)
        or _of_meaning(problem, arrays)
    )
