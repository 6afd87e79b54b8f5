"""Runs a graph with its transposes put off, so that convolutions' results stay channels-last.

XLA cancels the transposes between two adjacent convolutions, but not across a normalization or a
residual. Here a value is a view of an array. Operations that work in any order of axes run on the
array itself, and the transpose happens only when something needs it.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, Var

from jax_xpu_dnn import compat, primitives
from jax_xpu_dnn.core.call import Call
from jax_xpu_dnn.transform.graph import axes
from jax_xpu_dnn.transform.graph.graph import ELEMENTWISE, REDUCTIONS, Atom, Graph, aval
from jax_xpu_dnn.transform.passes import normalization
from jax_xpu_dnn.transform.passes.contractions import call_of
from jax_xpu_dnn.transform.patterns import activations

# Applies an equation to arrays, and returns its results.
Bind = Callable[[JaxprEqn, Sequence[Any]], Sequence[Any]]

# The parameter that names the axis along which a primitive works.
_ONE_AXIS = {"concatenate": "dimension", "split": "axis"}

# The parameters that have an entry for each axis, and the entry that leaves an axis of size 1 be.
_WINDOW = {
    "window_dimensions": 1,
    "window_strides": 1,
    "padding": (0, 0),
    "base_dilation": 1,
    "window_dilation": 1,
}
_PER_AXIS: dict[str, dict[str, Any]] = {
    "reduce_window_sum": _WINDOW,
    "reduce_window_max": _WINDOW,
    "reduce_window_min": _WINDOW,
    "select_and_scatter_add": _WINDOW,
    "select_and_gather_add": _WINDOW,
    "pad": {"padding_config": (0, 0, 0)},
    "slice": {"start_indices": 0, "limit_indices": 1, "strides": 1},
}


@dataclasses.dataclass(frozen=True)
class _View:
    """The value `axes.apply(array, move)`, or, without a move, anything else just as it is."""

    array: Any
    move: axes.Move | None = None
    leads: bool = False  # The array is in a convolution's layout, which its users should adopt.

    @functools.cached_property
    def value(self) -> Any:
        return self.array if self.move is None else axes.apply(self.array, self.move)

    @property
    def rank(self) -> int:
        """Of the array, which may differ from that of the value."""
        return len(jax.typeof(self.array).shape)

    @property
    def axes_in_array(self) -> axes.Move:
        return axes.identity(self.rank) if self.move is None else self.move

    @property
    def to_array(self) -> axes.Move:
        """The move from the value's axes to the array's."""
        return axes.invert(self.axes_in_array, self.rank)

    def moved(self, move: axes.Move) -> _View:
        return _View(self.array, axes.compose(self.axes_in_array, move), self.leads)

    def laid_out_as(self, leader: _View) -> Any:
        """A scalar stays one."""
        return self.moved(leader.to_array).value if self.axes_in_array else self.value


def _permuted_params(eqn: JaxprEqn, leader: _View) -> dict[str, Any] | None:
    """The parameters that do to the leader's array what `eqn` does to its value, if any do."""
    name, params, move = eqn.primitive.name, dict(eqn.params), leader.axes_in_array
    if name in ELEMENTWISE:
        return params if params.get("sharding") is None else None
    if name in _ONE_AXIS:
        axis = move[params[_ONE_AXIS[name]]]
        return None if axis is None else params | {_ONE_AXIS[name]: axis}
    if name not in _PER_AXIS:
        return None
    # Among equal values a pool picks the first, so its window's axes must keep their order.
    sizes = params.get("window_dimensions", ())
    window = [axis for axis, n in zip(move, sizes, strict=False) if n > 1 and axis is not None]
    if window != sorted(window):
        return None
    for key, neutral in _PER_AXIS[name].items():
        if (entries := params.get(key)) is not None:
            if any(entries[index] != neutral for index, axis in enumerate(move) if axis is None):
                return None
            params[key] = tuple(neutral if i is None else entries[i] for i in leader.to_array)
    return params


def _reduce(eqn: JaxprEqn, view: _View, bind: Bind) -> _View:
    move = view.axes_in_array
    reduced = sorted(axis for index in eqn.params["axes"] if (axis := move[index]) is not None)
    params = eqn.params | {"axes": tuple(reduced)}
    if "out_sharding" in params:
        params["out_sharding"] = None
    (array,) = bind(eqn.replace(params=params), [view.array])
    remaining = axes.invert(axes.dropping(reduced, view.rank), view.rank)
    kept = axes.compose(move, axes.dropping(eqn.params["axes"], len(move)))
    return _View(array, axes.compose(remaining, kept), leads=True)


def _carried(eqn: JaxprEqn, views: Sequence[_View], bind: Bind) -> list[_View] | None:
    """The results of `eqn` in the layout of one of its operands, if they can be had so."""
    leaders = [(view, atom) for view, atom in zip(views, eqn.invars, strict=True) if view.leads]
    if not leaders or not eqn.outvars or compat.unknown_parameters(eqn):
        return None
    name, result = eqn.primitive.name, aval(eqn.outvars[0])
    if name in REDUCTIONS:
        is_plain = not any(map(compat.is_partitioned, (aval(eqn.invars[0]), result)))
        return [_reduce(eqn, views[0], bind)] if is_plain else None
    function = activations.known_function(eqn)
    is_elementwise = name in ELEMENTWISE or function is not None
    for leader, atom in leaders:
        if aval(atom).ndim == 0 or (is_elementwise and aval(atom).shape != result.shape):
            continue
        params = {} if function else _permuted_params(eqn, leader)
        if params is None or not _spans(leader, eqn):
            continue
        arrays = [view.laid_out_as(leader) for view in views]
        results = [function(*arrays)] if function else bind(eqn.replace(params=params), arrays)
        return [_View(result, leader.move, leads=True) for result in results]
    return None


def _spans(leader: _View, eqn: JaxprEqn) -> bool:
    """Whether every axis that the leader's array lacks has size 1 throughout `eqn`."""
    shapes = [aval(atom).shape for atom in (*eqn.invars, *eqn.outvars) if aval(atom).ndim]
    missing = [index for index, axis in enumerate(leader.axes_in_array) if axis is None]
    return all(shape[index] == 1 for shape in shapes for index in missing)


def _in_place(call: Call, views: Sequence[_View]) -> _View | None:
    """The call on its factors' arrays as they lie, if it can read them in any order of axes."""
    problem, factors = call.problem, []
    for side, view in enumerate(views[:2]):
        is_transpose = None not in view.axes_in_array and None not in view.to_array
        order = view.to_array if is_transpose else axes.identity(len(view.axes_in_array))
        relabelled = problem.with_axes(side, tuple(axis for axis in order if axis is not None))
        if relabelled is None:
            return None
        problem = relabelled
        factors.append(view.array if is_transpose else view.value)
    call = dataclasses.replace(call, problem=problem)
    return _View(primitives.bind(call, *factors, *(view.value for view in views[2:])))


def _casts_a_factor(graph: Graph, eqn: JaxprEqn) -> bool:
    """Whether this is a cast whose result only our own calls use."""
    is_cast = compat.known_name(eqn) == "convert_element_type" and eqn.params["sharding"] is None
    return is_cast and all(user and call_of(user) for user in graph.users(eqn.outvars[0]))


def _apply(graph: Graph, eqn: JaxprEqn, views: Sequence[_View], bind: Bind) -> list[_View]:
    if (move := axes.of(eqn)) is not None:
        return [views[0].moved(move)]
    if _casts_a_factor(graph, eqn):
        # A transpose before a cast stays put off, so that a matmul can still read through it.
        return [dataclasses.replace(views[0], array=bind(eqn, [views[0].array])[0])]
    call = call_of(eqn)
    normalizes = call is not None and normalization.made(eqn)
    is_plain = call and not (call.zero_points or call.keep_accumulator or normalizes)
    if call and is_plain and (result := _in_place(call, views)):
        return [result]
    if (carried := _carried(eqn, views, bind)) is not None:
        return carried
    # A weight gradient does not lead: an optimizer's state would be transposed there and back.
    leads = normalizes or (call is not None and call.problem.gives_images)
    return [_View(result, leads=leads) for result in bind(eqn, [view.value for view in views])]


def evaluate(graph: Graph, arguments: Sequence[Any], bind: Bind) -> list[Any]:
    values = graph.constants | dict(zip(graph.inputs, arguments, strict=True))
    views: dict[Var, _View] = {var: _View(value) for var, value in values.items()}

    def read(atom: Atom) -> _View:
        return _View(atom.val) if isinstance(atom, Literal) else views[atom]

    for eqn in graph.eqns:
        info = eqn.source_info
        name_stack = source_info_util.current_name_stack() + info.name_stack
        with source_info_util.user_context(info.traceback, name_stack=name_stack), eqn.ctx.manager:
            results = _apply(graph, eqn, [read(atom) for atom in eqn.invars], bind)
        views.update(zip(eqn.outvars, results, strict=True))
    return [read(atom).value for atom in graph.outputs]
