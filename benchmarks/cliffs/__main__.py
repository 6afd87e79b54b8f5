"""`accelerate` beside `jax.jit` on random problems: lists those where it loses most."""

from __future__ import annotations

import argparse
import functools
import re
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_xpu_dnn as xdnn
from benchmarks import common
from benchmarks.cliffs.drawing import FORWARD, INSIDE_GRAD, TYPES, Problem
from benchmarks.cliffs.problems import draw_problems
from models import timing

_LIMIT = 1.2
_SUSPECT = 1.1
_WORST_ROWS = 20

# Relative to the result's norm. Stock JAX adds some long sums up in order, and in their own type.
_TOLERANCES = {"f64": 1e-9, "f32": 2e-3, "int8": 1e-6, "bf16": 1e-1, "f16": 1e-1}


@functools.cache
def _noise() -> np.ndarray:
    return np.random.default_rng(0).standard_normal((1 << 20) + 7, np.float32)


def _operand(index: int, shape: Sequence[int], name: str) -> jax.Array:
    values = np.roll(_noise(), 1001 * index) * (20 if name == "int8" else 0.25)
    return jnp.asarray(np.resize(values[: np.prod(shape)].astype(TYPES[name]), shape))


def _lowered(problem: Problem, wrap: Callable[..., Any], operands: list[jax.Array]) -> Any:
    """The problem's program, with `wrap` where `accelerate` stands, and its arguments."""
    arguments = [x for index, x in enumerate(operands) if index != problem.constant]

    def function(*given: jax.Array) -> jax.Array:
        if (index := problem.constant) is not None:
            given = (*given[:index], operands[index], *given[index:])
        return problem.function(*given)

    def gradient(inner: Callable[..., jax.Array]) -> Callable[..., Any]:
        varied = [index for index, x in enumerate(arguments) if x.dtype != jnp.int8]
        return jax.grad(lambda *given: (inner(*given) ** 2).sum(), varied)

    if problem.order == INSIDE_GRAD:
        whole = gradient(wrap(function))
    else:
        whole = wrap(function if problem.order == FORWARD else gradient(function))
    return jax.jit(whole).lower(*arguments), arguments


def _instructions(compiled: Any) -> list[str]:
    """A compiled program without its names and source locations."""
    lines = (line for line in compiled.as_text().splitlines() if " = " in line)
    numbers: dict[str, str] = {}
    return [
        re.sub(
            r"%[\w.-]+",
            lambda name: numbers.setdefault(name[0], f"%{len(numbers)}"),
            re.sub(r", metadata=\{[^}]*\}", "", line),
        )
        for line in lines
    ]


def _difference(ours: Any, stock: Any) -> float:
    """The relative L2 distance over a sample of the elements that are finite in stock JAX."""
    samples = [
        [np.asarray(x).ravel()[:: x.size // 50_000 | 1] for x in jax.tree.leaves(results)]
        for results in (ours, stock)
    ]
    ours, stock = (np.concatenate([x.astype(np.float64) for x in sample]) for sample in samples)
    finite = np.isfinite(stock)
    error, size = (np.sqrt(np.square(x[finite]).sum()) for x in (ours - stock, stock))
    return float(error / size if size else error)


def _alternate(runs: Sequence[timing.Run], seconds: float) -> list[float]:
    """Median times from short turns. Both sides use XLA's threads, so neither waits for idle."""
    times: list[list[float]] = [[] for _ in runs]
    end = time.perf_counter() + seconds
    while len(times[0]) < 2 or time.perf_counter() < end:
        for run, taken in zip(runs, times, strict=True):
            turn_end = time.perf_counter() + seconds / 20
            taken.append(timing.once(run))
            while time.perf_counter() < turn_end:
                taken.append(timing.once(run))
    return [statistics.median(taken) for taken in times]


def compare(problem: Problem, options: argparse.Namespace) -> tuple[list[float] | None, bool]:
    """Our time and jit's, unless the two programs are one; and whether the results agree."""
    types = problem.operand_types
    with jax.enable_x64("f64" in types), xdnn.use_backend(options.backend):
        operands = list(map(_operand, range(len(types)), problem.shapes, types))
        lowered = [_lowered(problem, wrap, operands) for wrap in (xdnn.accelerate, jax.jit)]
        programs = [program.compile() for program, _ in lowered]
        if _instructions(programs[0]) == _instructions(programs[1]):
            return None, True
        runs = [functools.partial(program, *lowered[0][1]) for program in programs]
        agrees = _difference(*(run() for run in runs)) <= max(map(_TOLERANCES.get, types))
        # Noise seldom lasts, so a loss counts only if a longer measurement shows it again.
        for share in (0.05, 0.25, 1):
            times = _alternate(runs, share * options.seconds)
            if times[0] < _SUSPECT * times[1]:
                break
    return times, agrees


def _print_row(table: timing.Table, name: str, times: Sequence[float]) -> None:
    table.row(name, *(f"{time * 1e3:.3f}" for time in times), f"{times[0] / times[1]:.2f}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.parser(__doc__, peers=False)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=400, help="of the problems that are drawn")
    options = parser.parse_args(argv)
    problems = common.select(draw_problems(options.seed, options.count), options.rows)
    common.heading(f"Random problems of seed {options.seed}, in milliseconds", options)
    header = ["problem", "ours", "jit", "ours / jit"]
    table = timing.Table(header, (problem.name for problem in problems))
    measured, wrong = {}, []
    for problem in problems:
        times, agrees = compare(problem, options)
        if times is not None:
            measured[problem.name] = times
            _print_row(table, problem.name, times)
        if not agrees:
            wrong.append(problem.name)

    ratios = {name: ours / stock for name, (ours, stock) in measured.items()}
    print(f"\n{len(problems) - len(ratios)} of {len(problems)} compile to jit's own program.")
    if ratios:
        worst = sorted(ratios, key=ratios.get, reverse=True)[:_WORST_ROWS]
        print(f"Over {_LIMIT} times jit's time: {sum(x > _LIMIT for x in ratios.values())}.\n")
        table = timing.Table(header, worst)
        for name in worst:
            _print_row(table, name, measured[name])
        timing.summary("Our time over jit's, where the programs differ", ratios, max)
    if wrong:
        raise SystemExit("The results differ from jit's in:\n" + "\n".join(wrong))


if __name__ == "__main__":
    main()
