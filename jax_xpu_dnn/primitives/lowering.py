"""Lowers a call to what `select` chooses: a custom call, or plain lax."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.interpreters import mlir

from jax_xpu_dnn import compat
from jax_xpu_dnn.backends import cpu, cuda, selection
from jax_xpu_dnn.core.call import Call, Kept
from jax_xpu_dnn.core.precision import IN_F64
from jax_xpu_dnn.operations.normalized_input import HalfOfNorm
from jax_xpu_dnn.primitives import automatic_sharding, cpu_extras, derivatives
from jax_xpu_dnn.primitives.result_types import result_types


def target_of(platform: str | None, ctx: mlir.LoweringRuleContext) -> selection.Target:
    others = (name for name in compat.lowered_platforms(ctx) if name not in selection.PLATFORMS)
    return selection.Target(
        platform=platform or next(others),
        devices=compat.lowered_device_count(ctx),
        exporting=compat.is_lowered_for_export(ctx),
    )


def lower(
    bind: Callable[..., list[jax.Array]],
    platform: str | None,
    ctx: mlir.LoweringRuleContext,
    *operands: Any,
    call: Call,
) -> Any:
    """`platform` is None for those that have no rule of their own."""
    if cpu_extras.are_in(call):
        if cpu_extras.run_in_kernels(call, ctx.avals_in, target_of(platform, ctx)):
            return automatic_sharding.lower(ctx, operands, call, 1)
        return mlir.lower_fun(functools.partial(cpu_extras.apart, bind, call))(ctx, *operands)
    if (
        isinstance(half := call.problem, HalfOfNorm)
        and selection.select(call, ctx.avals_in, target_of(platform, ctx)).kernels is None
    ):
        run = derivatives.runner(bind, call)
        return mlir.lower_fun(lambda *x: half.in_parts(x, call.out_dtype, run))(ctx, *operands)
    # As in lax, sums in f64 need no 64-bit types in the rest of the program.
    with jax.enable_x64(True) if call.precision is IN_F64 else contextlib.nullcontext():
        inner, types = call.types_as_it_runs(ctx.avals_in)
        if inner is call:
            return _lower_choice(platform, ctx, operands, call)
        wide = result_types(inner, types)

        def apply(function: Callable[..., Any], values: Any, inputs: Any, outputs: Any) -> Any:
            typed = ctx.replace(avals_in=inputs, avals_out=outputs)
            return mlir.lower_fun(function)(typed, *values)

        def narrow(*results: jax.Array) -> list[jax.Array]:
            wanted: Any = ctx.avals_out
            return [y.astype(like.dtype) for y, like in zip(results, wanted, strict=True)]

        operands = apply(lambda *x: call.as_it_runs(x)[1], operands, ctx.avals_in, types)
        typed = ctx.replace(avals_in=types, avals_out=wide)
        return apply(narrow, _lower_choice(platform, typed, operands, inner), wide, ctx.avals_out)


def _lower_choice(
    platform: str | None, ctx: mlir.LoweringRuleContext, operands: Any, call: Call
) -> Any:
    target = target_of(platform, ctx)
    types: Any = ctx.avals_in
    choice = selection.select(call, types, target)
    if choice.in_lax is not None:
        return mlir.lower_fun(functools.partial(choice.in_lax, call))(ctx, *operands)
    if choice.kernels is not cpu and call.kept not in (None, Kept(0, call.real_type(types))):
        return _lower_with_accumulator(platform, ctx, operands, call)
    if platform == "cuda" and target.devices == 1 and not target.exporting:
        return cuda.lower(ctx, operands, call)
    return automatic_sharding.lower(ctx, operands, call, selection.parts(types, target))


def _lower_with_accumulator(
    platform: str | None, ctx: mlir.LoweringRuleContext, operands: Any, call: Call
) -> Any:
    """The GPUs' kernels keep only the accumulator. XLA takes it on to the value that is wanted."""
    plain = dataclasses.replace(call, kept=Kept(0, call.real_type(ctx.avals_in)))
    types = result_types(plain, ctx.avals_in)
    *results, accumulator = _lower_choice(platform, ctx.replace(avals_out=types), operands, plain)
    typed = ctx.replace(avals_in=[types[-1], *ctx.avals_in], avals_out=ctx.avals_out[-1:])
    finish = mlir.lower_fun(lambda v, *arrays: call.kept_value(v, call.split(arrays)[1]))
    return [*results, *finish(typed, accumulator, *operands)]
