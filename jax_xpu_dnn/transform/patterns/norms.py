"""Layer norm and RMS norm, in the spellings of the libraries and of hand-written code."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_xpu_dnn import compat
from jax_xpu_dnn.api import norms
from jax_xpu_dnn.core.permutations import inverse
from jax_xpu_dnn.transform.graph import axes
from jax_xpu_dnn.transform.graph.graph import Atom, Graph, aval
from jax_xpu_dnn.transform.graph.matcher import SCALAR, Match, Pattern, either
from jax_xpu_dnn.transform.patterns.block import Block

Array = jax.Array

_KERNEL_TYPES = {np.dtype(dtype) for dtype in (jnp.float32, jnp.bfloat16, jnp.float16)}


def _mean(x: Array) -> Array:
    return x.mean(-1, keepdims=True)


def _deviation(variance: Array, epsilon: Array, epsilon_outside: Array) -> Array:
    return jnp.sqrt(variance + epsilon) + epsilon_outside


def _scaled(x: Array, deviation: Array, scale: Array) -> Array:
    return either(
        x * (scale / deviation), x / deviation * scale, x * scale / deviation, x / deviation
    )


def _layer_norm(x: Array, scale: Array, bias: Array, **epsilons: Array) -> tuple[Array, ...]:
    mean = _mean(x)
    variance = either(_mean((x - mean) ** 2), _mean(x**2) - mean**2)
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


def _are_convolved_channels(graph: Graph, x: Atom, axis: int | None) -> bool:
    """Whether this axis of x holds a convolution's channels, which our kernels write last."""
    for eqn in graph.ancestors(x):
        if axis is None:
            break
        if eqn.primitive.name == "conv_general_dilated":
            return bool(axis == eqn.params["dimension_numbers"].out_spec[1])
        if (move := axes.of(eqn)) is not None:
            axis = move[axis]
        elif compat.known_name(eqn) not in compat.ELEMENTWISE or not aval(eqn.invars[0]).ndim:
            break
    return False


def _replacement(graph: Graph, match: Match, platform: str, *, centred: bool) -> _Norm | None:
    x, result, features = match.arrays["x"], aval(match.result), match.reduced["features"]
    epsilons = match.scalars["epsilon"], match.scalars["epsilon_outside"]
    moves = {name: match.move(name) for name in match.arrays}
    rank, shape = result.ndim, result.shape
    rows = [axis for axis in range(rank) if shape[axis] != 1 and axis not in features]
    parameters = [move for name, move in moves.items() if name != "x"]
    if (
        not all(0 <= epsilon <= np.finfo(np.float32).max for epsilon in epsilons)
        or not {aval(x).dtype, result.dtype} <= _KERNEL_TYPES
        or not features
        or features[-1] >= rank
        or math.prod(aval(x).shape) != math.prod(shape)
        # An operand with a value for each element is no parameter, but may become a fused step.
        or (rows and all(any(move[axis] is not None for move in parameters) for axis in rows))
    ):
        return None
    if not (
        _are_last(axes.identity(rank), features, shape)
        or _are_last(moves["x"], features, shape)
        or (len(features) == 1 and _are_convolved_channels(graph, x, moves["x"][features[0]]))
    ):
        return None
    order = (*(axis for axis in range(rank) if axis not in features), *features)
    moved = tuple((name, axes.compose(move, order)) for name, move in moves.items())
    rows_first = jax.ShapeDtypeStruct([shape[axis] for axis in order], aval(x).dtype)
    if not norms.has_kernels(rows_first, platform, axes=len(features)):
        return None
    return _Norm(centred, len(features), *epsilons, result.dtype, moved, inverse(order, rank))


BLOCKS = [
    Block(
        Pattern(
            function,
            x="rows features",
            scale="rows features",
            bias="rows features",
            epsilon=SCALAR,
            epsilon_outside=SCALAR,
        ),
        functools.partial(_replacement, centred=centred),
    )
    for function, centred in ((_layer_norm, True), (_rms_norm, False))
]
