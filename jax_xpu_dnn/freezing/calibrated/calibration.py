"""Runs the calibration data, and gives the passes of the quantized model and its report."""

from __future__ import annotations

import dataclasses
import functools
import math
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import jax
import numpy as np

from jax_xpu_dnn import primitives
from jax_xpu_dnn.core.call import Call
from jax_xpu_dnn.core.types import Shape
from jax_xpu_dnn.freezing import preparation
from jax_xpu_dnn.freezing.calibrated import layers, rewriting, storage
from jax_xpu_dnn.freezing.calibrated.formats import Format
from jax_xpu_dnn.freezing.calibrated.layers import InIntegers
from jax_xpu_dnn.freezing.calibrated.observations import Observations
from jax_xpu_dnn.freezing.model import Model
from jax_xpu_dnn.freezing.passes import folding, packing
from jax_xpu_dnn.freezing.weights import Weights, private_copy
from jax_xpu_dnn.transform import static
from jax_xpu_dnn.transform.context import Context
from jax_xpu_dnn.transform.graph.graph import Graph, Replacement, aval, rebuild
from jax_xpu_dnn.transform.report import Table

# Freezes the model with these passes.
Freeze = Callable[[Sequence[preparation.Pass]], Callable[..., Any]]

_SECONDS_BETWEEN_UPDATES = 0.5


@dataclasses.dataclass(frozen=True)
class LayerError:
    name: str  # The path to its weights.
    shape: Shape
    error: float  # Of its sums in int8, relative to those in float, in the L2 norm.
    quantized: bool  # If not, that is the error which it would have.

    def _cells(self) -> tuple[str, ...]:
        shape = f"[{','.join(map(str, self.shape))}]"
        return self.name, shape, f"{self.error:.2%}", "int8" if self.quantized else "float"


class ErrorReport(Table[LayerError]):
    _headings = ("layer", "weights", "error in int8", "runs in")


def _with_progress(items: Iterable[Any]) -> Iterator[Any]:
    total = f" of {len(items)}" if isinstance(items, Sized) else ""
    shown, done = -math.inf, 0
    try:
        for item in items:
            if time.monotonic() > shown + _SECONDS_BETWEEN_UPDATES:
                print(f"\rCalibrating: {done}{total}", end="", file=sys.stderr, flush=True)
                shown = time.monotonic()
            yield item
            done += 1
    finally:
        if shown > -math.inf:
            print(f"\rCalibrating: {done}{total}", file=sys.stderr, flush=True)


def _names(float_layers: Any) -> list[str]:
    is_single = isinstance(float_layers, str) or not isinstance(float_layers, Iterable)
    names = [float_layers] if is_single else list(float_layers)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"float_layers must hold names as strings, not {float_layers!r}")
    return names


def _passes_around(own: preparation.Pass) -> tuple[preparation.Pass, ...]:
    return rewriting.without_derivative_rules, layers.take_all, folding.fold, own, packing.pack


class Calibration:
    def __init__(self, model: Model, freeze: Freeze, data: Any, float_layers: Any) -> None:
        if (
            static.is_array(data)
            or isinstance(data, (str, Mapping))
            or not isinstance(data, Iterable)
        ):
            raise TypeError(
                "calibration must be an iterable whose items are one argument or a tuple of them, "
                f"such as [images], not a {type(data).__name__}"
            )
        self._model, self._freeze = model, freeze
        self._observations, wanted = Observations(), _names(float_layers)
        self._largest_weight = layers.largest_weight()
        self._example = self._observe(data)
        names = sorted(set(map(self._name, self._observations.sources)))
        if not names and not wanted:
            warnings.warn(
                "nothing is quantized: fn has no convolution or matmul by its weights that static "
                "int8 applies to. docs/freeze.md lists the layers that stay in float",
                stacklevel=3,
            )
        self._in_float: set[str] = set()
        for part in wanted:
            if not (matches := [x for x in names if f"/{part.strip('/')}/" in f"/{x}/"]):
                raise ValueError(
                    f"float_layers holds {part!r}, which is no part of a layer's name. The layers "
                    f"that can be quantized are: {', '.join(names) or 'none'}"
                )
            self._in_float.update(matches)

    def _name(self, source: int) -> str:
        return self._model.names.get(source, "a constant")

    def _is_in_float(self, source: int) -> bool:
        return self._name(source) in self._in_float

    def _observe(self, data: Iterable[Any]) -> tuple[Any, ...]:
        """Returns a copy of the first arguments."""
        watched, example = self._freeze(_passes_around(self._observations.watch)), None
        for item in _with_progress(data):
            args = item if type(item) is tuple else (item,)
            if example is None:
                example = jax.tree.map(lambda x: private_copy(x) if static.is_array(x) else x, args)
            jax.block_until_ready(watched(*args))
            jax.effects_barrier()
        if example is None:
            raise ValueError(
                "calibration is empty: it must give the arguments of at least one call"
            )
        return example  # type: ignore[no-any-return]

    @property
    def passes(self) -> tuple[preparation.Pass, ...]:
        return _passes_around(self._quantize)

    def _quantize(self, graph: Graph, weights: Weights, context: Context) -> Graph:
        graph, found = layers.find(graph, weights, context)
        chosen, unseen = {}, []
        for layer in (x for x in found if not self._is_in_float(x.source)):
            if seen := self._observations.of(layer):
                chosen[id(layer.eqn)] = layer, seen
            else:
                unseen.append(self._name(layer.source))
        if unseen:
            warnings.warn(
                f"layers stay in float, since calibration never ran them: {', '.join(unseen)}",
                stacklevel=1,
            )
        return rewriting.quantize(graph, weights, chosen, self._largest_weight)

    def report(self) -> ErrorReport:
        # By the layers' weights: the squared norms of the errors and of the exact sums.
        totals: dict[tuple[int, int, Shape], Any] = {}
        lock = threading.Lock()

        def record(key: Any, *squares: Any) -> None:
            with lock:
                totals[key] += squares

        def compare(key: Any, call: Call, x: Format, mean: Any, *operands: jax.Array) -> Any:
            bare = dataclasses.replace(call, steps=(), out_dtype=np.dtype(np.float32))
            exact = primitives.bind(bare, *operands[:2])
            in_integers = InIntegers(bare, False, self._largest_weight, x)
            (found,) = in_integers(mean, x.round(operands[0]), operands[1])
            squares = ((found - exact) ** 2).sum(), (exact**2).sum()
            jax.debug.callback(functools.partial(record, key), *squares)
            return primitives.bind_all(call, *operands)

        def measure(graph: Graph, weights: Weights, context: Context) -> Graph:
            graph, found = layers.find(graph, weights, context)
            known = {id(x.eqn): (x, seen) for x in found if (seen := self._observations.of(x))}
            chosen = {i: x for i, x in known.items() if not self._is_in_float(x[0].source)}
            as_frozen, with_all = (storage.formats(graph, weights, x) for x in (chosen, known))
            replacements = []
            for layer, seen in known.values():
                formats = as_frozen if id(layer.eqn) in chosen else with_all
                key = layer.source, layer.origin, aval(layer.eqn.invars[1]).shape
                totals.setdefault(key, np.zeros(2))
                x = storage.input_format(formats, layer, seen)
                run = functools.partial(compare, key, layer.call, x, seen.mean)
                replacements.append(Replacement(layer.eqn, run, layer.eqn.invars))
            return rebuild(graph, replacements)

        jax.block_until_ready(self._freeze(_passes_around(measure))(*self._example))
        jax.effects_barrier()
        return ErrorReport(
            LayerError(
                self._name(source),
                shape,
                math.sqrt(error / exact) if exact else math.nan,
                not self._is_in_float(source),
            )
            for (source, _, shape), (error, exact) in totals.items()
        )
