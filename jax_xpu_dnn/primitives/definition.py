"""The rules that all five primitives share: shapes, eager calls, batching and lowering."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jax_xpu_dnn import compat
from jax_xpu_dnn.backends import cuda, selection
from jax_xpu_dnn.core.call import Call
from jax_xpu_dnn.core.precision import IN_F64
from jax_xpu_dnn.primitives import automatic_sharding, debugging
from jax_xpu_dnn.primitives.vectorize import batch_call

# On every backend, so that no count of bytes overflows: that ends the process inside XLA.
MAX_ELEMENTS = 1 << 56


def _result_types(call: Call, operands: Sequence[Any]) -> list[Any]:
    if call.backend not in ("auto", "xla") and (reason := call.problem.beyond_limits()):
        raise ValueError(f"backend={call.backend!r} cannot run {call.problem.name}: {reason}")
    results = automatic_sharding.result_types(call, operands)
    for array in (*operands[:2], results[0]):
        if math.prod(n for n in array.shape if isinstance(n, int) and n) > MAX_ELEMENTS:
            raise ValueError(
                f"{call.problem.name} has an array of shape {array.shape}, and the limit on the "
                "product of its sizes is 2**56"
            )
    return results


def _converted(ctx: mlir.LoweringRuleContext, values: Any, types: Any, wanted: Any) -> Any:
    def convert(*arrays: jax.Array) -> list[jax.Array]:
        return [x.astype(own.dtype) for x, own in zip(arrays, wanted, strict=True)]

    return mlir.lower_fun(convert)(ctx.replace(avals_in=types, avals_out=wanted), *values)


def _lower(platform: str | None, ctx: mlir.LoweringRuleContext, *args: Any, **params: Any) -> Any:
    call = Call(**params)
    if call.precision is not IN_F64:
        return _lower_call(platform, ctx, args, call)
    # As in lax, this needs no 64-bit types in the rest of the program.
    with jax.enable_x64(True):
        call, operands = call.as_it_runs(ctx.avals_in)
        wide = ctx.replace(avals_in=operands, avals_out=_result_types(call, operands))
        results = _lower_call(platform, wide, _converted(ctx, args, ctx.avals_in, operands), call)
        return _converted(ctx, results, wide.avals_out, ctx.avals_out)


def _lower_call(platform: str | None, ctx: mlir.LoweringRuleContext, args: Any, call: Call) -> Any:
    module = ctx.module_context
    target = selection.Target(
        platform=platform or next(x for x in module.platforms if x not in selection.PLATFORMS),
        devices=getattr(module.axis_context, "num_devices", 1),
        exporting=module.lowering_parameters.for_export,
    )
    operands: Any = ctx.avals_in
    choice = selection.select(call, operands, target)
    if choice.in_lax is not None:
        return mlir.lower_fun(functools.partial(choice.in_lax, call))(ctx, *args)
    if platform == "cuda" and target.devices == 1 and not target.exporting:
        return cuda.lower(ctx, args, call)
    return automatic_sharding.lower(ctx, args, call, selection.parts(operands, target))


def define(name: str, bind: Callable[..., Any], *, multiple_results: bool) -> Primitive:
    """A primitive whose parameters are fields of `Call`; `bind(call, *operands)` applies it."""
    primitive = Primitive(f"jax_xpu_dnn_{name}")
    primitive.multiple_results = multiple_results

    def abstract_eval(*operands: Any, **params: Any) -> Any:
        results = _result_types(Call(**params), operands)
        return results if multiple_results else results[0]

    compiled = jax.jit(bind, static_argnums=0)

    def run_eagerly(*operands: Any, **params: Any) -> Any:
        call = Call(**params)
        return debugging.run_compiled(call.problem.name, lambda: compiled(call, *operands))

    def batch(operands: Sequence[Any], axes: Sequence[int | None], **params: Any) -> Any:
        call, operands = batch_call(Call(**params), operands, axes)
        results = bind(call, *operands)
        return results, [0] * len(results) if multiple_results else 0

    primitive.def_abstract_eval(abstract_eval)
    primitive.def_impl(run_eagerly)
    debugging.support_checkify(primitive)
    batching.primitive_batchers[primitive] = batch
    compat.allow_jax_partitioning(primitive)
    for platform in (None, *selection.PLATFORMS):
        mlir.register_lowering(primitive, functools.partial(_lower, platform), platform=platform)
    return primitive
