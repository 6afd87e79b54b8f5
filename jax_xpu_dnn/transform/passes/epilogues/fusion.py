"""The pass that moves the elementwise operations after one of our calls into its epilogue.

    before:  y = relu(matmul(x, w) + bias)
    after:   y = matmul(x, w, bias, steps=[add, relu])

The steps apply to a call's first result. Any others are passed on as they are. On a CPU, one value
on the way may have other users, such as the backward pass, and the call then gives that too.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jax_xpu_dnn import primitives
from jax_xpu_dnn.backends import selection
from jax_xpu_dnn.core.call import Call, Kept
from jax_xpu_dnn.core.permutations import inverse
from jax_xpu_dnn.core.problem import Problem
from jax_xpu_dnn.core.types import Shape
from jax_xpu_dnn.operations.elementwise import Elementwise
from jax_xpu_dnn.transform.context import Context
from jax_xpu_dnn.transform.graph import axes
from jax_xpu_dnn.transform.graph.graph import Graph, Replacement, aval, rebuild
from jax_xpu_dnn.transform.passes import as_written
from jax_xpu_dnn.transform.passes.contractions import call_of
from jax_xpu_dnn.transform.passes.epilogues import residuals
from jax_xpu_dnn.transform.passes.epilogues.chain_search import MAX_STEPS, Search, further_results
from jax_xpu_dnn.transform.passes.epilogues.chains import Chain, takes_steps


def _with_free_transpose(call: Call, move: axes.Move, rank: int) -> tuple[Problem, Shape] | None:
    """The problem that writes its axes in their order after this move, and that order."""
    kept = [axis for axis in move if axis is not None]
    order = (*kept, *(axis for axis in range(rank) if axis not in kept))
    problem = call.problem.with_axes(2, order)
    return None if problem is None else (problem, order)


def _with_steps(call: Call, chain: Chain) -> Call:
    kept = chain.kept and Kept(len(call.steps + chain.kept.steps), aval(chain.kept.result).dtype)
    out_dtype, uncast_dtype = aval(chain.result).dtype, call.uncast_dtype or call.out_dtype
    return dataclasses.replace(
        call,
        steps=call.steps + chain.steps,
        kept=kept or call.kept,
        out_dtype=out_dtype,
        uncast_dtype=None if uncast_dtype == out_dtype else uncast_dtype,
    )


class _Fusion(NamedTuple):
    """A chain without its equations, so that equal layers share one trace."""

    before: Call
    after: Call
    rank: int  # Of the first result.
    # For each operand of the new steps, the `repr` of its constant, which tells 0 from -0, or None.
    constants: tuple[str | None, ...]
    operand_moves: tuple[axes.Move, ...]
    move: axes.Move
    kept_move: axes.Move | None

    @classmethod
    def of(cls, call: Call, chain: Chain) -> _Fusion:
        return cls(
            call,
            _with_steps(call, chain),
            chain.call_type.ndim,
            tuple(repr(x.source) if isinstance(x.source, float) else None for x in chain.operands),
            tuple(x.move for x in chain.operands),
            chain.move,
            chain.kept.move if chain.kept else None,
        )


def _run(platform: str, fusion: _Fusion, *values: jax.Array) -> list[jax.Array]:
    """Takes the call's operands, then the chain's sources."""
    count = len(values) - fusion.constants.count(None)
    operands, sources = list(values[:count]), iter(values[count:])
    before, call, order = fusion.before, fusion.after, axes.identity(fusion.rank)
    if not before.is_fused and (free := _with_free_transpose(before, fusion.move, fusion.rank)):
        # The transpose is not free if it leaves too few columns for the kernels' vectors.
        transposed = dataclasses.replace(before, problem=free[0])
        if not as_written.is_left_to_xla(transposed, operands, platform):
            call, order = dataclasses.replace(call, problem=free[0]), free[1]
    real_type = call.real_type(operands)
    for constant, move in zip(fusion.constants, fusion.operand_moves, strict=True):
        source = next(sources) if constant is None else jnp.asarray(float(constant), real_type)
        operands.append(axes.apply(source, axes.compose(move, order)))
    results = primitives.bind_all(call, *operands)
    for index, end in ((0, fusion.move), (-1, fusion.kept_move)):
        if end is not None:
            results[index] = axes.apply(results[index], axes.compose(inverse(order), end))
    return results


def _is_better_apart(eqn: JaxprEqn, call: Call, chain: Chain) -> bool:
    """On a GPU, for a call that XLA runs. Steps are in f32, and XLA gives cuDNN a bias, a residual
    or a ReLU only in the layer's own type. It gives it no scale, which `freeze` may fold."""
    if any(step.name == "mul" for step in chain.steps):
        return False
    call, types = call.types_as_it_runs(list(map(aval, eqn.invars)))
    return selection.select(call, types, selection.Target("cuda")).kernels is None


def fuse(graph: Graph, context: Context) -> Graph:
    """Without `context.fuses`, it only folds transposes into the results of matmuls."""
    search, replacements = Search(graph, for_cpu=context.runs_on_cpu_kernels), []
    calls = [(eqn, call) for eqn in graph.eqns if (call := call_of(eqn))]
    alone = [each for each in calls if isinstance(each[1].problem, Elementwise)]
    others = [each for each in calls if not isinstance(each[1].problem, Elementwise)]
    # Backwards, so that the sum of two contractions goes to the later one, which reads the other.
    # Elementwise calls start a chain only if they have joined none.
    for eqn, call in [*reversed(others), *alone]:
        if search.is_taken(eqn):
            continue
        room = MAX_STEPS - len(call.steps) if context.fuses and takes_steps(call) else 0
        if residuals.takes_only_a_sum(call, context):
            chain = residuals.sum_after(call, search.longest(Chain.of(eqn), min(room, 1)))
        else:
            chain = search.longest(Chain.of(eqn), room, may_keep=call.kept is None)
        is_cast = aval(chain.result).dtype != call.out_dtype
        is_moved = len(chain.eqns) > 1 and _with_free_transpose(
            call, chain.move, chain.call_type.ndim
        )
        if not (chain.steps or is_cast or is_moved):
            continue
        if not (context.runs_on_cuda_by_choice and _is_better_apart(eqn, call, chain)):
            run = functools.partial(_run, context.platform, _Fusion.of(call, chain))
            operands, results = (
                [*eqn.invars, *chain.sources],
                [chain.result, *further_results(chain)],
            )
            replacements.append(Replacement(search.claim(chain), run, operands, results, eqn))
    return rebuild(graph, replacements)
