"""`profile`, which gathers the costs of a program's equations into rows."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from jax_xpu_dnn import compat
from jax_xpu_dnn.backends.ffi import CHAIN_TARGET, TARGET_PREFIX
from jax_xpu_dnn.backends.selection import Target
from jax_xpu_dnn.core.arguments import flag, integer
from jax_xpu_dnn.freezing.frozen import Frozen
from jax_xpu_dnn.primitives.chains import chain_p
from jax_xpu_dnn.profiling.measurement import Cost, measure
from jax_xpu_dnn.profiling.tables import Profile, Timing
from jax_xpu_dnn.transform import report
from jax_xpu_dnn.transform.inspection import Inspector, Traced
from jax_xpu_dnn.transform.layer_names import Path, layer_names

# A row of XLA's names this many of its slowest instructions.
_MOST_NAMED = 3


def _record(path: Path, layer: str, target: Target) -> report.Record | None:
    """With the FLOPs of one device's call. Outside `shard_map`, the devices share the shapes."""
    record = report.record_of(path, layer, target, lists_all=True)
    if record is None or any(eqn.primitive.name == "shard_map" for eqn in path):
        return record
    return dataclasses.replace(record, flops=record.flops // target.devices)


def _as_one(layers: Sequence[report.Record]) -> report.Record:
    """Those of a chain, which take turns within one call, and so have no times of their own."""
    first, last = layers[0], layers[-1]
    names = " to ".join(dict.fromkeys(filter(None, (first.layer, last.layer))))
    shapes = first.shapes[0], *(x.shapes[1] for x in layers), last.shapes[-1]
    flops = sum(x.flops for x in layers)
    return report.Record("convolution_chain", shapes, "native", "depth first", "", (), names, flops)


def _of_operation(record: report.Record, costs: Sequence[Cost]) -> Timing:
    # XLA may have removed the operation, or have merged it with an equal one.
    calls = max(costs, key=lambda x: x.seconds).executions if costs else 0
    seconds, size = sum(x.seconds for x in costs), sum(x.bytes for x in costs)
    what = record.layer, record.op, record.shapes, record.backend, record.kernel
    return Timing(*what, calls, seconds, record.flops * calls, size)


def _of_hidden_call(layer: str, cost: Cost) -> Timing:
    """One of ours in an exported program, such as a loaded model, which has no equations."""
    op = cost.target.removeprefix(TARGET_PREFIX)
    return Timing(layer, op, (), "native", "", cost.executions, cost.seconds, 0, cost.bytes)


def _of_others(layer: str, costs: Sequence[Cost]) -> Timing:
    slowest_first = sorted(costs, key=lambda x: -x.seconds)
    names = [*dict.fromkeys(x.instruction.partition(".")[0] for x in slowest_first)]
    kernel = ", ".join([*names[:_MOST_NAMED], *["..."] * (len(names) > _MOST_NAMED)])
    calls, size = sum(x.executions for x in costs), sum(x.bytes for x in costs)
    return Timing(layer, "other", (), "xla", kernel, calls, sum(x.seconds for x in costs), 0, size)


def _rows(
    layers: Sequence[str], records: dict[int, report.Record], costs: Sequence[Cost]
) -> Iterator[Timing]:
    """`layers` has a name for each equation, and `records` has the operations by position."""
    own: dict[int, list[Cost]] = {position: [] for position in records}
    others = collections.defaultdict[int | None, list[Cost]](list)
    for cost in costs:
        record = records.get(cost.equation)  # type: ignore[arg-type]
        # XLA's copies for one of our calls are not that call's time.
        is_own = record and (record.backend == "xla" or cost.target.startswith(TARGET_PREFIX))
        (own if is_own else others)[cost.equation].append(cost)  # type: ignore[index]

    between = collections.defaultdict[str, list[Cost]](list)
    for position, layer in [*enumerate(layers), (None, "")]:
        for cost in others.get(position, ()):
            if cost.target.startswith(TARGET_PREFIX):
                yield _of_hidden_call(layer, cost)
            else:
                between[layer].append(cost)
        if position is None or position in records:
            yield from map(_of_others, between, between.values())
            between.clear()
        if position is not None and position in records:
            yield _of_operation(records[position], own[position])


def _trace_stock(fn: Callable[..., Any], args: Any, kwargs: Any) -> Traced:
    if isinstance(fn, Frozen):
        model = fn._model
        fn, args = model._fn, (model._skeleton.fill(model.arrays), *args)
    return Inspector(fn).trace(args, kwargs, as_written=True)


def _stock_times(traced: Traced, known: set[str], runs: int) -> tuple[float, dict[str, float]]:
    """That of a whole call, and those of the layers."""
    named = layer_names(traced.jaxpr.eqns, traced.sources, known)
    costs, seconds = measure(traced, runs=runs, keeps_memory=False, is_frozen=False)
    by_layer = collections.defaultdict[str, float](float)
    for cost in sorted(costs, key=lambda x: x.equation or 0):
        by_layer["" if cost.equation is None else named[cost.equation][1]] += cost.seconds
    return seconds, by_layer


def _check(args: Any, kwargs: Any) -> None:
    if not compat.runs_at_once() or jax.config.jax_disable_jit:  # type: ignore[attr-defined]
        raise TypeError("profile runs a program: call it outside jit, grad, vmap and disable_jit")
    for leaf in jax.tree.leaves((args, kwargs)):
        if isinstance(leaf, (jax.ShapeDtypeStruct, jax.core.ShapedArray)):
            raise TypeError(f"profile runs fn, so it needs arrays, not {leaf}: explain takes types")


def profile(
    fn: Callable[..., Any], *, stock: bool = False, runs: int = 5
) -> Callable[..., Profile]:
    """A function of `fn`'s arguments that measures where the time of `accelerate(fn)` goes.

    The result has a row for each operation, and for what XLA runs between them, with the layer's
    name, the time, the FLOPs, the bytes and the kernel. Times are medians over `runs` calls. With
    `stock`, it also times `jax.jit(fn)`, layer by layer. `fn` may be a frozen function. No argument
    is changed or donated.

        print(profile(jax.grad(loss), stock=True)(variables, images))
    """
    with_stock, count = flag("stock", stock), integer("runs", runs, 1)
    inspector, is_frozen = Inspector(fn), isinstance(fn, Frozen)

    def profiled(*args: Any, **kwargs: Any) -> Profile:
        _check(args, kwargs)
        traced = inspector.trace(args, kwargs)
        named = layer_names(traced.jaxpr.eqns, traced.sources)
        found = (_record(*each, traced.target) for each in named)
        records = {position: record for position, record in enumerate(found) if record}
        costs, seconds = measure(traced, runs=count, keeps_memory=True, is_frozen=is_frozen)
        for position in {x.equation for x in costs if x.target == CHAIN_TARGET}:
            if position is not None and (chain := named[position][0][-1]).primitive is chain_p:
                inside = range(position + 1, position + 1 + len(chain.params["jaxpr"].eqns))
                records[position] = _as_one([records.pop(i) for i in inside])
        rows = list(_rows([layer for _, layer in named], records, costs))
        if not with_stock:
            return Profile(rows, seconds)
        known = {row.layer for row in rows}
        return Profile(rows, seconds, *_stock_times(_trace_stock(fn, args, kwargs), known, count))

    return profiled
