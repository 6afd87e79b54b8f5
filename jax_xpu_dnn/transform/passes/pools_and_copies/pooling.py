"""The pass that gives max- and min-pools a gradient in elementwise operations.

    before:  select_and_scatter_add(dy, x)
    after:   winner = the tap that each window selects;  sum(where(winner == tap, dy, 0))

XLA turns lax's gradient, `select_and_scatter_add`, into a scatter: a serial one on a CPU, and one
with atomics on a GPU. Here each window records which of its taps won, and each input element
gathers from the windows that hold it.
A pool that has not been differentiated yet gets a derivative rule that does the same. On a CPU,
large forward passes go to our kernel.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jax_xpu_dnn import compat, primitives
from jax_xpu_dnn.backends import selection
from jax_xpu_dnn.core.call import Call
from jax_xpu_dnn.core.storing import stored
from jax_xpu_dnn.core.types import Shape
from jax_xpu_dnn.operations.pool import MANY_CHANNELS, Pool, likely_shape, widened
from jax_xpu_dnn.transform.context import Context
from jax_xpu_dnn.transform.graph.graph import Graph, Replacement, aval, rebuild

_PRIMITIVES = ("reduce_window_max", "reduce_window_min", "select_and_scatter_add")

# The program grows with the window.
_MAX_TAPS = 49


def _winners(pool: Pool, x: jax.Array) -> jax.Array:
    """The tap that lax selects in each window: the first of equals, by the same comparisons."""
    taps = pool.taps(widened(lax.stop_gradient(x)))
    best = next(taps)
    winner = jnp.zeros_like(best, np.int8)
    for index, tap in enumerate(taps, 1):
        stays = best >= tap if pool.largest else best <= tap
        best, winner = jnp.where(stays, best, tap), jnp.where(stays, winner, np.int8(index))
    # Windows that overlap are read by several copies of this code, each with the operations that
    # made x. Copies that round differently would disagree on a tie, and lose its gradient.
    return stored(winner) if math.prod(pool.shifts) > 1 else winner


def _scatter(pool: Pool, shape: Shape, winners: jax.Array, dy: jax.Array) -> jax.Array:
    """Sends each window's `dy` to its winner, in an input of this shape.

    Each pooled axis of the padded input is split into blocks of one stride. Position `p` of block
    `b` is tap `p + shift * stride` of window `b - shift`, for the few shifts that a window spans.
    """
    pooled = pool.axes
    blocks = {i: -(-(shape[i] + pool.padding[i][0]) // pool.stride[i]) for i in pooled}
    position_axes = [axis + 1 + index for index, axis in enumerate(pooled)]
    rank = len(shape) + len(pooled)
    # Padded once for all shifts, so that XLA reads them without a branch.
    pads = [(0, 0, 0)] * len(shape)
    for axis, count in zip(pooled, pool.shifts, strict=True):
        pads[axis] = (count - 1, blocks[axis] - dy.shape[axis], 0)
    sources = [lax.pad(x, np.zeros((), x.dtype), pads) for x in (winners, widened(dy))]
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


def _gathering_is_faster(pool: Pool, shape: Shape) -> bool:
    """Whether `_scatter` beats lax's gradient, which takes one serial step for each window."""
    taps, shifts, channels = math.prod(pool.window), math.prod(pool.shifts), pool.channels(shape)
    # Each element looks at every window that could hold it, even where the input has few.
    if taps > _MAX_TAPS or shifts > 4 * pool.reads(shape):
        return False
    if shifts > 1 or (taps <= 16 and math.prod(shape) <= 1 << 10):
        return True
    # Without overlap XLA does not store the winners, and finds one again for each of its taps.
    if channels >= MANY_CHANNELS:
        return taps <= 25
    # With padding or a remainder, a loop along the pixels has branches and is not vectorised.
    is_tiled = pool.padded(shape) == shape and not any(shape[i] % pool.stride[i] for i in pool.axes)
    is_short = taps <= (9 if len(pool.axes) > 1 else 2) and max(pool.window) <= 4
    return channels == 1 and is_tiled and is_short


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _extreme(pool: Pool, call: Call | None, x: jax.Array) -> jax.Array:
    return pool.in_lax(x) if call is None else primitives.bind(call, x)


@_extreme.defjvp
def _extreme_jvp(
    pool: Pool, call: Call | None, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (x,), (dx,) = primals, tangents
    y = _extreme(pool, call, x)
    # Written as a transpose, so that reverse mode transposes it back into `_scatter`.
    scatter = functools.partial(_scatter, pool, x.shape, _winners(pool, x))
    return y, jax.linear_transpose(scatter, y)(dx)[0]


def _gradient(pool: Pool, dy: jax.Array, x: jax.Array) -> jax.Array:
    return _scatter(pool, x.shape, _winners(pool, x), dy)


def _pool_of(eqn: JaxprEqn) -> Pool | None:
    """The geometry of `eqn`, if it is a pool or a pool's gradient that is better done here."""
    name, params = compat.known_name(eqn), eqn.params
    if name not in _PRIMITIVES:
        return None
    is_gradient = name == "select_and_scatter_add"
    pool = Pool(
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
    return pool if _gathering_is_faster(pool, likely_shape(x)) else None


def _kernel_call(pool: Pool, x: Any, context: Context) -> Call | None:
    """None unless our kernel is expected to run the forward pass."""
    if not context.runs_on_cpu_kernels or compat.is_partitioned(x):
        return None
    call, types = Call(pool, x.dtype, context.backend, recognised=True).join((x,))
    return call if selection.select(call, types, selection.Target("cpu")).kernels else None


def _replacement(eqn: JaxprEqn, pool: Pool, context: Context) -> Replacement:
    if eqn.primitive.name == "select_and_scatter_add":
        return Replacement(eqn, functools.partial(_gradient, pool), eqn.invars)
    call = _kernel_call(pool, aval(eqn.invars[0]), context)
    return Replacement(eqn, functools.partial(_extreme, pool, call), eqn.invars)


def replace(graph: Graph, context: Context) -> Graph:
    if context.platform not in ("cpu", "cuda"):
        return graph
    pools = ((eqn, _pool_of(eqn)) for eqn in graph.eqns)
    return rebuild(graph, [_replacement(eqn, pool, context) for eqn, pool in pools if pool])
