"""Convolution, its two gradients and matmul.

They transpose into each other, so derivatives of every order follow, in both modes.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jax_xpu_dnn.backends.ffi import CONTRACTIONS
from jax_xpu_dnn.primitives import explicit_sharding
from jax_xpu_dnn.primitives.definition import define
from jax_xpu_dnn.problem import BYTE_TYPES, Call, Convolution, Matmul, Pass, Shape, accumulator_type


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


def _fold_into_batch(x: jax.Array, axes: list[int], outer: Shape) -> jax.Array:
    """Merges the outer `axes`, whose full sizes `outer` has, into the batch axis."""
    batch = len(outer)
    x = jnp.broadcast_to(x, [outer[i] if i in axes else n for i, n in enumerate(x.shape)])
    kept = [1 if i in axes else x.shape[i] for i in range(batch)]
    images = math.prod(x.shape[i] for i in (*axes, batch))
    x = jnp.moveaxis(x, axes, range(batch - len(axes), batch))
    return x.reshape(*kept, images, *x.shape[batch + 1 :])


def _convolution_cotangent(
    call: Call, side: int, shape: Shape, ct: jax.Array, other: jax.Array
) -> jax.Array:
    problem = call.problem
    assert isinstance(problem, Convolution)
    if side == 1 and other.dtype in BYTE_TYPES:
        other = other.astype(ct.dtype)  # Exactly. The weight gradient's kernels take only floats.
    kind, lhs, rhs = {
        (Pass.FORWARD, 0): (Pass.DATA, ct, other),
        (Pass.FORWARD, 1): (Pass.WEIGHTS, other, ct),
        (Pass.DATA, 0): (Pass.FORWARD, ct, other),
        (Pass.DATA, 1): (Pass.WEIGHTS, ct, other),
        (Pass.WEIGHTS, 0): (Pass.DATA, other, ct),
        (Pass.WEIGHTS, 1): (Pass.FORWARD, other, ct),
    }[problem.kind, side]
    call = dataclasses.replace(call, problem=problem.as_pass(kind))
    outer = ct.shape[: -problem.core_rank]
    shared = [axis for axis, size in enumerate(outer) if shape[axis] != size]
    if not shared:
        return bind(call, lhs, rhs)
    if kind is Pass.WEIGHTS:
        # Summed inside the kernel, a gradient per example never exists.
        return bind(call, *(_fold_into_batch(x, shared, outer) for x in (lhs, rhs)))
    wide = dataclasses.replace(call, out_dtype=accumulator_type(call.out_dtype))
    return bind(wide, lhs, rhs).sum(shared, keepdims=True).astype(call.out_dtype)


def _transpose(ct: Any, lhs: Any, rhs: Any, **params: Any) -> list[Any]:
    side = 0 if ad.is_undefined_primal(lhs) else 1
    wanted, other = (lhs.aval, rhs) if side == 0 else (rhs.aval, lhs)
    call = dataclasses.replace(Call(**params), out_dtype=wanted.dtype)
    problem = call.problem
    cotangents: list[Any] = [None, None]
    if isinstance(ct, ad.Zero):
        return cotangents
    if wanted.dtype == jnp.float64:
        ct = ct.astype(wanted.dtype)  # Sums are in f64 only if a factor is.
    if not isinstance(problem, Matmul):
        cotangents[side] = _convolution_cotangent(call, side, wanted.shape, ct, other)
    elif side == 0:
        problem = Matmul(problem.result, problem.rhs, problem.lhs)
        cotangents[0] = bind(dataclasses.replace(call, problem=problem), ct, other)
    else:
        problem = Matmul(problem.lhs, problem.result, problem.rhs)
        cotangents[1] = bind(dataclasses.replace(call, problem=problem), other, ct)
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


PRIMITIVES = {name: define(name, bind, multiple_results=False) for name in CONTRACTIONS}
for _primitive in PRIMITIVES.values():
    ad.primitive_jvps[_primitive] = _jvp
    ad.primitive_transposes[_primitive] = _transpose
