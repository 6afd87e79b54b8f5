"""What calibration has seen of each layer's operands.

A layer is known by its weights, so the observations serve the graphs for all input shapes. Those of
layers that share weights, and of the steps of a loop, are merged.
"""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_xpu_dnn import primitives
from jax_xpu_dnn.core.call import Call
from jax_xpu_dnn.freezing.calibrated import layers
from jax_xpu_dnn.freezing.calibrated.formats import Range, joined
from jax_xpu_dnn.freezing.calibrated.layers import Layer
from jax_xpu_dnn.freezing.weights import Weights
from jax_xpu_dnn.transform.context import Context
from jax_xpu_dnn.transform.graph.graph import Graph, Replacement, aval, rebuild

# With fewer values for each channel, its range says too little about other inputs.
_FEWEST_ROWS = 20_000


@dataclasses.dataclass
class Seen:
    x: Range  # For each channel.
    residual: Range | None = None
    sums: Any = 0.0  # Of x, for each channel.
    count: int = 0

    @property
    def mean(self) -> np.ndarray[Any, Any]:
        return np.asarray(self.sums / self.count, np.float32)

    def range_for(self, layer: Layer) -> Range:
        """Of x. It tells channels apart if they are x's last axis, and were seen often enough."""
        x = aval(layer.eqn.invars[0])
        are_last = layers.summed_axes(layer.call, x) == (x.ndim - 1,)
        return self.x if are_last and self.count >= _FEWEST_ROWS else self.x.whole()


def _keys(layer: Layer) -> tuple[Hashable, Hashable]:
    """What a layer is looked up by. The second key, the user's whole array, serves where
    `accelerate` cuts the weights into parts for some shapes and not for others."""
    channels = layer.sizes.groups * layer.sizes.channels
    return ("origin", layer.origin, channels), ("source", layer.source, channels)


def _finite(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(x), x, 0).astype(np.float32)


class Observations:
    def __init__(self) -> None:
        self._seen: dict[Hashable, Seen] = {}
        self._lock = threading.Lock()
        self.sources: set[int] = set()  # Of the layers that have been met.

    def of(self, layer: Layer) -> Seen | None:
        return next(filter(None, map(self._seen.get, _keys(layer))), None)

    def _record(self, keys: Sequence[Hashable], count: int, sums: Any, *ranges: Any) -> None:
        x, *residual = (Range(np.array(low), np.array(high)) for low, high in ranges)
        with self._lock:
            for seen in (self._seen.setdefault(key, Seen(x)) for key in keys):
                seen.x = joined(seen.x, x)
                if residual:
                    seen.residual = joined(seen.residual or Range(), *residual)
                seen.sums, seen.count = seen.sums + np.asarray(sums, np.float64), seen.count + count

    def _watched(
        self, keys: Sequence[Hashable], call: Call, residual: int | None, *operands: jax.Array
    ) -> Any:
        """`residual` is a position among the operands."""
        x, *others = (_finite(operands[i]) for i in (0, residual) if i is not None)
        if x.size:
            rows = tuple({*range(x.ndim)} - {*layers.summed_axes(call, x)})
            sums = x.sum(rows).ravel()
            ranges = [(x.min(rows, initial=0).ravel(), x.max(rows, initial=0).ravel())]
            ranges += [(each.min(initial=0), each.max(initial=0)) for each in others]
            record = functools.partial(self._record, keys, x.size // sums.size)
            jax.debug.callback(record, sums, *ranges)
        return primitives.bind_all(call, *operands)

    def watch(self, graph: Graph, weights: Weights, context: Context) -> Graph:
        """The pass that has each layer report its operands whenever it runs."""
        graph, found = layers.find(graph, weights, context)
        self.sources.update(layer.source for layer in found)
        replacements = []
        for layer in found:
            residual = None if layer.residual is None else 2 + layer.has_bias
            run = functools.partial(self._watched, _keys(layer), layer.call, residual)
            replacements.append(Replacement(layer.eqn, run, layer.eqn.invars))
        return rebuild(graph, replacements)
