"""Runs whole programs under `accelerate`, and judges their errors by those of `jax.jit`.

Errors are distances from the program's float64 definition. Ours may be a few times jit's. Since
jit's may be small by luck, the effect of imitated rounding counts as its least. What a kink or tie
adds is allowed only in the results where `rounding.py` finds one that rounding can decide.
"""

import dataclasses
import traceback
from collections.abc import Callable

import jax
import numpy as np

import jax_xpu_dnn as xdnn
from jax_xpu_dnn.operations.packed import Packed
from jax_xpu_dnn.transform.graph.graph import distinct
from jax_xpu_dnn.transform.passes.contractions import call_of
from tests.fuzz.checks import Outcome, isas_of, quick_compilation, using
from tests.fuzz.whole import rounding
from tests.fuzz.whole.programs import Program
from tests.harness import BF16, without_tf32
from tests.oracle import real

_TIMES_JIT = 4
_TIMES_THE_JUMPS = 2

# The first finds a small error in many elements, and the second a large one in a few.
_NORMS = {"L2": lambda x: np.linalg.norm(x.ravel()), "largest": lambda x: abs(x).max(initial=0)}


def _options(program):
    """Optimizing a small program's machine code would take longer than running it."""
    return {} if program.is_large else quick_compilation()


class _Expected:
    """One result: its true value, and how far from that it may be."""

    def __init__(self, stock, true, smooth, jumps, *, exact):
        self.stock, self.true = stock, true
        error = np.nan_to_num(real(stock) - true, nan=0, posinf=0, neginf=0)
        # A sample with NaN says nothing about rounding, and so allows none.
        smooth, jumps = ([np.nan_to_num(x) for x in samples] for samples in (smooth, jumps))
        self.bounds = {
            name: _TIMES_JIT * max(map(norm, [error, *smooth]))
            + _TIMES_THE_JUMPS * max(map(norm, jumps))
            for name, norm in _NORMS.items()
        }
        # Where no rounding has any effect, a program of exact blocks has but one right value.
        self.is_exact = exact & ~np.any([error, *smooth, *jumps], axis=0)

    def disagreement(self, ours):
        if (ours.shape, ours.dtype) != (self.stock.shape, self.stock.dtype):
            return f"is {jax.typeof(ours)}, and not {jax.typeof(self.stock)}"
        error = real(ours) - self.true
        if wrong := np.count_nonzero(error[self.is_exact]):
            return f"has {wrong} wrong elements among those that need no rounding"
        for name, norm in _NORMS.items():
            if not norm(error) <= self.bounds[name]:
                return (
                    f"has the {name} error {norm(error):.3g}, where jit has "
                    f"{norm(real(self.stock) - self.true):.3g}, the bound is "
                    f"{self.bounds[name]:.3g} and the value's own norm {norm(self.true):.3g}"
                )
        return None

    @property
    def tightness(self):
        """The L2 bound as a share of the value, for the report of how much was really checked."""
        size = _NORMS["L2"](self.true)
        if size < 1e-10 < self.bounds["L2"]:
            return (
                "none, for a zero up to rounding"  # Such as the gradient of a bias before a norm.
            )
        shares = (0, 1e-5, 1e-4, 1e-2, 0.25)
        return next((f"at most {x:g}" for x in shares if self.bounds["L2"] <= x * size), "open")


def _expectations(program):
    """For each result, by name."""
    stock = jax.jit(program.stock).lower(program.arrays).compile(_options(program))
    results = jax.tree.leaves_with_path(jax.device_get(stock(program.arrays)))
    with jax.enable_x64(True):
        arrays = jax.device_put(jax.tree.map(real, program.arrays))
        run = jax.jit(program.definition).lower(arrays, np.zeros(2)).compile(_options(program))
        true, smooth, jumps = rounding.deviations(
            lambda noise: jax.tree.leaves(jax.device_get(run(arrays, noise))),
            rounding.exaggeration(program.plan.dtypes),
        )
    return {
        jax.tree_util.keystr(path): _Expected(
            value, true[i], [x[i] for x in smooth], [x[i] for x in jumps], exact=program.plan.exact
        )
        for i, (path, value) in enumerate(results)
    }


def rewrites(jaxpr):
    """What the passes made of a program, to show that the programs reach them."""
    for eqn in distinct(jaxpr.eqns):
        if call := call_of(eqn):
            yield "calls", "packed " * isinstance(call.problem, Packed) + call.problem.name
            yield from (("fused steps", step.name) for step in call.steps)


def _problems(program, backend, runs, counts):
    expected = _expectations(program)
    precision = "bf16" if BF16 in program.plan.dtypes else "f32"
    counts.update((f"relative bounds in {precision}", x.tightness) for x in expected.values())
    for how, results in runs(program, backend, counts):
        for (name, wanted), ours in zip(expected.items(), jax.tree.leaves(results), strict=True):
            if problem := wanted.disagreement(ours):
                yield f"under {how}, result {name} {problem}"


@dataclasses.dataclass(frozen=True)
class Suite:
    option: str  # Of the command line.
    draw: Callable  # Gives the program of a seed.
    runs: Callable  # Of a program, a backend and counts. Yields how it ran, and its results.
    CASES_PER_TASK = 2

    def failure(self, seed, backend, problem):
        return (
            f"program {seed} on {backend}: {problem}\n  {self.draw(seed)}\n"
            f"  python -m tests.fuzz --{self.option} --seed {seed} --cases 1 --backends {backend}"
        )

    def check(self, seeds, backend):
        """Runs the programs of `seeds`, and describes each that fails."""
        outcome = Outcome()
        for seed in seeds:
            program = self.draw(seed)
            outcome.counts["cases", backend.name] += 1
            outcome.counts.update(("blocks", name) for name in program.plan.blocks)
            try:
                with without_tf32():
                    problem = next(_problems(program, backend, self.runs, outcome.counts), None)
            except Exception:
                problem = traceback.format_exc(limit=-4, chain=False)
            if problem:
                outcome.failures.append(self.failure(seed, backend.name, problem))
        return outcome


def _accelerated_runs(program, backend, counts):
    for order, function in program.accelerated().items():
        with xdnn.use_backend(backend.name):
            traced = jax.jit(function).trace(program.arrays)
            # Where XLA does some of the sums, it is tested as users run it.
            run = traced.lower().compile(_options(program) if backend.name != "auto" else {})
        counts.update([("order", order), *rewrites(traced.jaxpr)])
        for isa in isas_of(backend):
            with using(isa):
                results = jax.device_get(run(program.arrays))
            yield f"{order} on {isa}", results


SUITE = Suite("whole", Program, _accelerated_runs)
