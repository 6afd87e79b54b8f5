"""Finds the two gradients of a convolution in the plain convolutions that JAX writes for them.

Each rewriting here is an identity for every convolution that it accepts. So taking a layer for a
gradient, or the reverse, can only cost time.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jax_xpu_dnn import compat
from jax_xpu_dnn.api import fusion, lax_forms
from jax_xpu_dnn.api.geometry import inverse, permuted
from jax_xpu_dnn.core.factor import Factor
from jax_xpu_dnn.core.types import FLOAT_TYPES, Shape
from jax_xpu_dnn.operations.convolution import Convolution, Pass
from jax_xpu_dnn.transform.graph.graph import Atom, Graph, aval

# A result no longer than this on any axis may be a kernel, even one larger than its image.
_USUAL_KERNEL = 7


def _channels_last(spec: Sequence[int]) -> Shape:
    """The permutation of an array with lax's `spec` to `[first, *spatial, second]`."""
    return (spec[0], *spec[2:], spec[1])


def _contract(eqn: JaxprEqn, problem: Convolution, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    result: jax.Array = fusion.run(
        problem,
        Factor(lhs),
        Factor(rhs),
        out_dtype=aval(eqn.outvars[0]).dtype,
        precision=eqn.params["precision"],
    )
    return result


def _sizes(eqn: JaxprEqn) -> list[Shape]:
    """The spatial sizes of lhs, rhs and the result."""
    arrays = zip((*eqn.invars, *eqn.outvars), eqn.params["dimension_numbers"], strict=True)
    return [permuted(aval(atom).shape, spec[2:]) for atom, spec in arrays]


def _mirrored_padding(eqn: JaxprEqn, kernel: Shape, dilation: Shape) -> Shape:
    """The low padding, seen from the other end of a kernel."""
    per_axis = zip(kernel, dilation, eqn.params["padding"], strict=True)
    return tuple(int((size - 1) * step - low) for size, step, (low, _) in per_axis)


def _data_gradient(eqn: JaxprEqn, w_spec: Shape, dy: jax.Array, w: jax.Array) -> jax.Array:
    """`w` is the kernel before it was flipped, and `w_spec` its axes."""
    params = eqn.params
    dy_spec, _, dx_spec = params["dimension_numbers"]
    small, kernel, large = _sizes(eqn)
    stride, dilation = params["lhs_dilation"], params["rhs_dilation"]
    padding, groups = _mirrored_padding(eqn, kernel, dilation), params["feature_group_count"]
    problem = Convolution(Pass.DATA, large, kernel, small, stride, dilation, padding, groups)
    w = lax_forms.swap_channels(w.transpose(*w_spec[2:], w_spec[1], w_spec[0]), groups)
    dx = _contract(eqn, problem, dy.transpose(_channels_last(dy_spec)), w)
    return dx.transpose(inverse(_channels_last(dx_spec)))


def _weight_gradient(eqn: JaxprEqn, x: jax.Array, dy: jax.Array) -> jax.Array:
    """lax's batch axis holds the channels here, and its feature axis the batch."""
    params = eqn.params
    x_spec, dy_spec, dw_spec = params["dimension_numbers"]
    x = x.transpose(x_spec[1], *x_spec[2:], x_spec[0])
    dy = dy.transpose(dy_spec[1], *dy_spec[2:], dy_spec[0])
    x_size, dy_size, kernel = _sizes(eqn)
    examples = params["feature_group_count"]  # Above 1 under `vmap`: a gradient for each.
    if examples > 1:
        x = jnp.moveaxis(x.reshape(examples, dy.shape[0], *x.shape[1:]), 0, -2)
        x = x.reshape(dy.shape[0], *x_size, examples * x.shape[-1])
    groups, dilation = examples * params["batch_group_count"], params["window_strides"]
    # With stride 1, x and dy can change roles, which gives `[*K, O, C]`. From that, XLA makes a
    # channels-first kernel several times faster than from `[*K, C, O]`.
    channels_first = dw_spec[1] < dw_spec[0] < min(dw_spec[2:], default=0)
    may_swap = groups == 1 and x_size == dy_size and _all_ones(params["rhs_dilation"])
    if _all_ones(params["lhs_dilation"]) and not (channels_first and may_swap):
        stride, padding = params["rhs_dilation"], tuple(int(low) for low, _ in params["padding"])
        problem = Convolution(
            Pass.WEIGHTS, x_size, kernel, dy_size, stride, dilation, padding, groups
        )
        dw = _contract(eqn, problem, x, dy)
    else:  # As in a transposed convolution, whose input has the role of dy.
        stride, padding = params["lhs_dilation"], _mirrored_padding(eqn, kernel, dilation)
        problem = Convolution(
            Pass.WEIGHTS, dy_size, kernel, x_size, stride, dilation, padding, groups
        )
        dw = lax_forms.transposed_kernel(_contract(eqn, problem, dy, x), groups)
    return dw.transpose(inverse((*dw_spec[2:], dw_spec[0], dw_spec[1])))


def _all_ones(steps: Sequence[int]) -> bool:
    return all(step == 1 for step in steps)


def _is_weight_gradient(eqn: JaxprEqn) -> bool:
    params = eqn.params
    batch_axis, feature_axis = params["dimension_numbers"].lhs_spec[:2]
    _, window, result = _sizes(eqn)
    return (
        (feature_axis < batch_axis or params["batch_group_count"] > 1)
        and (math.prod(result) <= math.prod(window) or max(result) <= _USUAL_KERNEL)
        and (_all_ones(params["lhs_dilation"]) or _all_ones(params["rhs_dilation"]))
    )


def _before_flip(graph: Graph, kernel: Atom, spec: Shape) -> tuple[Atom, Shape] | None:
    """The array, and its spec, that `kernel` is with its spatial axes reversed."""
    reversed_axes: set[int] = set()  # As indices into the spec.
    long_axes = {index for index, axis in enumerate(spec) if aval(kernel).shape[axis] != 1}
    for eqn in graph.ancestors(kernel):
        if compat.known_name(eqn) not in ("rev", "transpose"):
            break
        kernel = eqn.invars[0]
        if eqn.primitive.name == "transpose":
            spec = permuted(eqn.params["permutation"], spec)
            continue
        reversed_axes ^= set(map(spec.index, eqn.params["dimensions"]))
        if reversed_axes & long_axes == long_axes - {0, 1}:
            return kernel, spec
    return None


def recognise(
    graph: Graph, eqn: JaxprEqn
) -> tuple[Callable[..., jax.Array], Sequence[Atom]] | None:
    """A function and its operands that compute `eqn` as a backward pass, if it looks like one."""
    if eqn.primitive.name != "conv_general_dilated":
        return None
    params = eqn.params
    lhs, rhs, result = arrays = list(map(aval, (*eqn.invars, *eqn.outvars)))
    if (
        not lhs.dtype == rhs.dtype == result.dtype
        or result.dtype not in FLOAT_TYPES
        or any(0 in array.shape for array in arrays)
        or any(jax.export.is_symbolic_dim(n) for size in _sizes(eqn) for n in size)
    ):
        return None
    if _is_weight_gradient(eqn):
        # Merging the examples' axis into the channels has no rule for an explicit sharding.
        if params["feature_group_count"] > 1 and compat.is_partitioned(lhs):
            return None
        return functools.partial(_weight_gradient, eqn), eqn.invars
    if _all_ones(params["window_strides"]) and params["batch_group_count"] == 1:
        source = _before_flip(graph, eqn.invars[1], params["dimension_numbers"].rhs_spec)
        if source is not None:
            return functools.partial(_data_gradient, eqn, source[1]), [eqn.invars[0], source[0]]
    return None
