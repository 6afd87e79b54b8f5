"""The derivatives of a call: those that its problem states, and those of its steps.

The steps are differentiated in plain JAX. So a training step runs a layer's three contractions,
and only the first of them is fused.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from jax_xpu_dnn.core import epilogue
from jax_xpu_dnn.core.call import Call
from jax_xpu_dnn.core.epilogue import Step
from jax_xpu_dnn.core.problem import Inputs, Problem, Run, Unknown
from jax_xpu_dnn.core.quantized import NO_DERIVATIVE

Bind = Callable[..., list[jax.Array]]


def _runner(bind: Bind, call: Call) -> Run:
    def run(problem: Problem, inputs: Inputs, out_dtype: np.dtype[Any]) -> list[jax.Array]:
        bare = dataclasses.replace(
            call, problem=problem, out_dtype=out_dtype, steps=(), keep_accumulator=False
        )
        bare, operands = bare.join(inputs)
        return bind(bare, *operands)

    return run


def _is_affine(steps: Sequence[Step], varied: Sequence[bool]) -> bool:
    """Whether the chain's derivative is the same for every accumulator."""
    return all(
        step.name in ("add", "sub", "sum")
        or (step.name in ("mul", "div", "linear", "dropout") and not any(operands_vary))
        for step, operands_vary in epilogue.with_operands(steps, varied)
    )


def _partial_jvp(function: Callable[..., Any], primals: Sequence[Any], dots: Sequence[Any]) -> Any:
    """`jax.jvp` in those arguments whose tangent is not None."""
    varied = {index: dot for index, dot in enumerate(dots) if dot is not None}

    def of_varied(values: dict[int, jax.Array]) -> Any:
        return function(*map(values.get, range(len(primals)), primals))

    return jax.jvp(of_varied, ({index: primals[index] for index in varied},), (varied,))


def _with_scales_as_steps(bind: Bind, call: Call, *operands: jax.Array) -> list[jax.Array]:
    call, converted = call.with_scales_as_steps(operands)
    return bind(call, *converted)


def _results_and_tangents(
    bind: Bind, call: Call, primals: Sequence[jax.Array], dots: Sequence[Any]
) -> tuple[list[jax.Array], list[Any]]:
    (inputs, operands), (input_dots, operand_dots) = call.split(primals), call.split(dots)
    input_dots = tuple(dot if jax.tree.leaves(dot) else None for dot in input_dots)
    varied, real_type = [dot is not None for dot in operand_dots], call.real_type(primals)

    # The accumulator is stored only if the result cannot stand in for it. After a final ReLU the
    # result's sign is enough, except in f16, where small positive values round to zero.
    masked = (
        call.steps[-1:] == (Step("relu"),)
        and call.out_dtype != jnp.float16
        and _is_affine(call.steps[:-1], varied)
    )
    steps = call.steps[:-1] if masked else call.steps
    stored = call.keep_accumulator or not _is_affine(steps, varied)
    results = bind(dataclasses.replace(call, keep_accumulator=stored), *primals)
    kept = results.pop() if stored else None

    before_steps, *others = (
        call.problem.tangents(call, inputs, input_dots, results, _runner(bind, call))
        if any(dot is not None for dot in input_dots)
        else [None] * len(results)
    )
    dot = before_steps
    if before_steps is not None and (call.steps or call.keep_accumulator):
        dot = before_steps = before_steps.astype(real_type)
    if steps:
        accumulator = jnp.zeros_like(results[0], real_type) if kept is None else kept
        _, dot = _partial_jvp(
            lambda v, *rest: epilogue.apply(steps, v, rest),
            [accumulator, *operands],
            [before_steps, *operand_dots],
        )
    if dot is not None:
        dot = (jnp.where(results[0] > 0, dot, 0) if masked else dot).astype(call.out_dtype)
    if kept is not None and call.keep_accumulator:
        return [*results, kept], [dot, *others, before_steps]
    return results, [dot, *others]


def jvp(bind: Bind, primals: Any, tangents: Any, call: Call) -> tuple[list[jax.Array], list[Any]]:
    if any(step.name == "quantize" for step in call.steps):
        raise TypeError(NO_DERIVATIVE)
    dots = [None if isinstance(x, ad.Zero) or x.dtype == jax.dtypes.float0 else x for x in tangents]
    if not jnp.issubdtype(call.out_dtype, jnp.floating) or all(dot is None for dot in dots):
        results = bind(call, *primals)
        result_dots: list[Any] = [None] * len(results)
    elif call.has_scales:
        return _partial_jvp(lambda *x: _with_scales_as_steps(bind, call, *x), primals, dots)  # type: ignore[no-any-return]
    else:
        results, result_dots = _results_and_tangents(bind, call, primals, dots)
    return results, [
        ad.Zero(jax.typeof(result).to_tangent_aval()) if dot is None else dot
        for result, dot in zip(results, result_dots, strict=True)
    ]


def _unfused(bind: Bind, call: Call, operands: Sequence[jax.Array]) -> list[jax.Array]:
    """The call's results, with its steps in plain JAX."""
    call, operands = call.with_scales_as_steps(operands)
    (inputs, step_operands), real_type = call.split(operands), call.real_type(operands)
    is_narrow = all(x is None or x.dtype == call.out_dtype for x in inputs)
    run = _runner(bind, call)
    first, *others = run(call.problem, inputs, call.out_dtype if is_narrow else real_type)
    accumulator = first.astype(real_type)
    result = epilogue.apply(call.steps, accumulator, step_operands).astype(call.out_dtype)
    return [result, *others] + [accumulator] * call.keep_accumulator


def transpose(bind: Bind, cts: Sequence[Any], *operands: Any, call: Call) -> list[Any]:
    if all(isinstance(ct, ad.Zero) for ct in cts):
        return [None] * len(operands)
    cts = [*map(ad.instantiate_zeros, cts)]
    unknowns = {index: x.aval for index, x in enumerate(operands) if ad.is_undefined_primal(x)}

    def filled(values: dict[int, Any]) -> list[Any]:
        return [*map(values.get, range(len(operands)), operands)]

    # Only `jax.linear_transpose` and custom rules bring steps or scales here, and linear ones.
    if call.steps or call.has_scales or call.keep_accumulator:
        (found,) = jax.linear_transpose(lambda x: _unfused(bind, call, filled(x)), unknowns)(cts)
    else:
        inputs = call.inputs(filled({i: Unknown(x.shape, x.dtype) for i, x in unknowns.items()}))
        per_input = call.problem.cotangents(call, inputs, cts, _runner(bind, call))
        found = dict(enumerate(call.for_each_leaf(per_input)))
    return [found[index] if index in unknowns else None for index in range(len(operands))]
