"""The levels of precision that our operations have, and what lax's spellings come to."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

Level = lax.Precision | lax.DotAlgorithmPreset

# The one algorithm that is more precise than `Precision.HIGHEST`.
IN_F64 = lax.DotAlgorithmPreset.F64_F64_F64

_RISING: tuple[Level, ...] = (
    lax.Precision.DEFAULT,
    lax.Precision.HIGH,
    lax.Precision.HIGHEST,
    IN_F64,
)


def _bits(dtype: Any) -> int:
    return (
        jnp.finfo(dtype).nmant + 1 if jnp.issubdtype(dtype, jnp.floating) else jnp.iinfo(dtype).bits
    )


def _of_algorithm(algorithm: lax.DotAlgorithm) -> Level:
    """The lowest level that is as precise on every platform."""
    operand_bits = max(
        _bits(algorithm.lhs_precision_type) * algorithm.lhs_component_count,
        _bits(algorithm.rhs_precision_type) * algorithm.rhs_component_count,
    )
    types = algorithm.lhs_precision_type, algorithm.rhs_precision_type, algorithm.accumulation_type
    if max(map(_bits, types)) > 32:
        return IN_F64
    if algorithm.num_primitive_operations > 1 or operand_bits > _bits(jnp.float16):
        return lax.Precision.HIGHEST
    return lax.Precision.HIGH if operand_bits > _bits(jnp.bfloat16) else lax.Precision.DEFAULT


def _of_preset(preset: lax.DotAlgorithmPreset) -> Level:
    if preset is IN_F64:
        return IN_F64
    if preset.name in ("DEFAULT", "BF16_BF16_BF16", "BF16_BF16_F32") or "F8" in preset.name:
        return lax.Precision.DEFAULT
    if preset.name in ("F16_F16_F16", "F16_F16_F32", "TF32_TF32_F32"):
        return lax.Precision.HIGH
    return lax.Precision.HIGHEST


def precision_level(value: Any) -> Level:
    """What a `precision` argument needs: without one, `jax.default_matmul_precision` says."""
    if value is None:
        value = jax.config.jax_default_matmul_precision or "default"  # type: ignore[attr-defined]
    if isinstance(value, (list, tuple)) and len(value) == 2:
        return max(map(precision_level, value), key=_RISING.index)
    if isinstance(value, lax.DotAlgorithm):
        return _of_algorithm(value)
    if isinstance(value, lax.DotAlgorithmPreset):
        return _of_preset(value)
    if isinstance(value, str) and value.upper() in lax.DotAlgorithmPreset.__members__:
        return _of_preset(lax.DotAlgorithmPreset[value.upper()])
    try:
        return lax.Precision(value.lower() if isinstance(value, str) else value)
    except ValueError:
        raise ValueError(
            f"precision={value!r} is unknown: it must be a lax.Precision, 'default', 'high' or "
            "'highest', a lax.DotAlgorithm, or a lax.DotAlgorithmPreset or its name"
        ) from None
