"""Convolution, its two gradients and matmul.

They transpose into each other, so derivatives of every order follow, in both modes.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jax_xpu_dnn import operations
from jax_xpu_dnn.core.call import Call, Problem
from jax_xpu_dnn.primitives import explicit_sharding
from jax_xpu_dnn.primitives.definition import define


def _bind_local(call: Call, lhs: jax.Array, rhs: jax.Array) -> list[jax.Array]:
    result = PRIMITIVES[call.problem.name].bind(
        lhs,
        rhs,
        problem=call.problem,
        out_dtype=call.out_dtype,
        backend=call.backend,
        precision=call.precision,
        fast_math=call.fast_math,
    )
    return [result]


def bind(call: Call, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    return explicit_sharding.apply(_bind_local, call, (lhs, rhs))[0]


def _transpose(ct: Any, lhs: Any, rhs: Any, **params: Any) -> list[Any]:
    side = 0 if ad.is_undefined_primal(lhs) else 1
    wanted, other = (lhs.aval, rhs) if side == 0 else (rhs.aval, lhs)
    call = Call(**params)
    cotangents: list[Any] = [None, None]
    if isinstance(ct, ad.Zero):
        return cotangents
    if wanted.dtype == jnp.float64:
        ct = ct.astype(wanted.dtype)  # Sums are in f64 only if a factor is.

    def contract(problem: Problem, lhs: jax.Array, rhs: jax.Array, out_dtype: Any) -> jax.Array:
        return bind(dataclasses.replace(call, problem=problem, out_dtype=out_dtype), lhs, rhs)

    cotangents[side] = call.problem.cotangent(side, wanted, ct, other, contract)
    return cotangents


def is_varied(dot: Any) -> bool:
    """Whether a tangent can be anything but zero."""
    return not isinstance(dot, ad.Zero) and dot.dtype != jax.dtypes.float0


def no_tangent(result: jax.Array) -> ad.Zero:
    return ad.Zero(jax.typeof(result).to_tangent_aval())


def product_rule(call: Call, factors: Sequence[jax.Array], dots: Sequence[Any]) -> jax.Array | None:
    """The contraction's tangent, unless neither factor varies."""
    pairs = ((dots[0], factors[1]), (factors[0], dots[1]))
    terms = [bind(call, *pair) for pair, dot in zip(pairs, dots, strict=True) if is_varied(dot)]
    return sum(terms[1:], terms[0]) if terms else None


def _jvp(primals: Any, tangents: Any, **params: Any) -> tuple[jax.Array, Any]:
    call = Call(**params)
    result = bind(call, *primals)
    real = jnp.issubdtype(result.dtype, jnp.floating)
    dot = product_rule(call, primals, tangents) if real else None
    return result, no_tangent(result) if dot is None else dot


PRIMITIVES = {name: define(name, bind, multiple_results=False) for name in operations.NAMES}
for _primitive in PRIMITIVES.values():
    ad.primitive_jvps[_primitive] = _jvp
    ad.primitive_transposes[_primitive] = _transpose
