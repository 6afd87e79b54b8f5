"""The pass that has a depthwise layer on an NVIDIA GPU apply the batch norm before it.

    before:  y, *statistics = batch_norm(x, scale, bias);  z = convolution(y, w)
             dw = convolution_backward_weights(y, dz)
    after:   statistics = batch_norm_statistics(x, scale, bias)
             z = normalized_convolution(x, scale, bias, *statistics, w), and likewise dw

The norm then reads x once instead of twice, and y is neither written nor saved for the backward
pass. All results keep their bits.
"""

from __future__ import annotations

import dataclasses
import functools

import numpy as np
from jax.extend.core import JaxprEqn

from jax_xpu_dnn import compat, primitives
from jax_xpu_dnn.backends import selection
from jax_xpu_dnn.core.call import Call
from jax_xpu_dnn.core.precision import IN_F64
from jax_xpu_dnn.operations.channel_norm import ChannelNorm
from jax_xpu_dnn.operations.convolution import Convolution, Pass
from jax_xpu_dnn.operations.normalized_input import NormalizedConvolution, NormStatistics
from jax_xpu_dnn.transform.context import Context
from jax_xpu_dnn.transform.graph.graph import Atom, Graph, Replacement, aval, rebuild
from jax_xpu_dnn.transform.passes.contractions import call_of


def _on_kernels(eqn: JaxprEqn, call: Call, inputs: list[Atom]) -> Replacement | None:
    """The call in place of `eqn`, if "auto" gives it to our kernels."""
    call, types = call.join(tuple(map(aval, inputs)))
    if not all(map(compat.is_whole, types)):
        return None
    if selection.select(call, types, selection.Target("cuda")).kernels is None:
        return None
    return Replacement(eqn, functools.partial(primitives.bind_all, call), inputs)


def _layer(norm_eqn: JaxprEqn, norm: ChannelNorm, eqn: JaxprEqn | None) -> Replacement | None:
    """For a user of the norm's result."""
    if eqn is None or (call := call_of(eqn)) is None or not isinstance(call.problem, Convolution):
        return None
    y, *statistics = norm_eqn.outvars
    if call.is_fused or call.precision is IN_F64 or call.problem.kind is Pass.DATA:
        return None
    if eqn.invars[1] is y:
        return None
    call = dataclasses.replace(
        call, problem=NormalizedConvolution(norm, call.problem), recognised=True
    )
    return _on_kernels(eqn, call, [*norm_eqn.invars, *statistics, eqn.invars[1]])


def _replacements(graph: Graph, eqn: JaxprEqn, call: Call) -> list[Replacement]:
    norm, (y, *statistics) = call.problem, eqn.outvars
    if not isinstance(norm, ChannelNorm) or norm.name != "batch_norm" or norm.has_residual:
        return []
    if call.is_fused or aval(y).dtype != aval(eqn.invars[0]).dtype:
        return []
    layers = [_layer(eqn, norm, user) for user in graph.users(y)]
    if not layers or None in layers:
        return []
    half = Call(NormStatistics(norm), np.dtype(np.float32), call.backend, recognised=True)
    first = _on_kernels(eqn, half, list(eqn.invars))
    return [first._replace(results=statistics), *filter(None, layers)] if first else []


def fuse(graph: Graph, context: Context) -> Graph:
    if not (context.fuses and context.runs_on_cuda_by_choice):
        return graph
    calls = ((eqn, call) for eqn in graph.eqns if (call := call_of(eqn)))
    return rebuild(graph, [each for pair in calls for each in _replacements(graph, *pair)])
