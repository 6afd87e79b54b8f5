"""Timing several contenders fairly, and printing the results."""

from __future__ import annotations

import functools
import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import jax

Run = Callable[[], Any]
Turn = Callable[[float], list[float]]  # Runs for some seconds, and gives the time of each call.

_FEWEST_ROUNDS, _LONGEST_TURN = 5, 0.2  # In seconds. The load of a shared host changes that fast.


def once(run: Run) -> float:
    start = time.perf_counter()
    jax.block_until_ready(run())
    return time.perf_counter() - start


def _wait_for_idle_threads(window: float = 0.012, tries: int = 40) -> None:
    """Thread pools spin after their work, which would take cores from the next contender."""
    for _ in range(tries):
        start = time.process_time()
        time.sleep(window)
        if time.process_time() - start < window / 4:
            return


def turn(run: Run, seconds: float) -> list[float]:
    """At least one time. The first call wakes the threads, so it counts only if it is alone."""
    _wait_for_idle_threads()
    end = time.perf_counter() + seconds
    times = [once(run)]
    while time.perf_counter() < end or (len(times) < 2 and times[0] < 4 * seconds):
        times.append(once(run))
    return times[1:] or times


def take_turns(turns: Mapping[str, Turn], seconds: float) -> dict[str, float]:
    """The median time of each contender, which runs for about `seconds` in all.

    They alternate, so a change in the machine's load reaches all. One whose single calls are long
    sits out the later rounds.
    """
    times: dict[str, list[float]] = {name: [] for name in turns}
    rounds = max(_FEWEST_ROUNDS, round(seconds / _LONGEST_TURN))
    for _ in range(rounds):
        for name, take in turns.items():
            if sum(times[name]) < 3 * seconds:
                times[name] += take(seconds / rounds)
    return {name: statistics.median(taken) for name, taken in times.items()}


def measure(
    contenders: Mapping[str, Run], seconds: float = 1.0, *, warm: bool = False
) -> dict[str, float]:
    """Each contender's median seconds per call, after a first call unless all are `warm`."""
    for run in () if warm else contenders.values():
        once(run)
    turns = {name: functools.partial(turn, run) for name, run in contenders.items()}
    return take_turns(turns, seconds)


def fastest(variants: Sequence[Run]) -> Run:
    """The quickest of several ways to do one job, by a short trial."""
    if len(variants) == 1:
        return variants[0]

    def trial(run: Run) -> float:
        first = once(run)
        return first if first > 1 else min(turn(run, 0.05))

    return min(variants, key=trial)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def processor() -> str:
    """The processor's name, and how many cores this process may use."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    name = fields.get("model name") or platform.processor() or platform.machine()
    if "cpu family" in fields:  # Virtual machines often hide the rest of the name.
        name += f" (family {fields['cpu family']}, model {fields['model']})"
    return f"{name}, {cores()} cores"


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.{0 if seconds >= 0.1 else 1 if seconds >= 0.01 else 2}f}"


class Table:
    """A Markdown table, printed row by row as the results come."""

    printed: ClassVar[list[Table]] = []  # In this process, for `benchmarks.figures` to record.

    def __init__(self, header: Sequence[str], names: Iterable[str] = ()) -> None:
        """`names` are the first column's entries, which set its width."""
        self._widths = [max(len(title), 7) for title in header]
        self._widths[0] = max(map(len, (header[0], *names)))
        self._print(*header)
        self._print("-" * self._widths[0], *("-" * (width - 1) + ":" for width in self._widths[1:]))
        self.header, self.rows = list(header), []
        self.printed.append(self)

    def row(self, name: str, *cells: str) -> None:
        self._print(name, *cells)
        self.rows.append([name, *cells])

    def _print(self, name: str, *cells: str) -> None:
        padded = [cell.rjust(width) for cell, width in zip(cells, self._widths[1:], strict=True)]
        print("|", " | ".join([name.ljust(self._widths[0]), *padded]), "|", flush=True)


def summary(what: str, ratios: Mapping[str, float], worst: Callable[..., str] = min) -> None:
    """Prints the geometric mean of the rows' ratios, and the worst row."""
    name = worst(ratios, key=ratios.get)
    mean = statistics.geometric_mean(ratios.values())
    print(f"\n{what}: geometric mean {mean:.2f}, worst {ratios[name]:.2f} ({name}).", flush=True)
