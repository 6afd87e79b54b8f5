"""Runs the cases of some seeds on a forced backend, and on each of its instruction sets.

Most of a small program's compile time is fixed, so the cases share one program where they can.
"""

import collections
import contextlib
import dataclasses
import functools
import traceback

import jax
import numpy as np

import jax_xpu_dnn as xdnn
from jax_xpu_dnn.backends import cpu, selection
from jax_xpu_dnn.primitives import cpu_extras
from jax_xpu_dnn.transform.graph.graph import aval, distinct
from jax_xpu_dnn.transform.passes.contractions import call_of
from tests.fuzz.estimates import disagreement
from tests.fuzz.programs import Program
from tests.harness import Backend, using_isa, without_tf32

CASES_PER_TASK = 25


@dataclasses.dataclass
class Outcome:
    """`counts` has, under each heading, how often each thing ran."""

    failures: list = dataclasses.field(default_factory=list)
    counts: collections.Counter = dataclasses.field(default_factory=collections.Counter)

    def add(self, other):
        self.failures += other.failures
        self.counts += other.counts


def failure(seed, backend, problem):
    return (
        f"seed {seed} on {backend}: {problem}\n  {Program(seed)}\n"
        f"  python -m tests.fuzz --seed {seed} --cases 1 --backends {backend}"
    )


def _platform():
    return {"gpu": "cuda"}.get(jax.default_backend(), jax.default_backend())


def isas_of(backend):
    """A stand-in runs only where the processor lacks the real instructions."""
    if backend.name not in ("native", "auto") or _platform() != "cpu":
        return [None]
    supported = cpu.extension().supported_isas()
    needed = [x for x in supported if x in cpu.ISAS or x.removeprefix("emulated_") not in supported]
    return backend.isas or needed


def using(isa):
    return using_isa(isa) if isa else contextlib.nullcontext()


@functools.cache
def quick_compilation():
    """Options that speed up the compiling of what surrounds our calls."""
    options = {"xla_backend_optimization_level": 0, "xla_cpu_parallel_codegen_split_count": 1}
    # Several times faster again, where this version of XLA still has it.
    old_emitters = options | {"xla_cpu_use_fusion_emitters": False}
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        jax.jit(lambda: None).lower().compile(old_emitters)
        return old_emitters
    return options


def _kernels(jaxpr):
    """The name of what runs each contraction."""
    target, names = selection.Target(_platform()), []
    for eqn in distinct(jaxpr.eqns):
        if call := call_of(eqn):
            call, operands = cpu_extras.without(call, [*map(aval, eqn.invars)])
            call, operands = call.types_as_it_runs(operands)
            choice = selection.select(call, operands, target)
            name = choice.kernel_name(call, operands) if choice.kernels else "XLA"
            if choice.kernels is cpu:
                name = name.rsplit(" (", 1)[0]  # Less the instruction set.
            names.append(f"kernel for {call.problem.name}, {name}")
    return names


def _run(programs, backend):
    """For each program and instruction set, the results and the kernels that gave them."""
    functions = [jax.jit(program.function, inline=True) for program in programs]
    arguments = [program.arguments for program in programs]
    jaxprs = [f.trace(own).jaxpr for f, own in zip(functions, arguments, strict=True)]

    def together(arguments):
        return [f(own) for f, own in zip(functions, arguments, strict=True)]

    if "eager" in programs[0].transformations:
        functions, run = [program.function for program in programs], together
    else:
        # Where XLA does the sums, it is tested as users run it.
        options = {} if backend.name in ("xla", "auto") else quick_compilation()
        run = jax.jit(together).lower(arguments).compile(options)
        arguments = jax.device_put(arguments)
    runs = [{} for _ in programs]
    for isa in isas_of(backend):
        with using(isa):
            results = jax.device_get(run(arguments))
            for own, result, jaxpr in zip(runs, results, jaxprs, strict=True):
                own[isa or _platform()] = result, _kernels(jaxpr)
    return runs


def _judge(program, runs, backend):
    outcome = Outcome()
    kernels = [name for _, names in runs.values() for name in names]
    winograd = program.fast_math and any("Winograd" in name for name in kernels)
    program.layer.allow(winograd=winograd, tensor_cores=_platform() != "cpu")
    for name, (estimate, dtype) in program.expected().items():
        seen = set()
        for isa, (results, own) in runs.items():
            if (bits := results[name].tobytes()) in seen:
                continue
            seen.add(bits)
            with np.errstate(all="ignore"):
                if problem := disagreement(results[name], estimate, dtype):
                    problem = f"{name} {problem}, on {isa} in {own}"
                    outcome.failures = [failure(program.seed, backend.name, problem)]
        radius = np.broadcast_to(estimate.radius, estimate.value.shape)
        outcome.counts["elements", "that must be exact"] += int((radius == 0).sum())
        outcome.counts["elements", "left open"] += int(np.isinf(radius).sum())
        outcome.counts["elements", "in all"] += radius.size
    outcome.counts.update((name, isa) for isa, (_, names) in runs.items() for name in names)
    outcome.counts.update((f"backend {backend.name}", isa) for isa in runs)
    outcome.counts["operation", program.layer.operation.name] += 1
    outcome.counts["transformation", "+".join(program.transformations) or "jit"] += 1
    return outcome


def _check_together(programs, backend):
    outcome = Outcome()
    try:
        runs = _run(programs, backend)
    except Exception:
        if len(programs) == 1:
            problem = traceback.format_exc(limit=-3, chain=False)
            return Outcome([failure(programs[0].seed, backend.name, problem)])
        for program in programs:
            outcome.add(_check_together([program], backend))
        if not outcome.failures:
            raise
    else:
        for program, own in zip(programs, runs, strict=True):
            outcome.add(_judge(program, own, backend))
    return outcome


def check(seeds, backend: Backend):
    """Runs the cases of `seeds`, and describes each that fails."""
    outcome, groups = Outcome(), collections.defaultdict(list)
    for program in map(Program, seeds):
        if program.needs_x64 and backend.has_gpu_kernels:
            outcome.counts["skipped", f"{backend.name}: the GPU kernels have no float64"] += 1
        else:
            groups[program.needs_x64, "eager" in program.transformations].append(program)
            outcome.counts["cases", backend.name] += 1
    with xdnn.use_backend(backend.name), without_tf32():
        for (x64, _), programs in groups.items():
            with jax.enable_x64(x64):
                outcome.add(_check_together(programs, backend))
    return outcome
