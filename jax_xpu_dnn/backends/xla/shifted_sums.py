"""A thin depthwise layer as a sum of shifted arrays, which XLA fuses into one loop.

Its vectors run along the pixels, where those of our kernels would hold just a few channels. And
unlike XLA's grouped convolution, it keeps a NaN in its channel.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_xpu_dnn.core.types import Shape
from jax_xpu_dnn.operations.convolution import Convolution, Pass


def suits(problem: Convolution, lhs: Shape, rhs: Shape) -> bool:
    taps, sizes = math.prod(problem.kernel_size), (*lhs, *rhs, *problem.padding)
    # The program grows with the taps, and for a weight gradient XLA would store each shifted array.
    most_taps = 1 if problem.kind is Pass.WEIGHTS else 25
    return (
        not any(map(jax.export.is_symbolic_dim, sizes))
        and problem.groups > 1
        and problem.weights_shape(lhs, rhs)[-2:] == (1, problem.groups)
        and all(step == 1 for step in problem.stride)
        and not problem.sparse_axes
        and (taps == 1 or (taps <= most_taps and problem.groups <= 4))
    )


def _shifted(
    problem: Convolution, x: jax.Array, padding: Shape, size: Shape
) -> Iterator[jax.Array]:
    """What each tap, in row-major order, sees of a channels-first `x` from `size` positions."""
    per_axis = zip(padding, size, problem.extent, x.shape[2:], strict=True)
    edges = [(low, outputs + extent - 1 - low - n, 0) for low, outputs, extent, n in per_axis]
    x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), (0, 0, 0), *edges])
    starts = map(range, itertools.repeat(0), problem.extent, problem.dilation)
    for start in itertools.product(*starts):
        yield x[(..., *(slice(first, first + n) for first, n in zip(start, size, strict=True)))]


def convolve(problem: Convolution, lhs: jax.Array, rhs: jax.Array, **options: Any) -> jax.Array:
    lhs, rhs = (x.astype(options["preferred_element_type"]) for x in (lhs, rhs))
    lhs, rank = jnp.moveaxis(lhs, -1, 1), len(problem.kernel_size)
    padding, size = problem.padding, problem.output_size
    if problem.kind is Pass.WEIGHTS:
        (x,), dy = _shifted(problem, lhs, padding, size), jnp.moveaxis(rhs, -1, 1)
        return (x * dy).sum((0, *range(2, 2 + rank))).reshape(*problem.kernel_size, 1, -1)
    weights = list(rhs.reshape(-1, 1, problem.groups, *(1,) * rank))
    if problem.kind is Pass.DATA:
        padding = tuple(n - 1 - low for n, low in zip(problem.extent, padding, strict=True))
        weights, size = weights[::-1], problem.input_size
    terms = map(jnp.multiply, _shifted(problem, lhs, padding, size), weights)
    return jnp.moveaxis(functools.reduce(jnp.add, terms), 1, -1)
