"""The pass that gives max- and min-pools a gradient in elementwise operations.

    before:  select_and_scatter_add(dy, x)
    after:   winner = the tap that each window selects;  sum(where(winner == tap, dy, 0))

XLA turns lax's gradient, `select_and_scatter_add`, into a scatter: a serial one on a CPU, and one
with atomics on a GPU. Here each window records which of its taps won, and each input element
gathers from the windows that hold it.
A pool that has not been differentiated yet gets a derivative rule that does the same.
"""

from __future__ import annotations

import bisect
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jax_xpu_dnn import compat
from jax_xpu_dnn.core.types import Shape, accumulator_type
from jax_xpu_dnn.transform.context import Context
from jax_xpu_dnn.transform.graph.graph import Graph, Replacement, aval, rebuild

_PRIMITIVES = ("reduce_window_max", "reduce_window_min", "select_and_scatter_add")

# The program grows with the window.
_MAX_TAPS = 49

# XLA's vectors run along the last axis. This many channels fill them.
_MANY_CHANNELS = 16


@dataclasses.dataclass(frozen=True)
class _Pool:
    """Each field but `largest` has an entry for every axis of the input."""

    largest: bool
    window: Shape
    stride: Shape
    padding: tuple[tuple[int, int], ...]

    @property
    def axes(self) -> list[int]:
        """Those that the pool does not leave as they are."""
        per_axis = zip(self.window, self.stride, self.padding, strict=True)
        return [axis for axis, entry in enumerate(per_axis) if entry != (1, 1, (0, 0))]

    def padded(self, shape: Shape) -> Shape:
        return tuple(n + low + high for n, (low, high) in zip(shape, self.padding, strict=True))

    def windows(self, shape: Shape) -> Shape:
        """How many there are along each axis."""
        per_axis = zip(self.padded(shape), self.window, self.stride, strict=True)
        return tuple((n - size) // step + 1 for n, size, step in per_axis)

    def reads(self, shape: Shape) -> float:
        """How often the windows read each element of the padded input, on average."""
        windows, padded = self.windows(shape), self.padded(shape)
        return math.prod(windows[i] * self.window[i] / padded[i] for i in self.axes)

    @property
    def shifts(self) -> list[int]:
        """Along each pooled axis, the most windows that an element can be in."""
        return [-(-self.window[i] // self.stride[i]) for i in self.axes]

    def channels(self, shape: Shape) -> int:
        """The number of elements after the last pooled axis."""
        return math.prod(shape[max(self.axes, default=-1) + 1 :])

    def taps(self, x: jax.Array) -> Iterator[jax.Array]:
        """For each tap, in row-major order, its value in every window."""
        never_chosen = np.array(-np.inf if self.largest else np.inf, x.dtype)
        # XLA would store one padded copy of x, but fuses a pad that each tap has to itself.
        counts = self.windows(x.shape)
        for tap in itertools.product(*map(range, self.window)):
            starts, limits, pads = [0] * x.ndim, list(x.shape), [(0, 0, 0)] * x.ndim
            for i in self.axes:
                first, step = tap[i] - self.padding[i][0], self.stride[i]
                positions = range(first, first + counts[i] * step, step)
                before, end = (bisect.bisect_left(positions, edge) for edge in (0, x.shape[i]))
                inside = positions[before:end]
                starts[i], limits[i] = (inside[0], inside[-1] + 1) if inside else (0, 0)
                pads[i] = (before, counts[i] - end, 0)
            yield lax.pad(lax.slice(x, starts, limits, self.stride), never_chosen, pads)


def _widened(x: jax.Array) -> jax.Array:
    """XLA has no 16-bit arithmetic, and would round again after every selection."""
    return x.astype(accumulator_type(x.dtype))


def _winners(pool: _Pool, x: jax.Array) -> jax.Array:
    """The tap that lax selects in each window: the first of equals, by the same comparisons."""
    taps = pool.taps(_widened(lax.stop_gradient(x)))
    best = next(taps)
    winner = jnp.zeros_like(best, np.int8)
    for index, tap in enumerate(taps, 1):
        stays = best >= tap if pool.largest else best <= tap
        best, winner = jnp.where(stays, best, tap), jnp.where(stays, winner, np.int8(index))
    return winner


def _scatter(pool: _Pool, shape: Shape, winners: jax.Array, dy: jax.Array) -> jax.Array:
    """Sends each window's `dy` to its winner, in an input of this shape.

    Each pooled axis of the padded input is split into blocks of one stride. Position `p` of block
    `b` is tap `p + shift * stride` of window `b - shift`, for the few shifts that a window spans.
    """
    pooled = pool.axes
    blocks = {i: -(-(shape[i] + pool.padding[i][0]) // pool.stride[i]) for i in pooled}
    position_axes = [axis + 1 + index for index, axis in enumerate(pooled)]
    rank = len(shape) + len(pooled)
    # Padded once for all shifts: XLA then stores the winners, and reads them without a branch.
    pads = [(0, 0, 0)] * len(shape)
    for axis, count in zip(pooled, pool.shifts, strict=True):
        pads[axis] = (count - 1, blocks[axis] - dy.shape[axis], 0)
    sources = [lax.pad(x, np.zeros((), x.dtype), pads) for x in (winners, _widened(dy))]
    terms = []
    for shifts in itertools.product(*map(range, pool.shifts)):
        won, share = sources
        tap, in_window = jnp.zeros((1,) * rank, np.int32), jnp.ones((1,) * rank, bool)
        for axis, position_axis, shift in zip(pooled, position_axes, shifts, strict=True):
            first = pads[axis][0] - shift
            won, share = (
                lax.slice_in_dim(x, first, first + blocks[axis], axis=axis) for x in (won, share)
            )
            sizes = [pool.stride[axis] if i == position_axis else 1 for i in range(rank)]
            offset = (
                lax.broadcasted_iota(np.int32, sizes, position_axis) + shift * pool.stride[axis]
            )
            tap = tap * pool.window[axis] + offset
            in_window &= offset < pool.window[axis]
        won, share = (lax.expand_dims(x, position_axes) for x in (won, share))
        terms.append(jnp.where(won == jnp.where(in_window, tap, -1).astype(np.int8), share, 0))
    padded = [blocks[i] * pool.stride[i] if i in blocks else n for i, n in enumerate(shape)]
    sharding = jax.typeof(dy).sharding if compat.is_partitioned(jax.typeof(dy)) else None
    dx = lax.reshape(
        functools.reduce(jnp.add, terms).astype(dy.dtype), padded, out_sharding=sharding
    )
    start = [low for low, _ in pool.padding]
    return lax.slice(dx, start, [low + size for low, size in zip(start, shape, strict=True)])


def _likely_shape(x: Any) -> Shape:
    """A symbolic size counts as a large one."""
    return tuple(1 << 10 if jax.export.is_symbolic_dim(n) else n for n in x.shape)


def _taps_are_faster(pool: _Pool, shape: Shape) -> bool:
    """Whether slices beat lax's forward pass, which is slow where it nests several short loops."""
    overlaps = pool.reads(shape) >= 2
    if pool.padded(shape) != shape:  # Only many channels repay the tests for padding.
        return len(pool.axes) > 1 and overlaps and pool.channels(shape) >= _MANY_CHANNELS
    return len(pool.axes) > 1 and (overlaps or max(pool.window) == 2)


def _gathering_is_faster(pool: _Pool, shape: Shape) -> bool:
    """Whether `_scatter` beats lax's gradient, which takes one serial step for each window."""
    taps, shifts, channels = math.prod(pool.window), math.prod(pool.shifts), pool.channels(shape)
    # Each element looks at every window that could hold it, even where the input has few.
    if taps > _MAX_TAPS or shifts > 4 * pool.reads(shape):
        return False
    if shifts > 1 or (taps <= 16 and math.prod(shape) <= 1 << 10):
        return True
    # Without overlap XLA does not store the winners, and finds one again for each of its taps.
    if channels >= _MANY_CHANNELS:
        return taps <= 25
    # With padding or a remainder, a loop along the pixels has branches and is not vectorised.
    is_tiled = pool.padded(shape) == shape and not any(shape[i] % pool.stride[i] for i in pool.axes)
    is_short = taps <= (9 if len(pool.axes) > 1 else 2) and max(pool.window) <= 4
    return channels == 1 and is_tiled and is_short


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _extreme(pool: _Pool, x: jax.Array) -> jax.Array:
    select, start = (lax.max, -np.inf) if pool.largest else (lax.min, np.inf)
    if _taps_are_faster(pool, _likely_shape(x)):
        return functools.reduce(select, pool.taps(_widened(x))).astype(x.dtype)
    result: jax.Array = lax.reduce_window(x, start, select, pool.window, pool.stride, pool.padding)
    return result


@_extreme.defjvp
def _extreme_jvp(
    pool: _Pool, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (x,), (dx,) = primals, tangents
    y = _extreme(pool, x)
    # Written as a transpose, so that reverse mode transposes it back into `_scatter`.
    scatter = functools.partial(_scatter, pool, x.shape, _winners(pool, x))
    return y, jax.linear_transpose(scatter, y)(dx)[0]


def _gradient(pool: _Pool, dy: jax.Array, x: jax.Array) -> jax.Array:
    return _scatter(pool, x.shape, _winners(pool, x), dy)


def _pool_of(eqn: JaxprEqn) -> _Pool | None:
    """The geometry of `eqn`, if it is a pool or a pool's gradient that is better done here."""
    name, params = compat.known_name(eqn), eqn.params
    if name not in _PRIMITIVES:
        return None
    is_gradient = name == "select_and_scatter_add"
    pool = _Pool(
        params["select_prim"] is lax.ge_p if is_gradient else name == "reduce_window_max",
        tuple(params["window_dimensions"]),
        tuple(params["window_strides"]),
        tuple((low, high) for low, high in params["padding"]),
    )
    x = aval(eqn.invars[-1])
    dilations = (*params.get("base_dilation", ()), *params.get("window_dilation", ()))
    numbers = [n for i in pool.axes for n in (x.shape[i], pool.window[i], *pool.padding[i])]
    if (
        any(jax.export.is_symbolic_dim(n) or n < 0 for n in numbers)
        or any(step != 1 for step in dilations)
        or x.dtype.itemsize < 2  # Some 8-bit floats have no infinity to pad with.
        or not jnp.issubdtype(x.dtype, jnp.floating)
        or any(x.sharding.spec[axis] is not None for axis in pool.axes)
        or any(
            0 in aval(atom).shape or aval(atom).weak_type for atom in (*eqn.invars, *eqn.outvars)
        )
    ):
        return None
    return pool if _gathering_is_faster(pool, _likely_shape(x)) else None


def replace(graph: Graph, context: Context) -> Graph:
    if context.platform not in ("cpu", "cuda"):
        return graph
    replacements = []
    for eqn in graph.eqns:
        if pool := _pool_of(eqn):
            function = _gradient if eqn.primitive.name == "select_and_scatter_add" else _extreme
            replacements.append(Replacement(eqn, functools.partial(function, pool), eqn.invars))
    return rebuild(graph, replacements)
