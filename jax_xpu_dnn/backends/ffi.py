"""Lowering to our kernels: one custom call for a contraction and its epilogue.

Target names and attributes end up in exported programs: a change of meaning needs a new name.
`csrc/ffi/` decodes them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.interpreters import mlir

from jax_xpu_dnn import operations
from jax_xpu_dnn.core.call import Call

_PREFIXES = {
    "auto": "jax_xpu_dnn_",
    "native": "jax_xpu_dnn_",
    "sycl": "jax_xpu_dnn_sycl_",
    "onednn": "jax_xpu_dnn_onednn_",
}
_FACTORS = "ijklmnopqrstuvwxyz"  # Shardy's names, which go on as z_1, z_2, ...


def target_name(call: Call) -> str:
    return _PREFIXES[call.backend] + call.problem.name


def plan(extension: Any, call: Call, operands: Sequence[Any]) -> dict[str, Any]:
    """What an extension would do with a call: its `kernel`, `tuned` and `workspace`."""
    lhs, rhs = operands[:2]
    shape = call.problem.result_shape(lhs.shape, rhs.shape)
    results = [(str(call.out_dtype), shape)]
    if call.keep_accumulator:
        results.append((str(call.widened(operands).out_dtype), shape))
    types = [(str(x.dtype), x.shape) for x in operands]
    return dict(extension.plan(call.problem.name, types, results, attributes(call, len(shape))))


def kernel_name(extension: Any, call: Call, operands: Sequence[Any]) -> str:
    """Asks an extension which of its kernels runs a call on operands of these shapes and types."""
    return str(plan(extension, call, operands)["kernel"])


def _integers(values: Sequence[int]) -> np.ndarray[Any, Any]:
    if any(map(jax.export.is_symbolic_dim, values)):
        raise ValueError(
            f"a named backend cannot run an operation whose padding or dropout numbering, "
            f"{tuple(values)}, depends on a symbolic size: export it under 'auto'"
        )
    return np.array(values, np.int64)


def attributes(call: Call, result_rank: int) -> dict[str, Any]:
    """Everything that the handler cannot read from its buffers' shapes and types."""
    index_strides: list[int] = []
    for step in call.steps:
        if step.name == "dropout":
            index_strides += [0] * (result_rank - len(step.index_strides)) + [*step.index_strides]
    return {
        "steps": ",".join(step.name + ":quantized" * step.quantized for step in call.steps),
        "index_strides": _integers(index_strides),
        "zero_points": call.zero_points,
        "highest_precision": call.precision == lax.Precision.HIGHEST,
        **{
            name: _integers(value) if isinstance(value, tuple) else np.int64(value)
            for name, value in call.problem.attributes().items()
        },
        **({"fast_math": True} if call.fast_math else {}),  # Absent means off.
    }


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


def lower(
    ctx: mlir.LoweringRuleContext, operands: Sequence[Any], call: Call, shard_axes: int = 0
) -> Any:
    """XLA may split the call among devices along the first `shard_axes` of all its arrays."""
    partitioning = {}
    if shard_axes:
        partitioning = {
            "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": str(shard_axes)}),
            "sdy.sharding_rule": mlir.ir.Attribute.parse(
                _sharding_rule(ctx.avals_in, ctx.avals_out, shard_axes)
            ),
        }
    rule = jax.ffi.ffi_lowering(target_name(call), extra_attributes=partitioning)
    return rule(ctx, *operands, **attributes(call, ctx.avals_out[0].ndim))


# At import, because a deserialized program is partitioned without being lowered.
for _prefix in set(_PREFIXES.values()):
    for _name in operations.NAMES:
        jax.ffi.register_ffi_target_as_batch_partitionable(_prefix + _name)
