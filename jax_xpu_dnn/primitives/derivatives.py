"""The derivatives of a call: those that its problem states, and those of its steps.

A call keeps the value before its first step that is not affine. If that step is an activation, its
derivative is an elementwise call, which `accelerate` can fuse into the call that gives the
cotangent. All other steps are differentiated in plain JAX.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from jax_xpu_dnn.core import epilogue
from jax_xpu_dnn.core.call import Call, Kept
from jax_xpu_dnn.core.epilogue import Step
from jax_xpu_dnn.core.problem import Inputs, Problem, Run, Unknown
from jax_xpu_dnn.core.quantized import NO_DERIVATIVE
from jax_xpu_dnn.operations.elementwise import Elementwise, one_step
from jax_xpu_dnn.primitives import biases

Bind = Callable[..., list[jax.Array]]


class _Link(NamedTuple):
    """A step, its operands, and their tangents or None."""

    step: Step
    operands: list[jax.Array]
    dots: list[jax.Array | None]

    @property
    def varies(self) -> bool:
        return any(dot is not None for dot in self.dots)

    @property
    def is_affine(self) -> bool:
        """Whether its derivative is the same for every value."""
        name = self.step.name
        scales = self.step.is_gradient or name in ("mul", "div", "linear", "dropout")
        return name in ("add", "sub", "sum") or (scales and not self.varies)


def runner(bind: Bind, call: Call, *bias: jax.Array) -> Run:
    """Its calls have no steps, except to add a bias that is given."""
    steps = (Step("add"),) * len(bias)

    def run(problem: Problem, inputs: Inputs, out_dtype: np.dtype[Any]) -> list[jax.Array]:
        bare = dataclasses.replace(
            call, problem=problem, out_dtype=out_dtype, steps=steps, kept=None, uncast_dtype=None
        )
        bare, operands = bare.join(inputs, bias)
        return bind(bare, *operands)

    return run


def _partial_jvp(function: Callable[..., Any], primals: Sequence[Any], dots: Sequence[Any]) -> Any:
    """`jax.jvp` in those arguments whose tangent is not None."""
    varied = {index: dot for index, dot in enumerate(dots) if dot is not None}

    def of_varied(values: dict[int, jax.Array]) -> Any:
        return function(*map(values.get, range(len(primals)), primals))

    return jax.jvp(of_varied, ({index: primals[index] for index in varied},), (varied,))


def _with_scales_as_steps(bind: Bind, call: Call, *operands: jax.Array) -> list[jax.Array]:
    call, converted = call.with_scales_as_steps(operands)
    return bind(call, *converted)


def _alone(bind: Bind, call: Call, step: Step, *arrays: jax.Array) -> jax.Array:
    elementwise, operands = one_step(step, call.backend, *arrays)
    return bind(elementwise, *operands)[0]


def _to_keep(call: Call, primals: Sequence[jax.Array], links: Sequence[_Link]) -> Kept | None:
    """The value from which the steps' derivatives follow, if they need one."""
    curved = next((i for i, link in enumerate(links) if not link.is_affine), len(links))
    real_type, rest = call.real_type(primals), links[curved:]
    if call.kept:
        return Kept(min(curved, call.kept.after), real_type)
    if not rest:
        return None
    # f16 would overflow, and a kink could change sides.
    first = rest[0].step
    is_smooth = first.is_smooth_activation and not first.is_gradient and not rest[0].varies
    # A quantized factor's scale is no gate: its gradient is a long sum that mostly cancels.
    is_gate = first.name == "mul" and not (call.is_quantized and curved == 0)
    is_narrow = (
        (call.uncast_dtype or call.out_dtype) == jnp.bfloat16
        and (primals[0].dtype == jnp.bfloat16 or call.rounds_factors)
        and (is_smooth or is_gate)
        and all(link.is_affine or link.step.name == "mul" for link in rest[1:])
    )
    return Kept(curved, np.dtype(jnp.bfloat16) if is_narrow else real_type)


def _through(links: Sequence[_Link], v: jax.Array, dot: jax.Array | None) -> tuple[jax.Array, Any]:
    """A value and its tangent after these steps, in plain JAX."""
    steps, operands = [x.step for x in links], [array for x in links for array in x.operands]
    dots = [dot, *(each for link in links for each in link.dots)]
    if not links or all(each is None for each in dots):
        return epilogue.apply(steps, v, operands), dot
    return _partial_jvp(lambda v, *rest: epilogue.apply(steps, v, rest), [v, *operands], dots)  # type: ignore[no-any-return]


def _from_kept(
    bind: Bind, call: Call, links: Sequence[_Link], x: jax.Array, dot: Any, real_type: Any
) -> Any:
    """The tangent after these steps, from the kept value x and the tangent before them."""
    first, *rest = links
    if first.step.gradient is None or first.varies or dot is None:
        return _through(links, x.astype(real_type), dot)[1]
    dot = _alone(bind, call, first.step.gradient, dot.astype(x.dtype), x, *first.operands)
    if not all(link.is_affine for link in rest):
        x = _alone(bind, call, first.step, x, *first.operands)
    return _through(rest, x.astype(real_type), dot.astype(real_type))[1] if rest else dot


def _results_and_tangents(
    bind: Bind, call: Call, primals: Sequence[jax.Array], dots: Sequence[Any]
) -> tuple[list[jax.Array], list[Any]]:
    (inputs, operands), (input_dots, operand_dots) = call.split(primals), call.split(dots)
    input_dots = tuple(dot if jax.tree.leaves(dot) else None for dot in input_dots)
    pairs = (epilogue.with_operands(call.steps, each) for each in (operands, operand_dots))
    links = [_Link(step, own, its) for (step, own), (_, its) in zip(*pairs, strict=True)]
    real_type, kept = call.real_type(primals), _to_keep(call, primals, links)

    # After a final ReLU the result's sign is enough, except in f16, where small positive values
    # round to zero.
    start = kept.after if kept else len(links)
    masked = (
        call.steps[start:] == (Step("relu"),) and not call.kept and call.out_dtype != jnp.float16
    )
    results = bind(dataclasses.replace(call, kept=None if masked else kept), *primals)
    x = results.pop() if kept and not masked else results[0]

    uncast = dataclasses.replace(call, out_dtype=call.uncast_dtype or call.out_dtype)
    # The tangent of a value that is kept before the bias must not have that of the bias.
    weights = biases.weights_of(call, inputs, operands) if start else None
    if weights is not None and input_dots[weights] is not None and links[0].varies:
        with_bias = runner(bind, call, *links[0].dots)  # type: ignore[arg-type]
        dot = biases.tangent(uncast, inputs, input_dots, weights, runner(bind, call), with_bias)
        links[0] = links[0]._replace(dots=[None])
        others: list[Any] = []
    elif any(dot is not None for dot in input_dots):
        dot, *others = call.problem.tangents(
            uncast, inputs, input_dots, results, runner(bind, call)
        )
    else:
        dot, *others = [None] * len(results)
    if dot is not None and (links or kept):
        dot = dot.astype(real_type)
    if start:
        _, dot = _through(links[:start], jnp.zeros_like(results[0], real_type), dot)
    if call.kept:
        x, dot = _through(links[start : call.kept.after], x, dot)
        results.append(x.astype(call.kept.dtype))
        others.append(None if dot is None else dot.astype(call.kept.dtype))
        start = call.kept.after
    if links[start:]:
        dot = _from_kept(bind, call, links[start:], x, dot, real_type)
    return results, [None if dot is None else dot.astype(call.out_dtype), *others]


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
    run = runner(bind, call)
    first, *others = run(call.problem, inputs, call.out_dtype if is_narrow else real_type)
    accumulator = first.astype(real_type)
    result = epilogue.apply(call.steps, accumulator, step_operands).astype(call.out_dtype)
    return [result, *others, *call.kept_value(accumulator, step_operands)]


def transpose(bind: Bind, cts: Sequence[Any], *operands: Any, call: Call) -> list[Any]:
    if all(isinstance(ct, ad.Zero) for ct in cts):
        return [None] * len(operands)
    cts = [*map(ad.instantiate_zeros, cts)]
    unknowns = {index: x.aval for index, x in enumerate(operands) if ad.is_undefined_primal(x)}

    def filled(values: dict[int, Any]) -> list[Any]:
        return [*map(values.get, range(len(operands)), operands)]

    typed = filled({i: Unknown(x.shape, x.dtype) for i, x in unknowns.items()})
    # An activation's gradient only scales each element, so it is its own transpose.
    is_alone = isinstance(call.problem, Elementwise) and len(call.steps) == 1 and not call.kept
    found: dict[int, Any]
    if is_alone and call.steps[0].is_gradient and list(unknowns) == [0]:
        back = dataclasses.replace(call, out_dtype=unknowns[0].dtype, uncast_dtype=None)
        found = {0: bind(back, cts[0], *operands[1:])[0]}
    elif (
        len(call.steps) == 1
        and not call.kept
        and list(unknowns) == [biases.weights_of(call, *call.split(typed)), 2]
    ):
        found = biases.cotangents(call, *call.split(typed), cts[0], runner(bind, call))
    # Otherwise only `jax.linear_transpose` and custom rules bring steps or scales here.
    elif call.steps or call.has_scales or call.kept:
        (found,) = jax.linear_transpose(lambda x: _unfused(bind, call, filled(x)), unknowns)(cts)
    else:
        per_input = call.problem.cotangents(call, call.inputs(typed), cts, runner(bind, call))
        found = dict(enumerate(call.for_each_leaf(per_input)))
    return [found[index] if index in unknowns else None for index in range(len(operands))]
