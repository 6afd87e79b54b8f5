"""The memory that a call takes beyond its operands and its result. Needs Linux and glibc."""

from __future__ import annotations

import argparse
import ctypes
import gc
import multiprocessing
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks import common
from benchmarks.layers.layer import TRAINING, Layer, parse_options, passes, read
from models import timing


def megabytes(count: int) -> str:
    return f"{count / (1 << 20):.1f}"


def _resident_bytes(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _peak_rise(prepare: Callable[..., timing.Run], *arguments: Any) -> int:
    run = prepare(*arguments)
    jax.block_until_ready(jax.live_arrays())
    gc.collect()  # Lets JAX release the host arrays that it has copied.
    # Freed memory that the allocator still holds would hide the call's own.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = _resident_bytes("VmRSS")
    results = jax.tree.leaves(jax.block_until_ready(run()))
    return max(_resident_bytes("VmHWM") - before - sum(result.nbytes for result in results), 0)


def first_call_bytes(prepare: Callable[..., timing.Run], *arguments: Any) -> int:
    """The rise of a new process's peak resident size in `prepare(...)()`, less the result."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_peak_rise, (prepare, *arguments))


def _prepare(layer: Layer, options: argparse.Namespace, stock: bool) -> timing.Run:
    step = passes(layer.stock if stock else layer.ours, TRAINING)
    operands = layer.operands(common.DTYPES[options.dtype])
    return common.compiled(step, *operands, backend=options.backend)


def extra_bytes(layer: Layer, options: argparse.Namespace, *, stock: bool = False) -> int:
    """Of forward plus both gradients."""
    return first_call_bytes(_prepare, layer, options, stock)


def main(argv: Sequence[str] | None = None) -> None:
    options = parse_options(__doc__, argv)
    layers = read(options)
    title = f"Extra memory of forward plus both gradients, {options.dtype}, in megabytes"
    common.heading(title, options)
    table = timing.Table(["layer", "x, w and y", "ours", "JAX"], (layer.name for layer in layers))
    for layer in layers:
        size = layer.elements * np.dtype(common.DTYPES[options.dtype]).itemsize
        extra = [extra_bytes(layer, options, stock=stock) for stock in (False, True)]
        table.row(layer.name, *map(megabytes, (size, *extra)))


if __name__ == "__main__":
    main()
