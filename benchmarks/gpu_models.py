"""Times a training step of eight networks on an NVIDIA GPU, beside stock JAX and PyTorch.

Compiling takes minutes, so all programs compile together, and then take turns. JAX's do so on
threads of one process, in which XLA times one candidate kernel at a time. PyTorch compiles in
Python, so it has a process for each network.
"""

import concurrent.futures
import contextlib
import functools
import multiprocessing
import os

import jax

import jax_xpu_dnn as xdnn
from benchmarks import common, gpu_kernels, models
from models import timing, zoo

_WRAPPERS = {"ours": xdnn.accelerate, "jax": jax.jit}
_IN_TORCH = models.IN_TORCH | {"graphed": "as a CUDA graph"}
_PEERS = _IN_TORCH | {"jax": "stock JAX"}


@functools.cache
def _torch_step(*which):
    step = models.torch_step(*which, device="cuda")
    for _ in range(2):
        step()
    common.torch().cuda.empty_cache()
    return step


def _prepare_torch(*which):
    _torch_step(*which)


def _torch_turn(*which, seconds):
    """The first call takes the memory that the last one leaves to the other processes."""
    times = timing.turn(_torch_step(*which), seconds)
    common.torch().cuda.empty_cache()
    return times


def _turn_in(process, which, seconds):
    return process.submit(_torch_turn, *which, seconds=seconds).result()


def compiled(dtype, options, contenders):
    """The programs by network and contender, each bound to its arguments."""
    futures = {}
    with concurrent.futures.ThreadPoolExecutor(timing.cores()) as threads:
        for name in options.networks:
            step, args = zoo.gradient_step(name, options.batch, common.DTYPES[dtype])
            for who in contenders:
                futures[name, who] = threads.submit(_WRAPPERS[who](step).lower(*args).compile), args
    programs = {name: {} for name in options.networks}
    for (name, who), (future, args) in futures.items():
        programs[name][who] = functools.partial(future.result(), *args)
    return programs


def _rows_of_type(dtype, options):
    turns, ready = {name: {} for name in options.networks}, []
    with contextlib.ExitStack() as stack:
        for name in options.networks:
            process = stack.enter_context(
                concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            )
            for peer in filter(_IN_TORCH.get, options.peers):
                which = name, dtype, options.batch, peer
                ready.append(process.submit(_prepare_torch, *which))
                turns[name][peer] = functools.partial(_turn_in, process, which)
        programs = compiled(dtype, options, ["ours", *filter(_WRAPPERS.get, options.peers)])
        for future in ready:
            future.result()
        for name, runs in programs.items():
            losses = {who: run()[0][0] for who, run in runs.items()}
            for who, run in runs.items():
                tolerance = common.tolerance(common.DTYPES[dtype])
                common.check_agreement(f"{name}'s loss", losses["ours"], losses[who], tolerance)
                turns[name][who] = functools.partial(timing.turn, run)
            yield dtype, name, timing.take_turns(turns[name], options.seconds)


def _profile(options):
    for dtype in options.dtypes:
        for name, runs in compiled(dtype, options, [options.profile]).items():
            run = runs[options.profile]
            print(f"\n{name}, {dtype}: ", end="")
            gpu_kernels.print_profile(gpu_kernels.record(run), run.func.as_text())


def main():
    parser = models.parser(__doc__, _PEERS)
    parser.set_defaults(dtypes=["bf16"], rivals=_PEERS, batch=64, seconds=1)
    parser.add_argument(
        "--profile", choices=_WRAPPERS, help="print the time of each GPU kernel instead"
    )
    options = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # PyTorch needs memory too.
    card = jax.devices("cuda")[0].device_kind
    if options.profile:
        _profile(options)
    else:
        rows = (row for dtype in options.dtypes for row in _rows_of_type(dtype, options))
        models.report(options, card, rows)


if __name__ == "__main__":
    main()
