"""The pass that makes one step each of an activation and of its backward pass.

    before:  x = matmul(a, w) + bias;  s = sigmoid(x);  y = x * s
             dx = dy * s + x * dy * (s * (1 - s))
    after:   x = matmul(a, w) + bias;  y = elementwise(x, steps=[silu])
             dx = elementwise(dy, x, steps=[silu_gradient])

Only x then lives from one pass to the other, and `fusion` moves the steps into the calls that give
x and dy. On an NVIDIA GPU, XLA fuses these loops well, except for the exact GELU in 16 bits: it
stores two more arrays for the backward pass, and takes long over `erfc`.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jax_xpu_dnn import compat, primitives
from jax_xpu_dnn.core.epilogue import Step
from jax_xpu_dnn.core.types import accumulator_type
from jax_xpu_dnn.operations.elementwise import one_step
from jax_xpu_dnn.transform.context import Context
from jax_xpu_dnn.transform.graph.backward import Backward, Finder
from jax_xpu_dnn.transform.graph.graph import Atom, Graph, Replacement, aval, rebuild, variables
from jax_xpu_dnn.transform.graph.numbering import addends
from jax_xpu_dnn.transform.passes.contractions import call_of
from jax_xpu_dnn.transform.passes.epilogues import chains
from jax_xpu_dnn.transform.passes.epilogues.chains import Chain
from jax_xpu_dnn.transform.patterns import activations
from jax_xpu_dnn.transform.patterns.activations import Found

# A bias and a batch norm are four steps, with a move or a cast around each.
_MOST_EQUATIONS = 12


def _run(step: Step, alpha: float | None, backend: str, v: jax.Array, *x: jax.Array) -> jax.Array:
    real_type = accumulator_type(v.dtype)
    alphas = [] if alpha is None else [jnp.full((1,) * v.ndim, alpha, real_type)]
    call, operands = one_step(step, backend, v, *x, *alphas)
    return primitives.bind(call, *operands)


def _run_backward(
    step: Step, alpha: float | None, backend: str, seed: jax.Array, x: jax.Array, *others: jax.Array
) -> jax.Array:
    return functools.reduce(lax.add, others, _run(step, alpha, backend, seed, x))


def _first_shared(graph: Graph, call: JaxprEqn) -> Var:
    """The first value after a call that has several users. An activation's input has."""
    chain = Chain.of(call)
    while len(chain.eqns) < _MOST_EQUATIONS and len(users := graph.users(chain.result)) == 1:
        if (longer := chains.with_user(graph, chain, users[0])) is None:
            break
        chain = longer
    return chain.result


def _other_addends(graph: Graph, total: Var, parts: Sequence[Var]) -> list[Atom]:
    others = addends(graph, total) if parts else []
    for part in parts:
        others.remove(part)
    return others


def _is_whole(
    graph: Graph, x: Var, forward: Sequence[JaxprEqn], passes: Sequence[Backward]
) -> bool:
    """Whether calls could stand for both passes, and nothing else needs a value from within."""
    inside = {id(eqn) for eqns in (forward, *(each.eqns for each in passes)) for eqn in eqns}
    ends = [forward[-1].outvars[0], *(found.value for each in passes for found in each.cotangents)]
    inner = (user for eqn in forward[:-1] for user in graph.users(eqn.outvars[0]))
    return (
        all(id(user) in inside for user in inner)
        and all(aval(end) == aval(x) for end in ends)
        and all(aval(each.seed).dtype == aval(x).dtype for each in passes)
    )


def _replacements(
    graph: Graph, finder: Finder, x: Var, found: Found, backend: str, taken: set[Var]
) -> list[Replacement]:
    activation, forward = found
    if aval(x).weak_type or (gradient := Step(activation.name).gradient) is None:
        return []
    passes = finder.find(forward, [x])
    pairs = [(each.seed, cotangent) for each in passes for cotangent in each.cotangents]
    results = [forward[-1].outvars[0], *(cotangent.value for _, cotangent in pairs)]
    is_free = taken.isdisjoint(results) and len(set(results)) == len(results)
    if not pairs or not is_free or not _is_whole(graph, x, forward, passes):
        return []
    taken.update(results)
    run = functools.partial(_run, Step(activation.name), activation.alpha, backend)
    back = functools.partial(_run_backward, gradient, activation.alpha, backend)
    # A ReLU's result has the sign of x, and the next layer keeps it anyway.
    saved = results[0] if activation.name == "relu" and aval(x).dtype != jnp.float16 else x
    return [Replacement(forward[-1], run, [x])] + [
        Replacement(
            graph.eqns[graph.defined_at(cotangent.value)],
            back,
            [seed, saved, *_other_addends(graph, cotangent.value, cotangent.parts)],
        )
        for seed, cotangent in pairs
    ]


def _before_error_functions(graph: Graph) -> Iterator[Var]:
    """The 16-bit values that a sign and a scale may take to `erf` or `erfc`, the earliest first."""
    for eqn in graph.eqns:
        if compat.known_name(eqn) in ("erf", "erfc") and aval(eqn.invars[0]).dtype.itemsize == 2:
            values = [*variables(eqn.invars)]
            for _ in range(2):
                producers = filter(None, map(graph.producer, values))
                values = [var for each in producers for var in variables(each.invars)]
                yield from values


def _exact_gelus(graph: Graph, backend: str) -> list[Replacement]:
    finder, taken, replacements = Finder(graph), set[Var](), list[Replacement]()
    for x in dict.fromkeys(_before_error_functions(graph)):
        found = activations.find(graph, x)
        if found is None or found[0].name != "gelu_erf":
            continue
        if _is_whole(graph, x, found[1], []) and not aval(x).weak_type:  # It has no backward pass.
            run = functools.partial(_run, Step("gelu_erf"), None, backend)
            replacements.append(Replacement(found[1][-1], run, [x]))
        else:
            replacements += _replacements(graph, finder, x, found, backend, taken)
    return replacements


def replace(graph: Graph, context: Context) -> Graph:
    if context.fuses and context.runs_on_cuda_by_choice:
        return rebuild(graph, _exact_gelus(graph, context.backend))
    if not (context.fuses and context.runs_on_cpu_kernels):
        return graph
    finder, taken = Finder(graph), set[Var]()
    calls = (eqn for eqn in graph.eqns if (call := call_of(eqn)) and chains.takes_steps(call))
    replacements: list[Replacement] = []
    for x in dict.fromkeys(_first_shared(graph, eqn) for eqn in calls):
        # The longest may be part of a derivative, as a sigmoid is of that of softplus.
        found = activations.find_all(graph, x)
        options = (_replacements(graph, finder, x, each, context.backend, taken) for each in found)
        replacements += next(filter(None, options), [])
    return rebuild(graph, replacements)
