"""Follows axes through a set of equations, so that broadcasts and moves can be seen through.

In `x - x.mean(1)[:, None]` and in `x - x.mean(1)[None, :]` the same operations meet, but only the
first subtracts from each row its own mean. Axes that the equations pair with each other form one
*dimension*. In the second spelling both axes of x fall into the same one, which gives it away.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from jax.extend.core import JaxprEqn, Var

from jax_xpu_dnn import compat
from jax_xpu_dnn.transform.graph import axes
from jax_xpu_dnn.transform.graph.graph import Atom, Graph, aval, variables

_Axis = tuple[Var, int]

# For each axis of an array, the number of its dimension, or None if its size is 1.
Dimensions = tuple[int | None, ...]


def _paired_axes(graph: Graph, eqn: JaxprEqn) -> Iterator[tuple[_Axis, _Axis]]:
    """Each axis of an operand, with the axis of the result that it becomes."""
    for operand in variables(eqn.invars):
        shape = aval(operand).shape
        if eqn.primitive.name in compat.REDUCTIONS:
            move = axes.dropping(eqn.params["axes"], len(shape))
        elif (copy := axes.of_copy(eqn)) is not None:
            move = copy
        else:
            move = axes.identity(len(shape))
        for index, axis in enumerate(move):
            if axis is not None and shape[axis] != 1 and graph.scalar(operand) is None:
                yield (operand, axis), (eqn.outvars[0], index)


def of_values(graph: Graph, eqns: Sequence[JaxprEqn], result: Var) -> dict[Atom, Dimensions] | None:
    """The dimensions of all operands and results, unless an array has two axes in one.

    Each dimension of `result` has the number of its axis there. Others have larger numbers.
    """
    parents: dict[_Axis, _Axis] = {}

    def root(axis: _Axis) -> _Axis:
        while axis in parents:
            axis = parents[axis]
        return axis

    for eqn in reversed(eqns):
        for pair in _paired_axes(graph, eqn):
            before, after = map(root, pair)
            if before != after:
                parents[before] = after

    rank = aval(result).ndim
    numbers = {root((result, axis)): axis for axis in range(rank)}

    def number(var: Var, axis: int) -> int:
        return numbers.setdefault(root((var, axis)), rank + len(numbers))

    found: dict[Atom, Dimensions] = {}
    for var in (var for eqn in eqns for var in variables((*eqn.invars, *eqn.outvars))):
        sizes = enumerate(aval(var).shape)
        found[var] = tuple(None if size == 1 else number(var, axis) for axis, size in sizes)
        long_axes = [each for each in found[var] if each is not None]
        if len(set(long_axes)) < len(long_axes):
            return None
    return found
