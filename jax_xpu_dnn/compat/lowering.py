"""What a lowering rule can learn from its context, and how it instructs XLA's partitioners."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jax.interpreters import mlir

_FACTORS = "ijklmnopqrstuvwxyz"  # Shardy's names, which go on as z_1, z_2, ...


def lowered_platforms(ctx: mlir.LoweringRuleContext) -> Sequence[str]:
    """More than one only in an export."""
    return ctx.module_context.platforms


def lowered_device_count(ctx: mlir.LoweringRuleContext) -> int:
    """How many devices XLA may partition the equation over. Inside a `shard_map`, one."""
    return getattr(ctx.module_context.axis_context, "num_devices", 1)


def is_lowered_for_export(ctx: mlir.LoweringRuleContext) -> bool:
    return bool(ctx.module_context.lowering_parameters.for_export)


def _sharding_rule(operands: Sequence[Any], results: Sequence[Any], shard_axes: int) -> str:
    """Tells Shardy that all arrays have their first `shard_axes` in common, and no other axis."""
    sizes = list(results[0].shape[:shard_axes])

    def name(factor: int) -> str:
        return _FACTORS[factor] if factor < len(_FACTORS) else f"z_{factor - len(_FACTORS) + 1}"

    def mapping(array: Any) -> str:
        first = len(sizes)
        sizes.extend(array.shape[shard_axes:])
        return f"[{', '.join(map(name, (*range(shard_axes), *range(first, len(sizes)))))}]"

    inputs, outputs = (", ".join(map(mapping, arrays)) for arrays in (operands, results))
    factors = ", ".join(f"{name(factor)}={size}" for factor, size in enumerate(sizes))
    return f"#sdy.op_sharding_rule<({inputs})->({outputs}) {{{factors}}}, custom>"


def partitioning_attributes(ctx: mlir.LoweringRuleContext, shard_axes: int) -> dict[str, Any]:
    """They let XLA split a custom call along the first `shard_axes` of all its arrays."""
    if not shard_axes:
        return {}
    rule = _sharding_rule(ctx.avals_in, ctx.avals_out, shard_axes)
    return {
        "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": str(shard_axes)}),
        "sdy.sharding_rule": mlir.ir.Attribute.parse(rule),
    }
