"""Compiles and runs a program, for what each of its equations costs."""

from __future__ import annotations

import collections
import functools
import itertools
import re
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import jaxpr_as_fun

from jax_xpu_dnn import compat
from jax_xpu_dnn.backends import cpu, spares
from jax_xpu_dnn.profiling import timeline
from jax_xpu_dnn.transform.graph.graph import variables
from jax_xpu_dnn.transform.inspection import Traced
from jax_xpu_dnn.transform.memory.keeper import Keeper
from jax_xpu_dnn.transform.memory.pool import Claim

_SCOPE = "xdnn_equation_"
_NUMBER = re.compile(_SCOPE + r"(\d+)")

# They run other instructions, or pass on tuples of arrays that they do not touch.
_CONTAINERS = ("while", "conditional", "call")
_PRODUCTS = ("dot", "convolution")

_WARM_UPS = 2


class Cost(NamedTuple):
    """That of one of XLA's instructions, in one run of the program."""

    equation: int | None  # Its position, with each equation before those within it.
    instruction: str
    target: str  # That of a custom call, or "".
    executions: int
    seconds: float
    bytes: int


class Measurement(NamedTuple):
    costs: list[Cost]
    seconds: float  # Of a whole call, without the profiler.


class _Compiled:
    """Stands for a jitted function that gets one kind of arguments, and keeps its executable."""

    def __init__(self, jitted: Any, called: list[Any]) -> None:
        self.trace, self._called = jitted.trace, called
        self._executable: Any = None

    def __call__(self, *args: Any) -> Any:
        self._executable = self._executable or self.trace(*args).lower().compile()
        self._called[:] = [self._executable]
        return self._executable(*args)


def _numbered(jaxpr: Any) -> tuple[Any, list[Any]]:
    """The jaxpr with each equation's position in its scope, and the equations in that order."""
    eqns = []

    def number(eqn: Any) -> Any:
        eqns.append(eqn)
        return compat.in_scope(eqn, f"{_SCOPE}{len(eqns) - 1}")

    return compat.map_equations(jaxpr, number), eqns


def _equations(instructions: Sequence[compat.Instruction], eqns: Sequence[Any]) -> dict[str, int]:
    """By instruction. A fusion counts for its matmul or convolution, or else for its result."""
    found: dict[str, int] = {}
    products = {x.name: [y for y in (*x.fused, x) if y.opcode in _PRODUCTS] for x in instructions}
    for each in instructions:
        scopes = (x.scopes for x in (*each.fused, each, *products[each.name]))
        if numbers := [number for x in scopes for number in _NUMBER.findall(x)]:
            found[each.name] = int(numbers[-1])
    # XLA's own copies and conversions count for the equation that reads them, or that they read.
    for each in reversed(instructions):
        if each.name in found:
            for operand in each.operands:
                found.setdefault(operand, found[each.name])
    for each in instructions:
        if known := [found[x] for x in each.operands if x in found]:
            found.setdefault(each.name, known[0])
    # Where XLA joins a product and the transpose after it, that has the names of the transpose.
    producers: dict[Any, int] = {}
    transposed = {}
    for position, eqn in enumerate(eqns):
        if eqn.primitive.name == "transpose":
            transposed[position] = producers.get(next(variables(eqn.invars), None), position)
        producers |= dict.fromkeys(eqn.outvars, position)
    return {name: transposed.get(x, x) if products.get(name) else x for name, x in found.items()}


def _costs(text: str, events: Sequence[compat.Event], eqns: Sequence[Any]) -> list[Cost]:
    instructions = {each.name: each for each in compat.instructions(text)}
    containers = {name for name, x in instructions.items() if x.opcode in _CONTAINERS}
    by_run = collections.defaultdict[int, dict[str, float]](lambda: collections.defaultdict(float))
    for event, share in zip(events, timeline.shares(events, containers), strict=True):
        by_run[event.run][event.instruction] += share * 1e-9
    equations, costs = _equations([*instructions.values()], eqns), []
    counts = collections.Counter(x.instruction for x in events if x.starts_execution)
    for name, count in counts.items():
        executions, size = -(-count // len(by_run)), 0
        target = instructions[name].target if name in instructions else ""
        if target == spares.TARGET:  # It only returns the kept memory.
            continue
        if name in instructions and name not in containers:
            arrays = {name, *instructions[name].operands}
            size = sum(instructions[x].size for x in arrays if x in instructions)
        seconds = statistics.median(run[name] for run in by_run.values())
        costs.append(
            Cost(equations.get(name), name, target, executions, seconds, size * executions)
        )
    return costs


def measure(traced: Traced, *, runs: int, keeps_memory: bool, is_frozen: bool) -> Measurement:
    """The constants of a frozen function are its weights, which its programs take as arguments."""
    (jaxpr, eqns), operands = _numbered(traced.jaxpr), traced.operands
    function: Callable[..., Any] = jaxpr_as_fun(jaxpr)
    if is_frozen:
        function, constants = compat.with_constants_as_inputs(jaxpr)
        operands = [*constants, *operands]
    # NumPy arrays would be copied in every run.
    operands = [x if isinstance(x, jax.Ref) else jax.device_put(x) for x in operands]
    called: list[Any] = []

    def compiled(run: Callable[..., Any], **options: Any) -> _Compiled:
        def xdnn_profiled(*args: Any) -> Any:
            return run(*args)

        return _Compiled(compat.jit(xdnn_profiled, **options), called)

    call: Callable[[], Any] = functools.partial(plain := compiled(function), *operands)
    if keeps_memory and traced.target.platform == "cpu" and not cpu.extension.error:
        with_spares = functools.partial(compiled, donate_argnums=0)
        keeper = Keeper(plain, with_spares, goes_with_function=False)
        call = functools.partial(keeper.call, operands, {}, operands, Claim())

    ends = [time.perf_counter()]
    for _ in range(_WARM_UPS + runs):
        jax.block_until_ready(call())
        ends.append(time.perf_counter())
    seconds = statistics.median(end - start for start, end in itertools.pairwise(ends[_WARM_UPS:]))
    if traced.target.platform != "cpu":
        one_by_one = compiled(function, compiler_options=compat.WITHOUT_COMMAND_BUFFERS)
        call = functools.partial(one_by_one, *operands)
        jax.block_until_ready(call())
    events = compat.record_events("jit_xdnn_profiled", call, runs)
    return Measurement(_costs(called[0].as_text(), events, eqns), seconds)
