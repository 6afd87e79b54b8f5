"""Batch norm in training, group norm and instance norm.

Their mathematics is that of a layer norm, so they share its pattern. What tells them apart is that
the statistics span pixels, along which the scale and the bias are constant.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Var

from jax_xpu_dnn.api import channel_norms
from jax_xpu_dnn.operations import norm_activation
from jax_xpu_dnn.operations.norm_activation import NormActivation
from jax_xpu_dnn.transform.graph import axes, terms
from jax_xpu_dnn.transform.graph.graph import Atom, Graph, aval
from jax_xpu_dnn.transform.graph.matcher import Match
from jax_xpu_dnn.transform.graph.regrouping import Grouping, Regrouping, grouping, shape_of
from jax_xpu_dnn.transform.patterns import images, norms
from jax_xpu_dnn.transform.patterns.activations import Activation
from jax_xpu_dnn.transform.patterns.block import Absorbing, Block, WithOperands
from jax_xpu_dnn.transform.patterns.clips import Clip

_MEAN, _VARIANCE = 0, 1


@dataclasses.dataclass(frozen=True)
class _ChannelNorm(Absorbing):
    groups: int
    example_axes: int
    epsilon: float
    epsilon_outside: float
    out_dtype: np.dtype[Any]
    to_kernel: tuple[tuple[str, Regrouping], ...]  # Of each operand, by its name.
    result_to_kernel: Regrouping
    to_result: Regrouping
    statistics: tuple[tuple[int, Regrouping, np.dtype[Any]], ...]  # The further results.
    x_type: Any  # As the kernels read it.
    platform: str
    activation: tuple[NormActivation, ...] = ()

    @property
    def has_kernels(self) -> bool:
        return self.out_dtype in norms.KERNEL_TYPES and channel_norms.has_kernels(
            self.x_type,
            self.platform,
            groups=self.groups,
            example_axes=self.example_axes,
            out_dtype=self.out_dtype,
        )

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        # Widened before a broadcast, so that its gradient is added up before it is rounded.
        given = {
            name: regroup(x.astype(np.float32) if name in ("scale", "bias") else x)
            for (name, regroup), x in zip(self.to_kernel, arrays, strict=True)
        }
        y, *moments = channel_norms.normalize(
            given["x"],
            given.get("scale"),
            given.get("bias"),
            groups=self.groups,
            example_axes=self.example_axes,
            epsilon=self.epsilon,
            epsilon_outside=self.epsilon_outside,
            residual=given.get("residual"),
            activation=self.activation,
            out_dtype=self.out_dtype,
        )
        others = (
            regroup(moments[which]).astype(dtype) for which, regroup, dtype in self.statistics
        )
        return [self.to_result(y), *others]

    def with_residual(self) -> _ChannelNorm:
        operands = (*self.to_kernel, ("residual", self.result_to_kernel))
        return dataclasses.replace(self, to_kernel=operands)

    def with_activation(self, activation: Activation | Clip) -> _ChannelNorm | None:
        if isinstance(activation, Clip):
            fused = NormActivation("clip", *activation)
        elif activation.name in norm_activation.NAMES:
            fused = NormActivation(activation.name, activation.alpha or 0.0)
        else:
            return None
        return dataclasses.replace(self, activation=(fused,))

    def rounded_to(self, dtype: np.dtype[Any]) -> _ChannelNorm | None:
        rounded = dataclasses.replace(self, out_dtype=dtype)
        return rounded if rounded.has_kernels else None


def _reduced(match: Match) -> set[int]:
    return set(itertools.chain(*match.reduced.values()))


def _channels(graph: Graph, match: Match) -> tuple[int, ...]:
    """The dimensions that the kernels should have last. Any choice gives the same values."""
    reduced = _reduced(match)
    x, result = grouping(match.layout("x")), grouping(match.layouts[match.result])
    for array, held in (match.arrays["x"], x), (match.result, result):
        if (axis := images.channel_axis(graph, aval(array).shape)) is not None:
            return held[axis]
    for dimensions in (*reversed(x), *reversed(result)):
        if dimensions and dimensions[0] not in reduced and dimensions[-1] in reduced:
            return dimensions  # An axis that is split into groups.
    # Without a reduced dimension before them, the others are the rows of a layer norm.
    later = itertools.dropwhile(lambda each: each not in reduced, itertools.chain(*x))
    runs = itertools.groupby(later, reduced.__contains__)
    return [(), *(tuple(run) for is_reduced, run in runs if not is_reduced)][-1]


def _source(graph: Graph, operand: terms.Operand) -> terms.Operand:
    *_, (source, _) = terms.origins(graph, operand, through_rounding=True, through_reshapes=True)
    return source


def _is_mean_of(graph: Graph, value: terms.Operand, x: terms.Operand) -> bool:
    term, _ = terms.read(graph, value, through_reshapes=True)
    if not isinstance(term, terms.Term) or term.name != "mean":
        return False
    return _source(graph, term.operands[0]) is x or _is_mean_of(graph, term.operands[0], x)


def _statistics(graph: Graph, match: Match) -> Iterator[tuple[Var, int]]:
    """Where a match computes its mean and its variance. `jnp.var` has a second mean of its own."""
    x, variance = _source(graph, match.arrays["x"]), match.results[2]
    for value in (eqn.outvars[0] for eqn in match.eqns):
        is_copy = _source(graph, value) is not value
        if is_copy or not _reduced(match).isdisjoint(match.layouts[value].dimensions):
            continue
        if variance is not None and value is _source(graph, variance):
            yield value, _VARIANCE
        elif _is_mean_of(graph, value, x):
            yield value, _MEAN


def _is_split_off(graph: Graph, x: Atom) -> bool:
    """Whether x comes from a reshape that splits axes. Another match starts from before that."""
    *_, (_, copies) = terms.origins(graph, x, through_rounding=False, through_reshapes=True)
    eqn = next((eqn for eqn in copies if axes.regroups_from(eqn) is not None), None)
    return eqn is not None and aval(eqn.outvars[0]).ndim > aval(eqn.invars[0]).ndim


class _Axes(NamedTuple):
    """Those of x, as the kernels read it."""

    examples: Grouping
    pixels: Grouping
    channels: tuple[int, ...]
    groups: tuple[int, ...]  # The first dimensions of the channels.

    @property
    def of_x(self) -> Grouping:
        return *self.examples, *self.pixels, self.channels

    def of_parameter(self, held: Grouping) -> Grouping | None:
        spanned = set(itertools.chain(*held))
        if not spanned.isdisjoint(itertools.chain(*self.pixels)):
            return None
        return *(() if spanned.isdisjoint(axis) else axis for axis in self.examples), self.channels


def _axes(graph: Graph, match: Match) -> _Axes | None:
    reduced, channels = _reduced(match), _channels(graph, match)
    groups = tuple(each for each in channels if each not in reduced)
    examples, pixels = [], []
    for axis in grouping(match.layout("x")):
        others = [each for each in axis if each not in channels]
        if kept := tuple(each for each in others if each not in reduced):
            examples.append(kept)
        # An axis of size 1 stays, so that a channels-last x is read as it is.
        if (summed := tuple(each for each in others if each in reduced)) or not axis:
            pixels.append(summed)
    if not channels or not any(pixels) or channels[: len(groups)] != groups:
        return None
    if channels != groups and _is_split_off(graph, match.arrays["x"]):
        return None
    return _Axes(tuple(examples), tuple(pixels), channels, groups)


def _kernel_type(match: Match, kernel: _Axes) -> Any:
    """That of x as the kernels read it, or None if its reshape would cross a sharded axis."""
    x, held = aval(match.arrays["x"]), grouping(match.layout("x"))
    mesh_axes = {axis: each for axis, each in zip(held, x.sharding.spec, strict=True) if each}
    if not mesh_axes.keys() <= set(filter(None, kernel.of_x)):
        return None
    sharding = x.sharding.update(spec=jax.P(*map(mesh_axes.get, kernel.of_x)))
    return x.update(shape=shape_of(kernel.of_x, match.shape), sharding=sharding)


def _replacement(graph: Graph, match: Match, platform: str) -> WithOperands | None:
    if not norms.suits_kernels(match, platform) or (kernel := _axes(graph, match)) is None:
        return None
    between = functools.partial(Regrouping.between, sizes=match.shape)
    to_kernel = []
    for name in match.arrays:
        held = grouping(match.layout(name))
        if (wanted := kernel.of_x if name == "x" else kernel.of_parameter(held)) is None:
            return None
        to_kernel.append((name, between(held, wanted)))
    (groups,), example_axes = shape_of((kernel.groups,), match.shape), len(kernel.examples)
    if (x := _kernel_type(match, kernel)) is None:
        return None
    result, moments = grouping(match.layouts[match.result]), (*kernel.examples, kernel.groups)
    statistics = dict(_statistics(graph, match))
    function = _ChannelNorm(
        groups,
        example_axes,
        match.scalars["epsilon"],
        match.scalars["epsilon_outside"],
        aval(match.result).dtype,
        tuple(to_kernel),
        between(result, kernel.of_x),
        between(kernel.of_x, result),
        tuple(
            (which, between(moments, grouping(match.layouts[value])), aval(value).dtype)
            for value, which in statistics.items()
        ),
        x,
        platform,
    )
    if not function.has_kernels:
        return None
    return WithOperands(function, [*match.arrays.values()], [*statistics])


BLOCKS = [Block(pattern, _replacement) for pattern in (norms.CENTRED, norms.CENTRED_IN_TWO_STEPS)]
