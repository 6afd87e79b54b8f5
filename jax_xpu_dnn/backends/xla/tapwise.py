"""A grouped convolution as one matmul per tap, for programs that XLA partitions.

XLA's partitioner gathers the whole batch for a lax convolution with groups, except a depthwise
forward pass. Its weight gradient is also wrong if the groups are sharded (jaxlib 0.10.2).
"""

from __future__ import annotations

import functools
import itertools
import string
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_xpu_dnn.backends.xla import generic
from jax_xpu_dnn.core.call import Call
from jax_xpu_dnn.core.problem import Inputs, Problem
from jax_xpu_dnn.core.types import FLOAT_TYPES, Shape
from jax_xpu_dnn.operations.convolution import Convolution, Pass


@functools.singledispatch
def applies(problem: Problem, call: Call, inputs: Inputs) -> bool:
    return False


@applies.register(Convolution)
def _applies_to_layer(problem: Convolution, call: Call, inputs: Inputs) -> bool:
    lhs, rhs = inputs
    if call.is_quantized or problem.sparse_axes:
        return False
    shapes = lhs.shape + rhs.shape + problem.input_size + problem.output_size
    if 0 in shapes or lhs.dtype not in FLOAT_TYPES or rhs.dtype not in FLOAT_TYPES:
        return False
    if any(size != 1 for size in rhs.shape[: -problem.core_rank]):
        return True  # lax turns such an outer axis into groups.
    return problem.groups > 1 and (problem.kind is Pass.WEIGHTS or lhs.shape[-1] > problem.groups)


def _window(problem: Convolution, tap: Shape, x: jax.Array) -> jax.Array:
    """What one tap sees of `x`, `[..., *input_size, groups, C]`, at each output position."""
    edges, strides = [(0, 0, 0)] * x.ndim, [1] * x.ndim
    for i, axis in enumerate(range(-2 - len(tap), -2)):
        low = problem.padding[i] - tap[i] * problem.dilation[i]
        length = (problem.output_size[i] - 1) * problem.stride[i] + 1
        edges[axis], strides[axis] = (low, length - low - x.shape[axis], 0), problem.stride[i]
    padded = lax.pad(x, jnp.zeros((), x.dtype), edges)
    return lax.slice(padded, (0,) * x.ndim, padded.shape, strides)


def _convolve(
    problem: Convolution, call: Call, lhs: jax.Array, rhs: jax.Array, sum_type: np.dtype[Any]
) -> jax.Array:
    shape = problem.result_shape(lhs.shape, rhs.shape)
    taps = list(itertools.product(*map(range, problem.kernel_size)))
    positions = string.ascii_uppercase[: 1 + len(problem.kernel_size)]
    x, y, w = f"...{positions}gc", f"...{positions}go", "...cgo"
    einsum = functools.partial(jnp.einsum, precision=call.precision)
    # Widened, because on a CPU XLA cannot run every product of bf16 into f32.
    lhs, rhs = (a.astype(sum_type) for a in (lhs, rhs))
    lhs, rhs = (a.reshape(*a.shape[:-1], problem.groups, -1) for a in (lhs, rhs))
    if problem.kind is Pass.WEIGHTS:
        gradients = [einsum(f"{x},{y}->{w}", _window(problem, tap, lhs), rhs) for tap in taps]
        return jnp.stack(gradients, -4).reshape(shape)

    total = jnp.zeros((*shape[:-1], problem.groups, shape[-1] // problem.groups), sum_type)
    for tap in taps:
        window = functools.partial(_window, problem, tap)
        weights = rhs[(..., *tap, *[slice(None)] * 3)]
        if problem.kind is Pass.FORWARD:
            total += einsum(f"{x},{w}->{y}", window(lhs), weights)
        else:
            total += jax.linear_transpose(window, total)(einsum(f"{y},{w}->{x}", lhs, weights))[0]
    return total.reshape(shape)


evaluate = functools.partial(generic.evaluate, forms={Convolution: _convolve})
