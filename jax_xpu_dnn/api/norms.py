"""Layer norm and RMS norm."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_xpu_dnn import primitives
from jax_xpu_dnn.api.chain import Chain, PostOps
from jax_xpu_dnn.backends import selection
from jax_xpu_dnn.backends.request import requested_backend
from jax_xpu_dnn.core import arguments
from jax_xpu_dnn.core.call import Call
from jax_xpu_dnn.core.permutations import inverse
from jax_xpu_dnn.core.types import FLOAT_TYPES, Shape, accumulator_type
from jax_xpu_dnn.operations.norm import Norm


def has_kernels(
    x: Any, platform: str, *, axes: int, scale: Shape, out_dtype: np.dtype[Any]
) -> bool:
    """Whether the requested backend would normalise an array of this type on our kernels."""
    parameter = jax.ShapeDtypeStruct(scale, np.float32)
    call = Call(Norm(True, axes, 0.0), out_dtype, requested_backend(), recognised=True)
    call, operands = call.join((x, None, parameter, parameter))
    return selection.select(call, operands, selection.Target(platform)).kernels is not None


def normalize(
    x: jax.Array,
    scale: jax.Array | None,
    bias: jax.Array | None,
    *,
    centred: bool,
    axes: int = 1,
    epsilon: float,
    epsilon_outside: float = 0.0,
    residual: jax.Array | None = None,
    out_dtype: DTypeLike,
    recognised: bool = True,
    chain: Chain | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The norm of `x + residual` over its last `axes` axes, and that sum.

    `scale` and `bias` broadcast to x. Nothing is checked.
    """
    # Adding -0.0 changes no value, not even the sign of a zero.
    parameters = [
        jnp.asarray(default, np.float32) if given is None else given
        for given, default in ((scale, 1.0), (bias, -0.0))
    ]
    row = (1,) * (x.ndim - axes) + x.shape[x.ndim - axes :]
    shape = jnp.broadcast_shapes(row, *(p.shape for p in parameters))
    # Widened before a broadcast, so that its gradient is added up before it is rounded.
    real_type = accumulator_type(x.dtype)
    parameters = [
        p.reshape(shape)
        if p.size == math.prod(shape) and p.dtype in (x.dtype, real_type)
        else jnp.broadcast_to(p.astype(real_type), shape)
        for p in parameters
    ]
    has_residual = residual is not None
    problem = Norm(centred, axes, epsilon, epsilon_outside, has_residual, keep_sum=has_residual)
    steps, step_operands = (tuple(chain.steps), chain.operands) if chain else ((), [])
    call = Call(
        problem, np.dtype(out_dtype), requested_backend(), steps=steps, recognised=recognised
    )
    call, operands = call.join((x, residual, *parameters), step_operands)
    y, *total = primitives.bind_all(call, *operands)
    return y, total[0] if total else x


def _normalised_axes(axis: int | Sequence[int], x: jax.Array) -> list[int]:
    axes = sorted(arguments.axes("axis", axis, x.ndim))
    if not axes or len(set(axes)) < len(axes):
        raise ValueError(f"axis={axis!r} must name at least one axis of x, and none twice")
    return axes


def checked_epsilon(value: Any) -> float:
    if np.ndim(value) != 0 or arguments.real_array("epsilon", value).dtype == np.bool_:
        raise TypeError(f"epsilon must be a number, not {value!r}")
    try:
        epsilon = float(value)
    except jax.errors.ConcretizationTypeError as error:
        error.add_note("epsilon must be a static number: it cannot be traced")
        raise
    if not 0 <= epsilon <= np.finfo(np.float32).max:
        raise ValueError(f"epsilon must be finite and at least 0, not {value!r}")
    return epsilon


def _parameter(name: str, value: ArrayLike | None, shape: Shape, axes: list[int]) -> Any:
    """A scale or bias, with the rank of x."""
    if value is None:
        return None
    array = arguments.real_array(name, value)
    placed = axes if array.ndim == len(axes) else range(len(shape) - array.ndim, len(shape))
    sizes = zip(placed, array.shape, strict=True)
    if array.ndim > len(shape) or any(size not in (1, shape[axis]) for axis, size in sizes):
        raise ValueError(
            f"{name} has shape {array.shape}: it must have the sizes of the normalised axes, "
            f"{tuple(shape[axis] for axis in axes)}, or broadcast to the shape of x, {shape}"
        )
    return jnp.expand_dims(array, [axis for axis in range(len(shape)) if axis not in placed])


def _norm(
    x: ArrayLike,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    epsilon: float,
    axis: int | Sequence[int],
    residual: ArrayLike | None,
    post_ops: PostOps,
    out_dtype: DTypeLike | None,
    *,
    centred: bool,
) -> Any:
    x = arguments.typed_array("x", x, FLOAT_TYPES)
    axes = _normalised_axes(axis, x)
    if residual is not None:
        residual = arguments.array("residual", residual)
        if (residual.shape, residual.dtype) != (x.shape, x.dtype):
            raise ValueError(
                f"residual has shape {residual.shape} and type {residual.dtype}, but must have "
                f"those of x, {x.shape} and {x.dtype}"
            )
    order = (*(axis for axis in range(x.ndim) if axis not in axes), *axes)
    parameters = _parameter("scale", scale, x.shape, axes), _parameter("bias", bias, x.shape, axes)
    to_last = functools.partial(jnp.transpose, axes=order)
    x, scale, bias, residual = jax.tree.map(to_last, (x, *parameters, residual))
    chain = Chain(x.shape, inverse(order), accumulator_type(x.dtype))
    chain.append_post_ops(post_ops)
    y, total = normalize(
        x,
        scale,
        bias,
        centred=centred,
        axes=len(axes),
        epsilon=checked_epsilon(epsilon),
        residual=residual,
        out_dtype=arguments.dtype(
            "out_dtype", x.dtype if out_dtype is None else out_dtype, FLOAT_TYPES
        ),
        recognised=False,
        chain=chain,
    )
    y = y.transpose(inverse(order))
    return y if residual is None else (y, total.transpose(inverse(order)))


def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-5,
    axis: int | Sequence[int] = -1,
    residual: ArrayLike | None = None,
    post_ops: PostOps = (),
    out_dtype: DTypeLike | None = None,
) -> Any:
    """`(x - mean) / sqrt(variance + epsilon) * scale + bias` along `axis`, then `post_ops`.

    `axis` is one axis or several. `scale` and `bias` have the sizes of those axes, or broadcast to
    `x`. The result has the type `out_dtype`, or else that of `x`. With a `residual` of the shape
    and type of `x`, it normalises `x + residual`, and returns the result and that sum.
    """
    return _norm(x, scale, bias, epsilon, axis, residual, post_ops, out_dtype, centred=True)


def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-5,
    axis: int | Sequence[int] = -1,
    residual: ArrayLike | None = None,
    post_ops: PostOps = (),
    out_dtype: DTypeLike | None = None,
) -> Any:
    """`x / sqrt(mean(x * x) + epsilon) * scale + bias`. The arguments are those of `layer_norm`."""
    return _norm(x, scale, bias, epsilon, axis, residual, post_ops, out_dtype, centred=False)
