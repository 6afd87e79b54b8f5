"""Lowering to our kernels: one custom call for an operation and its steps.

Target names and attributes end up in exported programs: a change of meaning needs a new name.
`csrc/ffi/` decodes them.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir

from jax_xpu_dnn import compat, operations
from jax_xpu_dnn.core.call import Call
from jax_xpu_dnn.core.factor import Factor
from jax_xpu_dnn.operations.packed import TYPES, Packed

TARGET_PREFIX = "jax_xpu_dnn_"  # The target of each of our custom calls begins with it.

_PREFIXES = {
    "auto": TARGET_PREFIX,
    "native": TARGET_PREFIX,
    "sycl": f"{TARGET_PREFIX}sycl_",
    "onednn": f"{TARGET_PREFIX}onednn_",
}

CHAIN_TARGET = f"{TARGET_PREFIX}convolution_chain"

FFI_TARGETS = (
    *(prefix + name for prefix in sorted(set(_PREFIXES.values())) for name in operations.NAMES),
    CHAIN_TARGET,
)
"""The names of all our custom calls. `jax.export` must allow them in a program with our kernels."""


@dataclasses.dataclass(frozen=True)
class Plan:
    """What an extension would do with a call."""

    kernel: str  # For people to read.
    tuned: bool  # As opposed to a general kernel, which takes any shape.
    workspace: int  # In bytes.
    packing: tuple[int, ...]  # The `Layout` that suits weights which never change.


def target_name(call: Call) -> str:
    return _PREFIXES[call.backend] + call.problem.name


def _in_handler_order(call: Call, operands: Sequence[Any]) -> list[Any]:
    """The inputs' values, then the factors' zero points, then the steps' operands."""
    inputs, step_operands = call.split(operands)
    values = [x.values if isinstance(x, Factor) else x for x in inputs]
    zero_points = [x.zero_point for x in inputs if isinstance(x, Factor)]
    return [x for x in values + zero_points if x is not None] + step_operands


def question(
    call: Call, operands: Sequence[Any]
) -> tuple[str, list[Any], list[Any], dict[str, Any]]:
    """The arguments of an extension's `plan`, for a call on operands of these shapes and types."""
    types = [(str(x.dtype), x.shape) for x in _in_handler_order(call, operands)]
    results = [(str(dtype), shape) for shape, dtype in call.result_types(operands)]
    return call.problem.name, types, results, attributes(call, len(results[0][1]))


def plan(extension: Any, call: Call, operands: Sequence[Any]) -> Plan:
    return Plan(**extension.plan(*question(call, operands)))


def _integers(values: Sequence[int]) -> np.ndarray[Any, Any]:
    if any(map(jax.export.is_symbolic_dim, values)):
        raise ValueError(
            f"a named backend cannot run an operation whose padding or dropout numbering, "
            f"{tuple(values)}, depends on a symbolic size: export it under 'auto'"
        )
    return np.array(values, np.int64)


def attribute(value: Any) -> Any:
    """A Python value in the type that the handlers read."""
    if isinstance(value, tuple):
        return _integers(value)
    if isinstance(value, (bool, str)):
        return value
    return np.float32(value) if isinstance(value, float) else np.int64(value)


def attributes(call: Call, result_rank: int) -> dict[str, Any]:
    """Everything that the handler cannot read from its buffers' shapes and types."""
    index_strides: list[int] = []
    for step in call.steps:
        if step.name == "dropout":
            index_strides += [0] * (result_rank - len(step.index_strides)) + [*step.index_strides]
    return {
        "steps": ",".join(step.name + ":quantized" * step.quantized for step in call.steps),
        "index_strides": _integers(index_strides),
        **({"kept_after": np.int64(call.kept.after)} if call.kept and call.kept.after else {}),
        **{name: attribute(value) for name, value in call.problem.attributes(call).items()},
    }


def _overwritten(call: Call, ctx: mlir.LoweringRuleContext) -> dict[int, int]:
    """XLA copies that operand first if anything else still needs it."""
    if not isinstance(call.problem, Packed) or not call.problem.overwrites_residual:
        return {}
    types: Any = (*ctx.avals_in, ctx.avals_out[0])
    *operands, result = ((x.shape, x.dtype) for x in types)
    alike = [i for i in range(call.structure.num_leaves, len(operands)) if operands[i] == result]
    return {alike[0]: 0} if len(alike) == 1 else {}


def lower(
    ctx: mlir.LoweringRuleContext,
    operands: Sequence[Any],
    call: Call,
    shard_axes: int = 0,
    target: str | None = None,
) -> Any:
    """XLA may split the call among devices along the first `shard_axes` of all its arrays."""
    ctx = ctx.replace(avals_in=_in_handler_order(call, ctx.avals_in))
    partitioning = compat.partitioning_attributes(ctx, shard_axes)
    rule = jax.ffi.ffi_lowering(
        target or target_name(call),
        operand_output_aliases=_overwritten(call, ctx),
        extra_attributes=partitioning,
    )
    return rule(ctx, *_in_handler_order(call, operands), **attributes(call, ctx.avals_out[0].ndim))


def lower_chain(
    ctx: mlir.LoweringRuleContext,
    operands: Sequence[Any],
    layers: Sequence[tuple[Call, Sequence[Any]]],
) -> Any:
    """Each layer is a call and its operands' types: see `csrc/ffi/decode/convolution_chain.h`."""
    order, named = [0], dict[str, Any]()
    for index, (call, types) in enumerate(layers):
        own = range(len(order) - 1, len(order) - 1 + len(types))
        order += _in_handler_order(call, own)[1:]
        ((shape, dtype),) = call.result_types(types)
        result = {"result_shape": _integers(shape[1:]), "result_type": np.int64(TYPES.index(dtype))}
        named |= {f"{index}.{key}": x for key, x in (attributes(call, len(shape)) | result).items()}
    counts = _integers([len(types) - 1 for _, types in layers])
    ctx = ctx.replace(avals_in=[ctx.avals_in[i] for i in order])
    rule = jax.ffi.ffi_lowering(CHAIN_TARGET)
    return rule(ctx, *(operands[i] for i in order), operand_counts=counts, **named)


# At import, because a deserialized program is partitioned without being lowered.
for _target in FFI_TARGETS:
    jax.ffi.register_ffi_target_as_batch_partitionable(_target)
