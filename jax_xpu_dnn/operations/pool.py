"""Max- and min-pools. The CPU has a kernel for the usual max-pools of images."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_xpu_dnn.core.call import Call
from jax_xpu_dnn.core.problem import Attributes, Inputs, Labels, Place, Problem
from jax_xpu_dnn.core.types import Shape, accumulator_type

# Vectors run along the last axis. This many channels fill them.
MANY_CHANNELS = 16


def widened(x: jax.Array) -> jax.Array:
    """XLA has no 16-bit arithmetic, and would round again after every selection."""
    return x.astype(accumulator_type(x.dtype))


def likely_shape(x: Any) -> Shape:
    """A symbolic size counts as a large one."""
    return tuple(1 << 10 if jax.export.is_symbolic_dim(n) else n for n in x.shape)


@dataclasses.dataclass(frozen=True)
class Pool(Problem):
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

    def _taps_are_faster(self, shape: Shape) -> bool:
        """Whether slices beat lax's own pool, which is slow where it nests several short loops."""
        overlaps = self.reads(shape) >= 2
        if self.padded(shape) != shape:  # Only many channels repay the tests for padding.
            return len(self.axes) > 1 and overlaps and self.channels(shape) >= MANY_CHANNELS
        return len(self.axes) > 1 and (overlaps or max(self.window) == 2)

    def in_lax(self, x: jax.Array) -> jax.Array:
        """The quickest form for XLA on a CPU. Bytes are pooled as floats, which hold them."""
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return self.in_lax(x.astype(np.float32)).astype(x.dtype)
        select, start = (lax.max, -np.inf) if self.largest else (lax.min, np.inf)
        if self._taps_are_faster(likely_shape(x)):
            return functools.reduce(select, self.taps(widened(x))).astype(x.dtype)
        y: jax.Array = lax.reduce_window(x, start, select, self.window, self.stride, self.padding)
        return y

    @property
    def name(self) -> str:
        return "max_pool"

    @property
    def only_saves_time(self) -> bool:
        return True

    @property
    def takes_steps(self) -> bool:
        return False

    def beyond_limits(self, inputs: Inputs) -> str | None:
        (x,), rank = inputs, len(self.window)
        if not self.largest or x.dtype not in (np.float32, jnp.bfloat16, np.uint8):
            return "its kernel takes only the maximum, of float32, bfloat16 or uint8"
        if rank < 3 or not {*self.axes} <= {rank - 3, rank - 2}:
            return "its kernel pools only the two axes before the channels"
        if any(max(self.padding[axis]) >= self.window[axis] for axis in self.axes):
            return "its kernel takes no window that lies in the padding"
        return None

    def result_types(
        self, inputs: Inputs, out_dtype: np.dtype[Any]
    ) -> list[tuple[Shape, np.dtype[Any]]]:
        return [(self.windows(inputs[0].shape), out_dtype)]

    def labels(self, inputs: Inputs) -> tuple[Sequence[Labels], Sequence[Labels]]:
        labels = [tuple(None if axis in self.axes else axis for axis in range(len(self.window)))]
        return labels, labels

    def mapped(self, axes: Sequence[int | None]) -> tuple[Problem, Sequence[Place]]:
        window, stride, padding = (1, *self.window), (1, *self.stride), ((0, 0), *self.padding)
        return Pool(self.largest, window, stride, padding), [0]

    def reference(self, call: Call, inputs: Inputs) -> list[jax.Array]:
        return [self.in_lax(inputs[0])]

    def work(self, inputs: Inputs) -> int:
        return math.prod(inputs[0].shape)

    def attributes(self, call: Call) -> Attributes:
        padding = tuple(low for low, _ in self.padding[-3:-1])
        return {"window": self.window[-3:-1], "stride": self.stride[-3:-1], "padding": padding}
