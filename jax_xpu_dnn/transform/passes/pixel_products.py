"""The pass that makes matmuls of the 1x1 convolutions that XLA runs on an NVIDIA GPU.

    before:  convolution(x, w)          convolution_backward_weights(x, dy)
    after:   x @ w                      sum(x_part.T @ dy_part)

XLA launches each of cuDNN's convolutions from the host, but records a matmul in a command buffer
with its neighbours. A matmul also needs no transposed copy of its weights or of their gradient.
"""

from __future__ import annotations

import collections
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jax_xpu_dnn import compat
from jax_xpu_dnn.backends import selection
from jax_xpu_dnn.core.call import Call
from jax_xpu_dnn.core.precision import IN_F64
from jax_xpu_dnn.core.types import Shape, accumulator_type
from jax_xpu_dnn.operations.convolution import Pass
from jax_xpu_dnn.transform.context import Context
from jax_xpu_dnn.transform.graph.graph import Graph, Replacement, aval, rebuild
from jax_xpu_dnn.transform.passes.contractions import unquantized_convolutions

# cuDNN adds a bias or a residual as it stores. From this size, that saves more than a launch.
_LARGE_SUM = 1 << 22

# A weight gradient is cut into about this many blocks, each with a tile of the result.
_BLOCKS, _TILE, _SHORTEST_PART = 256, 128, 512


def _summed_in_parts(a: jax.Array, b: jax.Array, precision: Any) -> jax.Array:
    """`a.T @ b`. cuBLAS would give each tile of the result to one block, however long its sum."""
    tiles = math.prod(-(-x.shape[1] // _TILE) for x in (a, b))
    most = max(1, min(_BLOCKS // tiles, len(a) // _SHORTEST_PART))
    parts = max(count for count in range(1, most + 1) if len(a) % count == 0)
    a, b = (x.reshape(parts, -1, x.shape[1]) for x in (a, b))
    wide = accumulator_type(a.dtype)
    return (
        jnp.matmul(a.mT, b, precision=precision, preferred_element_type=wide).sum(0).astype(a.dtype)
    )


def _run(kind: Pass, precision: Any, shape: Shape, *factors: jax.Array) -> jax.Array:
    a, b = (x.reshape(-1, x.shape[-1]) for x in factors)
    if kind is Pass.WEIGHTS:
        return _summed_in_parts(a, b, precision).reshape(shape)
    return lax.dot(a, b.T if kind is Pass.DATA else b, precision=precision).reshape(shape)


def _replacement(graph: Graph, eqn: JaxprEqn, call: Call) -> Replacement | None:
    problem: Any = call.problem
    *factors, result = arrays = [aval(atom) for atom in (*eqn.invars, *eqn.outvars)]
    users = (compat.known_name(user) for user in graph.users(eqn.outvars[0]) if user)
    if (
        call.is_fused
        or call.precision is IN_F64
        or {problem.groups, *problem.kernel_size, *problem.stride} != {1}
        or problem.input_size != problem.output_size
        or any(problem.padding)
        or {(x.ndim, x.dtype) for x in arrays} != {(problem.core_rank, result.dtype)}
        or not jnp.issubdtype(result.dtype, jnp.floating)
        or not all(compat.is_whole(x) and x.size > 0 for x in arrays)
        or (result.size >= _LARGE_SUM and not {"add", "add_any"}.isdisjoint(users))
        or selection.select(call, factors, selection.Target("cuda")).kernels is not None
    ):
        return None
    run = functools.partial(_run, problem.kind, call.precision, result.shape)
    return Replacement(eqn, run, eqn.invars)


def replace(graph: Graph, context: Context) -> Graph:
    if not (context.fuses and context.runs_on_cuda_by_choice):
        return graph
    by_input = collections.defaultdict(list)
    for eqn, call in unquantized_convolutions(graph):
        if replacement := _replacement(graph, eqn, call):
            by_input[id(eqn.invars[0]), call.problem.name].append(replacement)
    # XLA would join two matmuls of one input, and then copy both results out.
    return rebuild(graph, [found[0] for found in by_input.values()])
