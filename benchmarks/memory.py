"""The memory that a call takes beyond its operands and its result. Needs Linux and glibc."""

from __future__ import annotations

import argparse
import ctypes
import multiprocessing
import re
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

from benchmarks import common, timing
from benchmarks.layer import PASSES, Layer, Wanted, add_file_option, passes, read

_MEGABYTE = 1 << 20


def _resident_bytes(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _extra_bytes(layer: Layer, wanted: Wanted, options: argparse.Namespace) -> int:
    """The rise of the peak resident size in a fresh process's first call, less the result."""
    operands = jax.block_until_ready(layer.operands(common.DTYPES[options.dtype]))
    run = common.compiled(passes(layer.ours, wanted), *operands, backend=options.backend)
    # Freed memory that the allocator still holds would hide the call's own.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = _resident_bytes("VmRSS")
    (result,) = jax.block_until_ready(run())
    return max(_resident_bytes("VmHWM") - before - result.nbytes, 0)


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.parser(__doc__, peers=False)
    add_file_option(parser)
    parser.add_argument("--dtype", choices=common.DTYPES, default="f32")
    options = parser.parse_args(argv)
    layers = read(options)
    common.heading(f"Extra memory of each pass, {options.dtype}, in megabytes", options)
    header = ["layer", "x, w and y", *PASSES, "most / operands"]
    table = timing.Table(header, (layer.name for layer in layers))
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for layer in layers:
            size = layer.elements * np.dtype(common.DTYPES[options.dtype]).itemsize
            extra = [pool.apply(_extra_bytes, (layer, own, options)) for own in PASSES.values()]
            cells = (f"{n / _MEGABYTE:.1f}" for n in (size, *extra))
            table.row(layer.name, *cells, f"{max(extra) / size:.2f}")


if __name__ == "__main__":
    main()
