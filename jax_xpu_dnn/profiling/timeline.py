"""Shares the time of a program's runs among its instructions, so that none counts twice."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence

from jax_xpu_dnn.compat import Event


def shares(events: Sequence[Event], containers: Collection[str]) -> list[float]:
    """The nanoseconds of each event. They must be in the order of their starts.

    Instructions that run side by side share that time equally. While none is seen to run, the time
    goes to the last one that started and has not finished, whose work is on other threads. The
    `containers`, such as loops, get time only in that way.
    """
    times = [0.0] * len(events)
    moments = sorted({time for x in events for time in (x.start, x.end, x.latest_end)})
    running: list[int] = []
    unfinished: list[int] = []
    upcoming = 0
    for now, later in itertools.pairwise(moments):
        while upcoming < len(events) and events[upcoming].start <= now:
            unfinished.append(upcoming)
            if events[upcoming].instruction not in containers:
                running.append(upcoming)
            upcoming += 1
        running = [i for i in running if events[i].end > now]
        while unfinished and max((last := events[unfinished[-1]]).end, last.latest_end) <= now:
            unfinished.pop()
        owners = running or unfinished[-1:]
        for i in owners:
            times[i] += (later - now) / len(owners)
    return times
