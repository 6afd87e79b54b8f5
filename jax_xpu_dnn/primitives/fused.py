"""A contraction with its epilogue, as one primitive.

Its JVP is written with the bilinear primitives and the epilogue in plain JAX, so a
training step runs three contractions, the first one fused.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jax_xpu_dnn.core import epilogue
from jax_xpu_dnn.core.call import Call
from jax_xpu_dnn.core.epilogue import Step
from jax_xpu_dnn.core.quantized import NO_DERIVATIVE
from jax_xpu_dnn.core.types import BYTE_TYPES, accumulator_type
from jax_xpu_dnn.primitives import bilinear, explicit_sharding
from jax_xpu_dnn.primitives.definition import define


def _bind_local(call: Call, *operands: jax.Array) -> list[jax.Array]:
    results: list[jax.Array] = PRIMITIVE.bind(*operands, **vars(call))
    return results


def bind(call: Call, *operands: jax.Array) -> list[jax.Array]:
    return explicit_sharding.apply(_bind_local, call, operands)


def _is_affine(steps: Sequence[Step], varied: Sequence[bool]) -> bool:
    """Whether the chain's derivative is the same for every accumulator."""
    return all(
        step.name in ("add", "sub", "sum")
        or (step.name in ("mul", "div", "linear", "dropout") and not any(own))
        for step, own in epilogue.with_operands(steps, varied)
    )


def _unfused(call: Call, operands: Any, varied: Sequence[bool]) -> tuple[Call, list[jax.Array]]:
    """The bare contraction and its factors, for derivatives in the `varied` ones."""
    factors = list(operands[:2])
    real_type = accumulator_type(*(factor.dtype for factor in factors))
    for side, factor in enumerate(factors):
        if call.zero_points and factor.dtype in BYTE_TYPES and varied[1 - side]:
            factors[side] = factor.astype(real_type) - operands[side + 2].astype(real_type)
    # A bf16 layer gets a bf16 cotangent, as in plain JAX, and so keeps its bf16 kernels.
    narrow = all(factor.dtype == call.out_dtype for factor in factors)
    out_dtype = call.out_dtype if narrow else real_type
    return Call(call.problem, out_dtype, call.backend, call.precision, call.fast_math), factors


def _accumulator_tangent(call: Call, primals: Any, tangents: Any) -> jax.Array | None:
    plain, factors = _unfused(call, primals, [*map(bilinear.is_varied, tangents[:2])])
    dot = bilinear.product_rule(plain, factors, tangents[:2])
    return None if dot is None else dot.astype(accumulator_type(plain.out_dtype))


def _chain_tangent(steps: Sequence[Step], primals: list[jax.Array], dots: list[Any]) -> Any:
    """The tangent of the chain on `primals`: the accumulator, then the steps' operands."""
    varied = [index for index, dot in enumerate(dots) if dot is not None]
    if not varied:
        return None

    def chain(*values: jax.Array) -> jax.Array:
        replaced = dict(zip(varied, values, strict=True))
        accumulator, *operands = (replaced.get(index, x) for index, x in enumerate(primals))
        return epilogue.apply(steps, accumulator, operands)

    return jax.jvp(chain, [primals[i] for i in varied], [dots[i] for i in varied])[1]


def _jvp(primals: Any, tangents: Any, **params: Any) -> tuple[list[jax.Array], list[Any]]:
    call = Call(**params)
    if any(step.name == "quantize" for step in call.steps):
        raise TypeError(NO_DERIVATIVE)
    if not jnp.issubdtype(call.out_dtype, jnp.floating):
        results = bind(call, *primals)
        return results, [bilinear.no_tangent(result) for result in results]

    operands = primals[call.first_step_operand :]
    dots = [dot if bilinear.is_varied(dot) else None for dot in tangents[call.first_step_operand :]]
    varied = [dot is not None for dot in dots]

    # The accumulator is stored only if the result cannot stand in for it. After a final ReLU the
    # result's sign is enough, except in f16, where small positive values round to zero.
    steps = call.steps
    masked = (
        steps[-1:] == (Step("relu"),)
        and call.out_dtype != jnp.float16
        and _is_affine(steps[:-1], varied)
    )
    if masked:
        steps = steps[:-1]
    if _is_affine(steps, varied):
        results = bind(call, *primals)
        real_type = accumulator_type(primals[0].dtype, primals[1].dtype)
        accumulator = jnp.zeros_like(results[0], real_type)
    else:
        results = bind(dataclasses.replace(call, keep_accumulator=True), *primals)
        accumulator = results[1]

    accumulator_dot = _accumulator_tangent(call, primals, tangents)
    dot = _chain_tangent(steps, [accumulator, *operands], [accumulator_dot, *dots])
    if dot is not None:
        dot = (jnp.where(results[0] > 0, dot, 0) if masked else dot).astype(call.out_dtype)
    results = results[: 1 + call.keep_accumulator]
    return results, [
        bilinear.no_tangent(result) if tangent is None else tangent
        for result, tangent in zip(results, (dot, accumulator_dot), strict=False)
    ]


def _transpose(cotangents: Sequence[Any], *operands: Any, **params: Any) -> list[Any]:
    """Only `jax.linear_transpose` and custom rules come here, with a chain that is linear."""
    call = Call(**params)
    linear = [ad.is_undefined_primal(x) for x in operands]

    def unfused(unknowns: dict[int, jax.Array]) -> list[jax.Array]:
        values = [unknowns.get(index, x) for index, x in enumerate(operands)]
        plain, factors = _unfused(call, values, linear)
        sums = bilinear.bind(plain, *factors).astype(accumulator_type(plain.out_dtype))
        result = epilogue.apply(call.steps, sums, values[call.first_step_operand :])
        return [result.astype(call.out_dtype), sums][: len(cotangents)]

    unknowns = {index: x.aval for index, x in enumerate(operands) if linear[index]}
    (found,) = jax.linear_transpose(unfused, unknowns)([*map(ad.instantiate_zeros, cotangents)])
    return [found.get(index) for index in range(len(operands))]


PRIMITIVE = define("fused", bind, multiple_results=True)
ad.primitive_jvps[PRIMITIVE] = _jvp
ad.primitive_transposes[PRIMITIVE] = _transpose
