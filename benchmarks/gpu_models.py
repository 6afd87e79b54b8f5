"""Times a training step of eight networks on an NVIDIA GPU, beside stock JAX and PyTorch.

Compiling takes minutes, so all programs compile together, and then take turns. JAX's do so on
threads of one process, in which XLA times one candidate kernel at a time. PyTorch compiles in
Python, so it has a process for each network.

One table waits for every step, and so includes the time that the host takes to start it. The other
queues steps as a training loop does, which hides that time wherever the GPU takes longer.
"""

import concurrent.futures
import contextlib
import functools
import itertools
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


def _turn(step, wait, queued, seconds):
    """Results are dropped at once, so they keep their addresses, as donated arrays would."""

    def run():
        for _ in range(queued - 1):
            step()
        wait(step())

    return [time / queued for time in timing.turn(run, seconds)]


def _torch_turn(which, queued, seconds):
    """The first call takes the memory that the last one leaves to the other processes."""
    times = _turn(_torch_step(*which), lambda loss: loss.item(), queued, seconds)
    common.torch().cuda.empty_cache()
    return times


def _turn_in(process, *arguments):
    return process.submit(_torch_turn, *arguments).result()


def _wait_for_loss(results):
    results[0][0].block_until_ready()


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
                turns[name][who] = functools.partial(_turn, run, _wait_for_loss)
        for queued, name in itertools.product(options.queued, options.networks):
            bound = {who: functools.partial(turn, queued) for who, turn in turns[name].items()}
            title = f"{dtype}, waiting after every {queued} steps" if queued > 1 else dtype
            yield title, name, timing.take_turns(bound, options.seconds)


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
    parser.add_argument(
        "--queued",
        type=int,
        nargs="+",
        default=[1, 10],
        help="steps for each wait; a table for each",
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
