"""Batch norm, group norm and instance norm."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_xpu_dnn import compat, primitives
from jax_xpu_dnn.api.chain import Chain, PostOps
from jax_xpu_dnn.api.norms import checked_epsilon
from jax_xpu_dnn.backends import selection
from jax_xpu_dnn.backends.request import requested_backend
from jax_xpu_dnn.backends.xla import generic
from jax_xpu_dnn.core import arguments, epilogue
from jax_xpu_dnn.core.call import Call
from jax_xpu_dnn.core.epilogue import Step
from jax_xpu_dnn.core.post_ops import Eltwise
from jax_xpu_dnn.core.types import FLOAT_TYPES, Shape, accumulator_type
from jax_xpu_dnn.operations import norm_activation
from jax_xpu_dnn.operations.channel_norm import ChannelNorm
from jax_xpu_dnn.operations.norm_activation import NormActivation


def _has_sharded_pixels(x: Any, example_axes: int) -> bool:
    """Whether explicit mesh axes split the sums. Our call would gather x, unlike plain lax."""
    return compat.is_partitioned(x) and any(tuple(x.sharding.spec)[example_axes : x.ndim - 1])


def _group_size(x: Any, groups: int) -> int:
    return int(x.shape[-1] // groups) if groups != x.shape[-1] else 1


def has_kernels(
    x: Any, platform: str, *, groups: int, example_axes: int, out_dtype: np.dtype[Any]
) -> bool:
    """Whether the requested backend would normalise an array of this type on our kernels."""
    if _has_sharded_pixels(x, example_axes):
        return False
    scale = jax.ShapeDtypeStruct((1,) * example_axes + x.shape[-1:], np.float32)
    problem = ChannelNorm(example_axes, _group_size(x, groups), 0.0)
    call = Call(problem, out_dtype, requested_backend(), recognised=True)
    call, operands = call.join((x, scale, scale, None))
    return selection.select(call, operands, selection.Target(platform)).kernels is not None


def _fused_and_rest(
    activation: Sequence[Step | NormActivation],
) -> tuple[NormActivation | None, tuple[Any, ...]]:
    first = next(iter(activation), None)
    if isinstance(first, Step) and first.name in norm_activation.NAMES:
        first = NormActivation(first.name)
    if isinstance(first, NormActivation):
        return first, tuple(activation[1:])
    return None, tuple(activation)


def normalize(
    x: jax.Array,
    scale: jax.Array | None,
    bias: jax.Array | None,
    *,
    groups: int,
    example_axes: int,
    epsilon: float,
    epsilon_outside: float = 0.0,
    residual: jax.Array | None = None,
    activation: Sequence[Step | NormActivation] = (),
    out_dtype: DTypeLike,
    recognised: bool = True,
    chain: Chain | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`activation(norm(x) * scale + bias + residual)`, and the mean and variance.

    x is [*examples, *pixels, channels], and the statistics are [*examples, groups]. `scale` and
    `bias` broadcast to [*examples, channels]. `activation` has steps without operands, of which the
    first may be a `NormActivation`, and `chain` follows it. Nothing is checked.
    """
    # Adding -0.0 changes no value, not even the sign of a zero.
    parameters = [
        jnp.asarray(default if given is None else given).astype(accumulator_type(x.dtype))
        for given, default in ((scale, 1.0), (bias, -0.0))
    ]
    shape = jnp.broadcast_shapes((1,) * example_axes + x.shape[-1:], *(p.shape for p in parameters))
    parameters = [
        p.reshape(shape) if p.size == math.prod(shape) else jnp.broadcast_to(p, shape)
        for p in parameters
    ]
    fused, steps = _fused_and_rest(activation)
    problem = ChannelNorm(
        example_axes, _group_size(x, groups), epsilon, epsilon_outside, fused, residual is not None
    )
    steps += tuple(chain.steps if chain else ())
    call = Call(
        problem, np.dtype(out_dtype), requested_backend(), steps=steps, recognised=recognised
    )
    call, operands = call.join((x, *parameters, residual), chain.operands if chain else ())
    is_split = _has_sharded_pixels(jax.typeof(x), example_axes)
    y, mean, variance, _ = (generic.evaluate if is_split else primitives.bind_all)(call, *operands)
    return y, mean, variance


def _as_norm_activation(op: Any) -> NormActivation | None:
    """A post-op as the kernels' own activation, if they have it and its parameters are static."""
    op = Eltwise(op) if isinstance(op, str) else op
    if not isinstance(op, Eltwise) or op.name not in norm_activation.NAMES:
        return None
    defaults = epilogue.PARAMETRIC[op.name][1] if op.name in epilogue.PARAMETRIC else ()
    given = (op.alpha, op.beta)
    if any(value is not None for value in given[len(defaults) :]):
        return None  # The chain reports it.
    values = [default if value is None else value for value, default in zip(given, defaults)]  # noqa: B905
    if not all(isinstance(value, numbers.Real) for value in values):
        return None
    found = NormActivation(op.name, *map(float, values))  # type: ignore[arg-type]
    return found if op.name != "clip" or found.alpha < found.beta else None


def _parameter(name: str, value: ArrayLike | None, shape: Shape) -> jax.Array | None:
    if value is None:
        return None
    array = arguments.real_array(name, value)
    sizes = zip(reversed(array.shape), reversed(shape), strict=False)
    if array.ndim > len(shape) or any(size not in (1, full) for size, full in sizes):
        axes = "[examples, channels]" if len(shape) == 2 else "[channels]"
        raise ValueError(f"{name} has shape {array.shape}: it must broadcast to {axes}, {shape}")
    return array


def _norm(
    x: ArrayLike,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    epsilon: float,
    residual: ArrayLike | None,
    post_ops: PostOps,
    out_dtype: DTypeLike | None,
    *,
    groups: int | None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Without `groups` it is a batch norm."""
    x = arguments.typed_array("x", x, FLOAT_TYPES)
    if x.ndim < 2:
        raise ValueError(f"x has shape {x.shape}: it must be [examples, ..., channels]")
    if groups is not None and x.shape[-1] % groups:
        raise ValueError(f"groups={groups} must divide the {x.shape[-1]} channels of x")
    if groups is not None and x.shape[-1] == 0:
        raise ValueError(f"x has shape {x.shape}: each group must have a channel")
    if residual is not None:
        residual = arguments.typed_array("residual", residual, FLOAT_TYPES)
        if residual.shape != x.shape:
            raise ValueError(
                f"residual has shape {residual.shape}, but must have that of x, {x.shape}"
            )
        if residual.dtype == np.float64:
            residual = residual.astype(accumulator_type(x.dtype))
    example_axes = int(groups is not None)
    per_channel = (*x.shape[:example_axes], x.shape[-1])
    ops: Any = [post_ops] if not isinstance(post_ops, (list, tuple, type(None))) else post_ops or []
    fused = _as_norm_activation(ops[0]) if ops else None
    chain = Chain(x.shape, tuple(range(x.ndim)), accumulator_type(x.dtype))
    chain.append_post_ops(ops[1:] if fused else ops)
    return normalize(
        x,
        _parameter("scale", scale, per_channel),
        _parameter("bias", bias, per_channel),
        groups=x.shape[-1] if groups is None else groups,
        example_axes=example_axes,
        epsilon=checked_epsilon(epsilon),
        residual=residual,
        activation=[fused] if fused else [],
        out_dtype=arguments.dtype(
            "out_dtype", x.dtype if out_dtype is None else out_dtype, FLOAT_TYPES
        ),
        recognised=False,
        chain=chain,
    )


def batch_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-5,
    residual: ArrayLike | None = None,
    post_ops: PostOps = (),
    out_dtype: DTypeLike | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`(x - mean) / sqrt(variance + epsilon) * scale + bias + residual`, then `post_ops`.

    `x` is `[examples, ..., channels]`, and each channel has its statistics over all other axes, as
    in training. `scale` and `bias` broadcast to `[channels]`, and `residual` has the shape of `x`.
    Returns the result, in `out_dtype` or else the type of `x`, the mean and the biased variance.
    """
    return _norm(x, scale, bias, epsilon, residual, post_ops, out_dtype, groups=None)


def group_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    groups: int,
    epsilon: float = 1e-5,
    residual: ArrayLike | None = None,
    post_ops: PostOps = (),
    out_dtype: DTypeLike | None = None,
) -> jax.Array:
    """As `batch_norm`, with statistics for each example and each group of neighbouring channels.

    With as many `groups` as channels it is an instance norm. `scale` and `bias` broadcast to
    `[examples, channels]`. The other arguments are those of `batch_norm`. It returns no statistics.
    """
    groups = arguments.integer("groups", groups, 1)
    return _norm(x, scale, bias, epsilon, residual, post_ops, out_dtype, groups=groups)[0]
