"""Forward plus both gradients of each layer on an NVIDIA GPU, beside stock JAX and PyTorch."""

from __future__ import annotations

import argparse
import functools
import importlib.metadata
import math
import os
import tempfile
import timeit
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_xpu_dnn as xdnn
from benchmarks import common
from benchmarks.layers.layer import PASSES, TRAINING, Layer, Wanted, in_torch, passes, read
from models import timing

DTYPES = common.DTYPES | {"f16": jnp.float16}

# Waiting for the GPU can take most of a millisecond, so calls are enqueued for this long each time.
_QUEUE_SECONDS = 0.06


def _normal(shape: Sequence[int], dtype: Any, seed: int = 0) -> jax.Array:
    return jax.jit(jax.random.normal, static_argnums=(1, 2))(jax.random.key(seed), shape, dtype)


def _enqueue_and_wait(run: timing.Run, calls: int) -> None:
    for _ in range(calls):
        results = run()
    jax.block_until_ready(results)
    common.torch().cuda.synchronize()


def _rough_time(run: timing.Run, calls: int = 8) -> float:
    _enqueue_and_wait(run, 1)
    return timeit.timeit(functools.partial(_enqueue_and_wait, run, calls), number=1) / calls


def _measure(runs: dict[str, timing.Run], seconds: float) -> dict[str, float]:
    calls = {name: math.ceil(_QUEUE_SECONDS / _rough_time(run)) for name, run in runs.items()}
    queues = {name: functools.partial(_enqueue_and_wait, runs[name], calls[name]) for name in runs}
    times = timing.measure(queues, seconds, warm=True)
    return {name: time / calls[name] for name, time in times.items()}


def _kernel_time(run: timing.Run, calls: int = 10) -> float:
    """The seconds for which a call's kernels run. JAX's profiler sees PyTorch's too."""
    _enqueue_and_wait(run, calls)
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            _enqueue_and_wait(run, calls)
        (path,) = Path(folder).rglob("*.xplane.pb")
        planes = jax.profiler.ProfileData.from_file(str(path)).planes
    lines = (line for plane in planes if "GPU" in plane.name for line in plane.lines)
    events = (event for line in lines if "Stream" in line.name for event in line.events)
    return sum(event.duration_ns for event in events) / calls / 1e9


def _fastest(variants: Sequence[timing.Run]) -> timing.Run:
    return min(variants, key=functools.partial(_rough_time, calls=20))


def _check_agreement(what: str, ours: jax.Array, theirs: Any) -> None:
    """Stops the run if the relative L2 distance is too large: a wrong result has no time."""
    torch = common.torch()
    a, b = (torch.from_dlpack(x).float() for x in (ours, theirs))
    error = ((a - b.reshape(a.shape)).norm() / b.norm()).item()
    if not error <= (2e-2 if ours.dtype == jnp.bfloat16 else 3e-3):
        raise SystemExit(f"{what}: the results differ by {error:.1e} (relative L2)")


def _times(layer: Layer, wanted: Wanted, options: argparse.Namespace) -> dict[str, float]:
    dtype = DTYPES[options.dtype]
    operands = [_normal(shape, dtype, seed) for seed, shape in enumerate(layer.shapes)]
    operands[2] /= 64  # Keeps a weight gradient within the range of f16.
    ours = functools.partial(common.compiled, passes(layer.ours, wanted), backend=options.backend)
    runs = {"ours": ours(*operands)}
    if options.fast_math:
        with xdnn.fast_math():
            runs["fast_math"] = ours(*operands)
    if "jax" in options.peers:
        runs["jax"] = common.compiled(passes(layer.stock, wanted), *operands)
    if "torch" in options.peers:
        runs["torch"] = in_torch(layer, operands, wanted, common.torch().from_dlpack, _fastest)
    for other in list(runs)[1:]:
        for result, theirs in zip(runs["ours"](), runs[other](), strict=True):
            _check_agreement(f"{layer.name}, against {other}", result, theirs)
    if options.kernel_time:
        return {name: _kernel_time(run) for name, run in runs.items()}
    return _measure(runs, options.seconds)


def _ceilings(dtype: Any) -> common.Ceilings:
    torch = common.torch()
    a = torch.from_dlpack(_normal((8192, 8192), dtype))
    source = torch.randn(1 << 27, device="cuda")
    runs = {
        "matmul": functools.partial(torch.mm, a, a),
        "copy": functools.partial(torch.empty_like(source).copy_, source),
    }
    times = _measure(runs, 0.1)
    return common.Ceilings(2 * 8192**3 / times["matmul"], 2 * source.nbytes / times["copy"])


def _backend(layer: Layer, dtype: Any, requested: str) -> str:
    x, w, _ = (jax.ShapeDtypeStruct(shape, dtype) for shape in layer.shapes)
    with xdnn.use_backend(requested):
        return xdnn.explain(layer.ours)(x, w)[0].backend


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--file", type=Path, default=Path(__file__).parent / "layers/gpu.csv")
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    parser.add_argument("--passes", action="store_true", help="time each pass alone instead")
    parser.add_argument("--fast-math", action="store_true", help="also time ours under fast_math")
    parser.add_argument(
        "--kernel-time", action="store_true", help="leave out the time that calls take on the host"
    )
    options = parser.parse_args(argv)
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.5")  # The rest is PyTorch's.
    torch = common.torch()
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high")  # TF32, as in its convolutions and in JAX.

    dtype = DTYPES[options.dtype]
    parts = (
        {f" {name}": wanted for name, wanted in PASSES.items()}
        if options.passes
        else {"": TRAINING}
    )
    rows = {x.name + part: (x, wanted) for x in read(options) for part, wanted in parts.items()}
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in common.PEERS)
    print(f"Microseconds, {options.dtype}, on {jax.devices()[0].device_kind}; {versions}.\n")
    ceilings = _ceilings(dtype)
    peers = [common.PEERS[peer] for peer in options.peers]
    header = ["layer", "runs on", "ours", *peers, *["speed-up"] * bool(peers), "ours / floor"]
    header += ["fast_math", *["its speed-up"] * bool(peers)] * options.fast_math
    table = timing.Table(header, rows)
    ratios, over_jax, fast_ratios = {}, {}, {}
    for name, (layer, wanted) in rows.items():
        times = _times(layer, wanted, options)
        cells = [f"{times[who] * 1e6:.0f}" for who in ("ours", *options.peers)]
        if peers:
            ratios[name] = min(times[peer] for peer in options.peers) / times["ours"]
            cells.append(f"{ratios[name]:.2f}")
        if "jax" in times:
            over_jax[name] = times["jax"] / times["ours"]
        moved_bytes = layer.elements * np.dtype(dtype).itemsize
        floor = sum(wanted) * ceilings.floor(layer.operations, moved_bytes)
        backend = _backend(layer, dtype, options.backend)
        cells.append(f"{times['ours'] / floor:.2f}")
        if options.fast_math:
            cells.append(f"{times['fast_math'] * 1e6:.0f}")
        if options.fast_math and peers:
            fast_ratios[name] = ratios[name] * times["ours"] / times["fast_math"]
            cells.append(f"{fast_ratios[name]:.2f}")
        table.row(name, backend, *cells)
    summaries = {"the better peer": ratios, "stock JAX": over_jax}
    for what, by_row in (summaries | {"the better peer, under fast_math": fast_ratios}).items():
        if by_row:
            timing.summary(f"Speed-up over {what}", by_row)
    print(ceilings)


if __name__ == "__main__":
    main()
