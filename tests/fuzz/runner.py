"""Compares random operations, or whole programs, with their definitions in float64.

A case follows from its seed. JAX_PLATFORMS chooses the device, as usual.
"""

import argparse
import collections
import gc
import itertools
import multiprocessing
import multiprocessing.connection
import operator
import os
import resource
import time
import traceback

import jax

from tests.fuzz import attention, checks, norms, weight_groups
from tests.fuzz.whole import checks as whole_checks
from tests.fuzz.whole import frozen
from tests.harness import Backend

_TASK_SECONDS = 120  # Then it counts as a hang.
_REPORT_SECONDS = 15
_GROWTH_KILOBYTES = 1 << 20  # A worker that has grown by this much makes way for a new one.


def _suite(options):
    """What checks the cases. It has `check`, `failure` and `CASES_PER_TASK`."""
    return {
        "whole": whole_checks.SUITE,
        "norms": norms.SUITE,
        "attention": attention.SUITE,
        "groups": weight_groups.SUITE,
        "frozen": frozen.SUITE,
    }.get(options.suite, checks)


def _work(connection, options):
    """Answers each task with its outcome, and with whether it will take another."""
    jax.config.update("jax_traceback_in_locations_limit", 0)
    gc.freeze()
    first_peak = None
    while True:
        backend, seeds = connection.recv()
        try:
            outcome = _suite(options).check(seeds, Backend(backend, options.isas))
        except Exception:
            outcome = checks.Outcome([f"seeds {seeds} on {backend}: {traceback.format_exc()}"])
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        first_peak = first_peak or peak
        connection.send((outcome, peak - first_peak < _GROWTH_KILOBYTES))


class _Worker:
    def __init__(self, options):
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self._process = context.Process(target=_work, args=(theirs, options), daemon=True)
        self._process.start()
        theirs.close()

    def start(self, task):
        self.task, self.deadline = task, time.monotonic() + _TASK_SECONDS
        self.connection.send(task)

    def stop(self):
        """Says how the process ended."""
        self._process.join(0.1)
        code = self._process.exitcode
        self._process.kill()
        self._process.join()
        self.connection.close()
        return "it hung" if code is None else f"the process ended with code {code}"


def _outcomes(tasks, options):
    """Yields each task's outcome. One that ends its process runs again, a seed at a time."""
    end = time.monotonic() + options.seconds
    idle, busy = [], {}
    while (tasks or busy) and time.monotonic() < end:
        while tasks and len(busy) < options.jobs:
            worker = idle.pop() if idle else _Worker(options)
            worker.start(tasks.popleft())
            busy[worker.connection] = worker
        ready = multiprocessing.connection.wait(busy, timeout=1)
        late = [key for key, worker in busy.items() if worker.deadline < time.monotonic()]
        for worker in map(busy.pop, {*ready, *late}):
            try:
                outcome, goes_on = worker.connection.recv() if worker.connection in ready else _LOST
            except (EOFError, ConnectionError):
                outcome, goes_on = _LOST
            if goes_on:
                idle.append(worker)
            else:
                ending = worker.stop()
            if outcome is None:
                backend, seeds = worker.task
                if len(seeds) > 1:
                    tasks.extendleft((backend, range(seed, seed + 1)) for seed in seeds)
                    outcome = checks.Outcome([f"seeds {seeds} on {backend}: {ending}"])
                else:
                    outcome = checks.Outcome([_suite(options).failure(seeds[0], backend, ending)])
            yield outcome
    for worker in (*idle, *busy.values()):
        worker.stop()


_LOST = None, False


def _parse():
    def names(text):
        return tuple(text.split(","))

    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    suites = {
        "whole": "whole programs under accelerate",
        "frozen": "whole programs under freeze, also saved and loaded",
        "norms": "batch norm, group norm and softmax",
        "attention": "attention with every option",
        "groups": "matmuls by weights in groups",
    }
    for name, text in suites.items():
        parser.add_argument(f"--{name}", dest="suite", action="store_const", const=name, help=text)
    parser.add_argument("--cases", type=int, default=10_000, help="for each backend")
    parser.add_argument("--seed", type=int, default=0, help="of the first case")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--backends", type=names, default=("native",), help="such as native,xla")
    parser.add_argument("--isas", type=names, default=(), help="default: all that can run")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after so long")
    return parser.parse_args()


def main():
    options = _parse()
    seeds = range(options.seed, options.seed + options.cases)
    per_task = _suite(options).CASES_PER_TASK
    tasks = collections.deque(
        (backend, seeds[first : first + per_task])
        for first in range(0, len(seeds), per_task)
        for backend in options.backends
    )
    total, start, reports = checks.Outcome(), time.monotonic(), 0

    def progress():
        cases = sum(count for (heading, _), count in total.counts.items() if heading == "cases")
        seconds = time.monotonic() - start
        return f"{cases} cases in {seconds:.0f} s, {len(total.failures)} failures"

    for outcome in _outcomes(tasks, options):
        total.add(outcome)
        for failure in outcome.failures:
            print(f"FAILED {failure}", flush=True)
        if (due := (time.monotonic() - start) // _REPORT_SECONDS) > reports:
            reports = due
            print(progress(), flush=True)
    for heading, keys in itertools.groupby(sorted(total.counts), operator.itemgetter(0)):
        print(f"{heading}: {', '.join(f'{key[1]} {total.counts[key]}' for key in keys)}")
    print(progress())
    return bool(total.failures) or not total.counts
