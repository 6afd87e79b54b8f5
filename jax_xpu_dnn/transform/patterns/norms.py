"""Layer norm and RMS norm, in the spellings of the libraries and of hand-written code."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_xpu_dnn import compat
from jax_xpu_dnn.api import norms
from jax_xpu_dnn.core.permutations import inverse
from jax_xpu_dnn.transform.graph import axes
from jax_xpu_dnn.transform.graph.graph import Graph, aval
from jax_xpu_dnn.transform.graph.matcher import Match
from jax_xpu_dnn.transform.graph.pattern import SCALAR, Pattern, either
from jax_xpu_dnn.transform.patterns import images
from jax_xpu_dnn.transform.patterns.block import Block

Array = jax.Array

KERNEL_TYPES = {np.dtype(dtype) for dtype in (jnp.float32, jnp.bfloat16, jnp.float16)}


def _mean(x: Array) -> Array:
    return x.mean(-1, keepdims=True)


def _deviation(variance: Array, epsilon: Array, epsilon_outside: Array) -> Array:
    return jnp.sqrt(variance + epsilon) + epsilon_outside


def _scaled(x: Array, deviation: Array, scale: Array) -> Array:
    return either(
        x * (scale / deviation), x / deviation * scale, x * scale / deviation, x / deviation
    )


def _mean_of_means(x: Array) -> Array:
    return _mean(x).mean(-2, keepdims=True)


def _centred_norm(
    mean_of: Callable[[Array], Array], x: Array, scale: Array, bias: Array, **epsilons: Array
) -> tuple[Array, ...]:
    mean = mean_of(x)
    variance = either(mean_of((x - mean) ** 2), mean_of(x**2) - mean**2)
    variance = either(jnp.maximum(variance, 0), variance)
    deviation = _deviation(variance, **epsilons)
    y = _scaled(x - mean, deviation, scale)
    # As Keras has it: the statistics and the parameters make one factor and one shift.
    factor = either(scale / deviation, 1 / deviation)
    negated = either(-mean * factor, -(mean * factor))
    shift = either(bias - mean * factor, negated + bias, negated)
    folded = x * factor - mean * factor
    return either(y + bias, y, x * factor + shift, folded + bias, folded), mean, variance


def _rms_norm(x: Array, scale: Array, bias: Array, **epsilons: Array) -> tuple[Array, ...]:
    mean_square = _mean(x**2)
    y = _scaled(x, _deviation(mean_square, **epsilons), scale)
    return either(y + bias, y), mean_square


def _pattern(function: Callable[..., Any], axis_names: str = "rows features") -> Pattern:
    arrays: dict[str, Any] = dict.fromkeys(("x", "scale", "bias"), axis_names)
    return Pattern(function, reshapes=True, **arrays, epsilon=SCALAR, epsilon_outside=SCALAR)


CENTRED = _pattern(functools.partial(_centred_norm, _mean))
# As a batch norm is written for one example, with a `pmean` over the axis of a `vmap`.
CENTRED_IN_TWO_STEPS = _pattern(
    functools.partial(_centred_norm, _mean_of_means), "rows examples features"
)


def suits_kernels(match: Match, platform: str) -> bool:
    """Whether a norm has their types and epsilons, and a result for each element of x."""
    x, result = aval(match.arrays["x"]), aval(match.result)
    epsilons = match.scalars["epsilon"], match.scalars["epsilon_outside"]
    # Over several GPUs a call may go back to XLA, with one more pass than the program had.
    if platform == "cuda" and compat.automatic_devices(x) > 1:
        return False
    return (
        all(0 <= epsilon <= np.finfo(np.float32).max for epsilon in epsilons)
        and {x.dtype, result.dtype} <= KERNEL_TYPES
        and {*match.layout("x").dimensions, None} == {*match.layouts[match.result].dimensions, None}
    )


@dataclasses.dataclass(frozen=True)
class _Norm:
    centred: bool
    axis_count: int
    epsilon: float
    epsilon_outside: float
    out_dtype: np.dtype[Any]
    moves: tuple[tuple[str, axes.Move], ...]  # Of each array, to the kernel's order of axes.
    to_result: axes.Move

    def __call__(self, *arrays: Array) -> Array:
        given = {
            name: axes.apply(x, move) for (name, move), x in zip(self.moves, arrays, strict=True)
        }
        y, _ = norms.normalize(
            given["x"],
            given.get("scale"),
            given.get("bias"),
            centred=self.centred,
            axes=self.axis_count,
            epsilon=self.epsilon,
            epsilon_outside=self.epsilon_outside,
            out_dtype=self.out_dtype,
        )
        return axes.apply(y, self.to_result)


def _are_last(move: axes.Move, features: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Whether an array that `move` takes to `shape` has the features last, and in their order."""
    places = sorted((place, axis) for axis, place in enumerate(move) if place is not None)
    long_axes = tuple(axis for _, axis in places if shape[axis] != 1)
    return long_axes[-len(features) :] == features


def _replacement(graph: Graph, match: Match, platform: str, *, centred: bool) -> _Norm | None:
    x, result, features = match.arrays["x"], aval(match.result), match.reduced["features"]
    epsilons = match.scalars["epsilon"], match.scalars["epsilon_outside"]
    moves = {name: match.move(name) for name in match.arrays}
    rank, shape = result.ndim, result.shape
    rows = [axis for axis in range(rank) if shape[axis] != 1 and axis not in features]
    parameters = [move for name, move in moves.items() if name != "x"]
    if (
        not suits_kernels(match, platform)
        or not features
        or any(axes.regroups_from(eqn) is not None for eqn in match.eqns)
        # An operand with a value for each element is no parameter, but may become a fused step.
        or (rows and all(any(move[axis] is not None for move in parameters) for axis in rows))
    ):
        return None
    if not (
        _are_last(axes.identity(rank), features, shape)
        or _are_last(moves["x"], features, shape)
        or (len(features) == 1 and images.channel_axis(graph, shape) == features[0])
    ):
        return None
    order = (*(axis for axis in range(rank) if axis not in features), *features)
    moved = tuple((name, axes.compose(move, order)) for name, move in moves.items())
    rows_first = jax.ShapeDtypeStruct([shape[axis] for axis in order], aval(x).dtype)
    varying = {*features, *(axis for axis in rows for move in parameters if move[axis] is not None)}
    scale = tuple(shape[axis] if axis in varying else 1 for axis in order)
    if not norms.has_kernels(
        rows_first, platform, axes=len(features), scale=scale, out_dtype=result.dtype
    ):
        return None
    return _Norm(centred, len(features), *epsilons, result.dtype, moved, inverse(order, rank))


BLOCKS = [
    Block(CENTRED, functools.partial(_replacement, centred=True)),
    Block(_pattern(_rms_norm), functools.partial(_replacement, centred=False)),
]
