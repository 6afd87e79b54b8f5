"""The time that each kernel of a program takes on a GPU, from JAX's profiler."""

import collections
import dataclasses
import re
import statistics

import jax

from benchmarks import steps
from jax_xpu_dnn import compat
from models import timing

_CALLS = 5


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    instruction: str  # Of XLA's program. Within a command buffer it is only that buffer's name.
    microseconds: float


def seconds(runs, once=timing.once):
    """For each run, the median time of all the kernels of a call. The runs take turns."""

    def take_turns():
        for name, run in [*runs.items()] * _CALLS:
            with jax.profiler.TraceAnnotation(name):
                once(run)

    everywhere, kernels = compat.record_trace(take_turns)
    times = {name: [] for name in runs}
    for call in (event for event in everywhere if event.name in runs):
        own = (x.duration_ns for x in kernels if call.start_ns <= x.start_ns < call.end_ns)
        times[call.name].append(sum(own) / 1e9)
    return {name: statistics.median(each) for name, each in times.items()}


def record(run):
    """The kernels of one call in their order, each with its median time."""
    timing.once(run)
    by_name = collections.defaultdict(list)
    for event in compat.record_trace(lambda: [timing.once(run) for _ in range(_CALLS)]).on_devices:
        by_name[event.name].append(event)
    firsts = []
    for events in by_name.values():
        count = max(1, len(events) // _CALLS)
        for index, event in enumerate(events[:count]):
            time = statistics.median(each.duration_ns for each in events[index::count]) / 1e3
            kernel = Kernel(event.name, str(dict(event.stats).get("hlo_op", "")), time)
            firsts.append((event.start_ns, kernel))
    return [kernel for _, kernel in sorted(firsts, key=lambda each: each[0])]


def print_profile(kernels, hlo, rows=25):
    """By kind of kernel, and then by kind and the types of its arrays."""
    # The kernel of a fusion is named after its instruction.
    instructions = {name.replace(".", "_"): x for name, x in steps.instructions_of(hlo).items()}

    def kind(kernel):
        return re.sub(r"^void |[_.\d ]+$", "", kernel.name)[:90]

    def with_types(kernel):
        found = instructions.get(kernel.name) or instructions.get(
            kernel.instruction.replace(".", "_")
        )
        return f"{kind(kernel)}: {found.details}" if found else kind(kernel)

    print(f"{len(kernels)} kernels take {sum(x.microseconds for x in kernels) / 1e3:.2f} ms.")
    for describe in kind, with_types:
        times, counts = collections.Counter(), collections.Counter(map(describe, kernels))
        for kernel in kernels:
            times[describe(kernel)] += kernel.microseconds / 1e3
        print()
        for what, time in times.most_common(rows):
            print(f"{time:8.3f} ms {counts[what]:4} x  {what[:200]}")
