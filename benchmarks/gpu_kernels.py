"""The time that each kernel of a program takes on a GPU, from JAX's profiler."""

import collections
import dataclasses
import re
import statistics
import tempfile
from pathlib import Path

import jax
from jax.profiler import ProfileData

from benchmarks import steps
from models import timing


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    instruction: str  # Of XLA's program. Within a command buffer it is only that buffer's name.
    microseconds: float


def _launches(run, calls):
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.enable_hlo_proto = 0, False
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for _ in range(calls):
                timing.once(run)
        data = ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    lines = (line for plane in data.planes if "GPU" in plane.name for line in plane.lines)
    events = (event for line in lines if "Stream" in line.name for event in line.events)
    return sorted(events, key=lambda event: event.start_ns)


def record(run, calls=5):
    """The kernels of one call in their order, each with its median time."""
    timing.once(run)
    launches, by_name = _launches(run, calls), collections.defaultdict(list)
    for event in launches:
        by_name[event.name].append(event)
    firsts = []
    for events in by_name.values():
        count = max(1, len(events) // calls)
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
