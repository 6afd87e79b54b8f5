"""Profiles a training step of whole networks under `accelerate`, by operation."""

import argparse
import collections
import dataclasses
import functools
import math
import re
import resource

import jax
import jax.extend

import jax_xpu_dnn as xdnn
from benchmarks.common import DTYPES
from jax_xpu_dnn import compat
from models import timing, zoo

_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%?([\w.-]+) = (.*?) ([\w-]+)\((.*?)\)(.*)$", re.MULTILINE)
_TYPE = re.compile(r"\w+\[[\d,]*\]")


@dataclasses.dataclass(frozen=True)
class _Instruction:
    kind: str
    details: str  # The types of its operands and results, and its steps.
    operands: list[str]


def instructions_of(hlo):
    """By name, each after its operands."""
    lines = _INSTRUCTION.findall(hlo)
    types = {name: " ".join(_TYPE.findall(result)) for name, result, *_ in lines}
    found = {}
    for name, _, _, listed, rest in lines:
        target = re.search(r'custom_call_target="jax_xpu_dnn_(\w+)"', rest)
        steps = re.search(r'steps = "([^"]+)"', rest)
        kind = target[1] if target else "XLA " + re.sub(r"[.\d]+(\.clone)?$", "", name)
        operands = re.findall(r"%([\w.-]+)", listed)
        inputs = " ".join(dict.fromkeys(types.get(each, "") for each in operands))
        details = f"{inputs} -> {types[name]} {steps[1] if steps else ''}"
        found[name] = _Instruction(kind, details, operands)
    return found


def _largest_program():
    """The text of the program that ran, which `lower` would not give: it has no kept memory."""
    programs = jax.extend.backend.get_backend().live_executables()
    largest = max(programs, key=lambda x: x.get_compiled_memory_stats().argument_size_in_bytes)
    return largest.hlo_modules()[0].to_string()


def _spans(events, instructions):
    """The name, start and end in milliseconds of each instruction that ran. It knows no loops."""
    starts, ends = {}, {}
    for event in events:
        # If XLA splits an instruction between threads, an event of its own marks the end.
        name = event.name.removeprefix("end: ")
        starts[name] = min(starts.get(name, math.inf), event.start_ns / 1e6)
        ends[name] = max(ends.get(name, 0), event.end_ns / 1e6)
    # That mark may come only after all that waited for the instruction has run too.
    first_use = collections.defaultdict(lambda: math.inf)
    for name, instruction in reversed(instructions.items()):
        for operand in instruction.operands:
            first_use[operand] = min(first_use[operand], starts.get(name, first_use[name]))
    spans = ((name, starts[name], min(ends[name], first_use[name])) for name in starts)
    return [
        (name, start, end) for name, start, end in spans if name in instructions and end > start
    ]


def _shares(spans):
    """Each instruction's milliseconds, if those that overlap share the time equally."""
    edges = sorted((time, end, name) for name, *ends in spans for end, time in enumerate(ends))
    shares, running, before = collections.Counter(), [], 0
    for time, is_end, name in edges:
        for each in running:
            shares[each] += (time - before) / len(running)
        (running.remove if is_end else running.append)(name)
        before = time
    return shares


def profile(step, args, *, calls=3, rows=25):
    """Prints where the time of an accelerated function goes."""
    run = functools.partial(step, *args)
    for _ in range(3):
        timing.once(run)
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    seconds = min(timing.once(run) for _ in range(calls))
    faults = (resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults) // calls
    instructions = instructions_of(_largest_program())
    traces = (compat.record_trace(lambda: timing.once(run)) for _ in range(calls))
    profiles = (_shares(_spans(trace.everywhere, instructions)) for trace in traces)
    shares = sum(profiles, collections.Counter())
    print(
        f"{timing.milliseconds(seconds)} ms and {faults} page faults a step. In the profile, "
        f"{len(shares)} instructions take {shares.total() / calls:.1f} ms."
    )
    for describe in "{0.kind}".format, "{0.kind}: {0.details}".format:
        keys = {name: describe(instructions[name]) for name in shares}
        times, counts = collections.Counter(), collections.Counter(keys.values())
        for name, share in shares.items():
            times[keys[name]] += share / calls
        print()
        for what, time in times.most_common(rows):
            print(f"{time:8.2f} ms {counts[what]:4} x  {what[:200]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="+", choices=zoo.NETWORKS)
    parser.add_argument("--dtype", choices=DTYPES, default="f32")
    parser.add_argument("--batch", type=int, default=4, help="of an image classifier")
    parser.add_argument("--calls", type=int, default=3)
    parser.add_argument("--rows", type=int, default=25)
    options = parser.parse_args()
    for name in options.networks:
        step, args = zoo.gradient_step(name, options.batch, DTYPES[options.dtype])
        print(f"\n{name}, {options.dtype}: ", end="")
        profile(xdnn.accelerate(step), args, calls=options.calls, rows=options.rows)
        jax.clear_caches()


if __name__ == "__main__":
    main()
