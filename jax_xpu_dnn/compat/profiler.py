"""What `jax.profiler` records of a program's instructions, and how XLA prints those."""

from __future__ import annotations

import bisect
import math
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import jax

# A GPU's trace gives the kernels in a command buffer that buffer's name, and not their own.
WITHOUT_COMMAND_BUFFERS = {"xla_gpu_enable_command_buffer": ""}

_RUN = "xdnn_run"


class Event(NamedTuple):
    """One execution of an instruction, or on a GPU one of its kernels, in nanoseconds.

    On a CPU, an instruction may hand its work to other threads. Then `end` is only when it has done
    so. It was finished by `latest_end`, which XLA may record long after.
    """

    instruction: str
    run: int
    start: float
    end: float
    latest_end: float
    starts_execution: bool = True


class Trace(NamedTuple):
    """What the profiler recorded, in the order of the starts."""

    everywhere: list[jax.profiler.ProfileEvent]
    on_devices: list[jax.profiler.ProfileEvent]  # The kernels and copies in a GPU's streams.


def record_trace(run: Callable[[], object]) -> Trace:
    """`run` must wait for its results."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.enable_hlo_proto = 0, False
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            run()
        (file,) = Path(folder).rglob("*.xplane.pb")
        planes = list(jax.profiler.ProfileData.from_file(str(file)).planes)
    devices = [plane for plane in planes if plane.name.startswith("/device:")]
    return Trace(_in_order(planes), _in_order(devices))


def _in_order(planes: list[jax.profiler.ProfilePlane]) -> list[jax.profiler.ProfileEvent]:
    recorded = (event for plane in planes for line in plane.lines for event in line.events)
    return sorted(recorded, key=lambda event: event.start_ns)


def record_events(module: str, run: Callable[[], object], runs: int) -> list[Event]:
    """Those of the program with this name in so many calls, in the order of their starts."""

    def run_all() -> None:
        for _ in range(runs):
            with jax.profiler.TraceAnnotation(_RUN):
                jax.block_until_ready(run())

    everywhere, on_devices = record_trace(run_all)
    later_runs = [each.start_ns for each in everywhere if each.name == _RUN][1:]
    return _events(on_devices, module, later_runs) or _events(everywhere, module, later_runs)


def _events(
    recorded: list[jax.profiler.ProfileEvent], module: str, later_runs: list[float]
) -> list[Event]:
    """`later_runs` has the start of each run after the first."""
    events: list[Event] = []
    unfinished: dict[str, list[int]] = {}
    executions = set()
    for each in recorded:
        if each.name.startswith("end: "):
            if positions := unfinished.get(each.name.removeprefix("end: ")):
                position = positions.pop()
                events[position] = events[position]._replace(latest_end=each.start_ns)
        elif (stats := dict(each.stats)).get("hlo_module") == module:
            name, start, end = str(stats["hlo_op"]), each.start_ns, each.end_ns
            # On a GPU, the kernels of one execution share this number.
            execution = name, stats.get("scope_range_id", len(events))
            run = bisect.bisect(later_runs, start)
            unfinished.setdefault(name, []).append(len(events))
            events.append(Event(name, run, start, end, end, execution not in executions))
            executions.add(execution)
    return events


class Instruction(NamedTuple):
    name: str
    opcode: str
    size: int  # The bytes of its results.
    operands: list[str]
    scopes: str  # The names of the equation that it came from, or "".
    fused: list[Instruction]
    target: str  # That of a custom call, or "".


_COMPUTATION = re.compile(r"^(?:ENTRY )?%(\S+) .*\{\n((?:  .*\n)*)\}", re.MULTILINE)
_INSTRUCTION = re.compile(r"  (?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\(([^)]*)\)(.*)")
_ARRAY = re.compile(r"\b[a-z]+?(\d*)(?:e\d\w*)?\[([\d,]*)\]")


def _size(types: str) -> int:
    arrays = _ARRAY.findall(types)
    counts = (
        int(bits or 8) * math.prod(map(int, filter(None, shape.split(","))))
        for bits, shape in arrays
    )
    return sum(counts) // 8


def _text(match: re.Match[str] | None) -> str:
    return match[1] if match else ""


def instructions(text: str) -> Iterator[Instruction]:
    """Those of `Compiled.as_text()`, each after its operands."""
    computations: dict[str, list[Instruction]] = {}
    for computation, body in _COMPUTATION.findall(text):
        found = computations[computation] = []
        for name, types, opcode, operands, rest in _INSTRUCTION.findall(body):
            scopes = re.search(r'op_name="((?:[^"\\]|\\.)*)"', rest)
            called = re.search(r"\bcalls=%([\w.-]+)", rest)
            names = re.findall(r"%([\w.-]+)", operands)
            fused = computations.get(called[1], []) if called else []
            target = re.search(r'custom_call_target="(.*?)"', rest)
            found.append(
                Instruction(name, opcode, _size(types), names, _text(scopes), fused, _text(target))
            )
        yield from found
