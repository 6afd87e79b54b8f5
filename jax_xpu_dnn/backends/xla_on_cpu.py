"""The "xla" backend's sums on a CPU, without the forms that XLA fails on there."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_xpu_dnn.backends import shifted_sums, xla
from jax_xpu_dnn.problem import Call, Convolution, Matmul, Pass


def _each_group(problem: Convolution, lhs: jax.Array, rhs: jax.Array, **options: Any) -> jax.Array:
    def split(x: jax.Array) -> jax.Array:
        return jnp.moveaxis(x.reshape(*x.shape[:-1], problem.groups, -1), -2, 0)

    single = dataclasses.replace(problem, groups=1)
    parts = lax.map(lambda own: xla.convolve(single, *own, **options), (split(lhs), split(rhs)))
    return jnp.moveaxis(parts, 0, -2).reshape(problem.result_shape(lhs.shape, rhs.shape))


def _each_example(
    problem: Convolution, lhs: jax.Array, rhs: jax.Array, **options: Any
) -> jax.Array:
    convolve = functools.partial(_each_group, problem, **options)
    result: jax.Array = jax.custom_batching.sequential_vmap(convolve)(lhs, rhs)
    return result


def _contract(call: Call, lhs: jax.Array, rhs: jax.Array, sum_type: np.dtype[Any]) -> jax.Array:
    problem = call.problem
    if isinstance(problem, Matmul):
        if lhs.dtype == rhs.dtype == np.int8 and sum_type == np.int32 and lhs.size and rhs.size:
            return xla.multiply(problem, lhs, rhs, preferred_element_type=sum_type)
        # XLA compiles some products of bf16 into f32 that it then cannot run.
        return xla.contract(call, lhs.astype(sum_type), rhs.astype(sum_type), sum_type)
    if shifted_sums.suits(problem, lhs.shape, rhs.shape):
        return xla.contract(call, lhs, rhs, sum_type, shifted_sums.convolve)
    # In f64 and in a weight gradient, XLA runs groups as one dense layer with zeros between them,
    # through which a NaN reaches every group. lax turns an outer axis of `rhs` into groups too.
    if sum_type == np.float64 and any(size != 1 for size in rhs.shape[: -problem.core_rank]):
        return xla.contract(call, lhs, rhs, sum_type, _each_example)
    if problem.groups > 1 and (sum_type == np.float64 or problem.kind is Pass.WEIGHTS):
        return xla.contract(call, lhs, rhs, sum_type, _each_group)
    return xla.contract(call, lhs, rhs, sum_type)


evaluate = functools.partial(xla.evaluate, contract=_contract)
