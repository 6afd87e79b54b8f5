"""The "xla" backend's sums on a CPU, without the forms that XLA fails on there."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_xpu_dnn.backends.xla import generic, shifted_sums
from jax_xpu_dnn.core.call import Call
from jax_xpu_dnn.operations.convolution import Convolution, Pass
from jax_xpu_dnn.operations.matmul import Matmul


def _each_group(problem: Convolution, lhs: jax.Array, rhs: jax.Array, **options: Any) -> jax.Array:
    def split(x: jax.Array) -> jax.Array:
        return jnp.moveaxis(x.reshape(*x.shape[:-1], problem.groups, -1), -2, 0)

    single = dataclasses.replace(problem, groups=1)
    parts = lax.map(lambda pair: single.convolve(*pair, **options), (split(lhs), split(rhs)))
    return jnp.moveaxis(parts, 0, -2).reshape(problem.result_shape(lhs.shape, rhs.shape))


def _each_example(
    problem: Convolution, lhs: jax.Array, rhs: jax.Array, **options: Any
) -> jax.Array:
    convolve = functools.partial(_each_group, problem, **options)
    result: jax.Array = jax.custom_batching.sequential_vmap(convolve)(lhs, rhs)
    return result


def _multiply(
    problem: Matmul, call: Call, lhs: jax.Array, rhs: jax.Array, sum_type: np.dtype[Any]
) -> jax.Array:
    if any(label not in problem.rhs for label in problem.result[-1:]):
        # In this order the product needs no transpose, which XLA does not always fold.
        problem, lhs, rhs = Matmul(problem.rhs, problem.lhs, problem.result), rhs, lhs
    if lhs.dtype == rhs.dtype == np.int8 and sum_type == np.int32 and lhs.size and rhs.size:
        return problem.in_lax(lhs, rhs, preferred_element_type=sum_type)
    # XLA compiles some products of bf16 into f32 that it then cannot run.
    return problem.sums(call, lhs.astype(sum_type), rhs.astype(sum_type), sum_type)


def _convolve(
    problem: Convolution, call: Call, lhs: jax.Array, rhs: jax.Array, sum_type: np.dtype[Any]
) -> jax.Array:
    convolve: Callable[..., jax.Array] = Convolution.convolve
    if shifted_sums.suits(problem, lhs.shape, rhs.shape):
        convolve = shifted_sums.convolve
    # In f64 and in a weight gradient, XLA runs groups as one dense layer with zeros between them,
    # through which a NaN reaches every group. lax turns an outer axis of `rhs` into groups too.
    elif sum_type == np.float64 and any(size != 1 for size in rhs.shape[: -problem.core_rank]):
        convolve = _each_example
    elif problem.groups > 1 and (sum_type == np.float64 or problem.kind is Pass.WEIGHTS):
        convolve = _each_group
    form = functools.partial(problem.over_outer_axes, convolve)
    return problem.sums(call, lhs, rhs, sum_type, form)


evaluate = functools.partial(generic.evaluate, forms={Matmul: _multiply, Convolution: _convolve})
