"""Times a training step of eight networks under `accelerate`, beside PyTorch and stock JAX.

Each row has a process of its own. As many as there are cores compile together, and then take turns.
"""

import argparse
import concurrent.futures
import functools
import importlib.metadata
import itertools
import multiprocessing

import jax

import jax_xpu_dnn as xdnn
from benchmarks import common
from models import timing, zoo

IN_TORCH = {"eager": "PyTorch", "compiled": "torch.compile"}
PEERS = IN_TORCH | {"jax": "stock JAX", "inside": "ours inside grad"}


def torch_step(name, dtype, batch, peer, device="cpu"):
    torch, torch_zoo = common.torch(), importlib.import_module("models.torch_zoo")
    torch_dtype = {"f32": torch.float32, "bf16": torch.bfloat16}[dtype]
    torch.backends.cudnn.benchmark = True
    return torch_zoo.gradient_step(
        name, batch, torch_dtype, compiled=peer != "eager", graphed=peer == "graphed", device=device
    )


def _contenders(name, dtype, options):
    """Each has been compiled."""
    step, args = zoo.gradient_step(name, options.batch, common.DTYPES[dtype])
    runs = {"ours": functools.partial(xdnn.accelerate(step), *args)}
    (loss, _), _ = runs["ours"]()
    for peer in options.peers:
        if peer not in IN_TORCH:
            wrap = xdnn.accelerate if peer == "inside" else lambda loss: loss
            other, _ = zoo.gradient_step(name, options.batch, common.DTYPES[dtype], wrap)
            runs[peer] = functools.partial(jax.jit(other), *args)
            tolerance = common.tolerance(common.DTYPES[dtype])
            common.check_agreement(f"the loss of {name}", loss, runs[peer]()[0][0], tolerance)
            continue
        runs[peer] = torch_step(name, dtype, options.batch, peer)
        if peer == "compiled":
            runs[peer]()
    return runs


def _measure(name, dtype, options, all_compiled, turn):
    try:
        runs = _contenders(name, dtype, options)
    finally:
        all_compiled.wait()
    with turn:
        return timing.measure(runs, options.seconds)


def _rows(options):
    """The type, the network and the times of each row, in their order."""
    rows = list(itertools.product(options.dtypes, options.networks))
    context = multiprocessing.get_context("spawn")
    for start in range(0, len(rows), options.jobs):
        group = rows[start : start + options.jobs]
        pool = concurrent.futures.ProcessPoolExecutor(len(group), context)
        with context.Manager() as manager, pool:
            shared = options, manager.Barrier(len(group)), manager.Lock()
            futures = [pool.submit(_measure, name, dtype, *shared) for dtype, name in group]
            times = [future.result() for future in futures]
        yield from ((*row, taken) for row, taken in zip(group, times, strict=True))


def _print_table(dtype, rows, options):
    rivals = [peer for peer in options.peers if peer in options.rivals]
    best = "PyTorch" if options.rivals == IN_TORCH else "peer"
    header = ["network", "ours", *map(options.titles.get, options.peers)]
    print(f"\nMilliseconds in {dtype}:\n")
    table = timing.Table(header + [f"best {best} / ours"] * bool(rivals), options.networks)
    ratios = {}
    for _, name, times in rows:
        cells = [timing.milliseconds(times[who]) for who in ("ours", *options.peers)]
        if rivals:
            ratios[name] = min(map(times.get, rivals)) / times["ours"]
            cells.append(f"{ratios[name]:.2f}")
        table.row(name, *cells)
    if ratios:
        timing.summary(f"Our speed over the best {best}", ratios)


def parser(description, peers):
    """Its defaults are for a processor. The last column compares with the best of the `rivals`."""
    result = argparse.ArgumentParser(description=description)
    result.set_defaults(titles=peers, rivals=IN_TORCH)
    add = result.add_argument
    add("--networks", nargs="+", choices=zoo.NETWORKS, default=list(zoo.NETWORKS))
    add("--dtypes", nargs="+", choices=common.DTYPES, default=["f32"])
    add("--peers", nargs="*", choices=peers, default=list(peers))
    add("--batch", type=int, default=max(4, timing.cores()), help="of an image classifier")
    add("--seconds", type=float, default=3, help="for each contender")
    return result


def report(options, machine, rows):
    """Prints a table for each type. A row has the type, the network and the times."""
    packages = ["jax"] + ["torch"] * bool({*options.peers} & {*IN_TORCH})
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    print(f"Gradients of all parameters at batch {options.batch}; {machine}; {versions}.")
    for dtype, of_type in itertools.groupby(rows, key=lambda row: row[0]):
        _print_table(dtype, of_type, options)


def main():
    arguments = parser(__doc__, PEERS)
    arguments.add_argument(
        "--jobs", type=int, default=timing.cores(), help="how many rows compile together"
    )
    options = arguments.parse_args()
    report(options, timing.processor(), _rows(options))


if __name__ == "__main__":
    main()
