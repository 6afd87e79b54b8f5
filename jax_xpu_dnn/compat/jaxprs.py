"""How JAX represents a nested program, and how an equation is bound again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import linear_util
from jax.extend.core import JaxprEqn, Primitive

Rule = Callable[..., Any]


def open_jaxpr(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr and its constants' values. Older versions keep those in a `ClosedJaxpr` around it."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def is_jaxpr(value: Any) -> bool:
    return hasattr(value, "eqns") and hasattr(value, "invars")


def in_form_of(original: Any, closed: Any) -> Any:
    """`closed`, which has no constants, as an open jaxpr if `original` is one."""
    return closed if hasattr(original, "consts") else closed.jaxpr


def function_name(jaxpr: Any) -> str:
    """The name of the function that a jaxpr was traced from."""
    return str(open_jaxpr(jaxpr)[0].debug_info.func_name)


def last_equation(function: Rule, *arguments: Any) -> JaxprEqn:
    """For a function of lax, that of its own primitive. Any before it only adjust the operands."""
    eqn: JaxprEqn = jax.make_jaxpr(function)(*arguments).eqns[-1]
    return eqn


def bind(primitive: Primitive, /, *operands: Any, **params: Any) -> Sequence[Any]:
    """The results of a primitive, given its parameters as an equation holds them."""
    results = primitive.bind(*operands, **primitive.get_bind_params(params))
    return list(results) if primitive.multiple_results else [results]


def settings_of(eqn: JaxprEqn) -> Any:
    """A context manager for what an equation was traced under: its mesh, and XLA's metadata."""
    return eqn.ctx.manager


def settings_key(eqn: JaxprEqn) -> Any:
    """Hashable, and equal only for equations with the same `settings_of`."""
    return eqn.ctx


def custom_jvp_rule(eqn: JaxprEqn) -> Any:
    """A `custom_jvp_call`'s rule, as a jaxpr from primals and tangents to the same."""
    zeros = [False] * (len(eqn.invars) - eqn.params["num_consts"])
    with settings_of(eqn):  # JAX traces the rule only now, and its types must have the same mesh.
        return eqn.params["jvp_jaxpr_fun"].call_wrapped(*zeros)[0]


def bind_custom_call(
    eqn: JaxprEqn,
    operands: Sequence[Any],
    wrap_function: Callable[[Rule], Rule],
    wrap_rule: Callable[[Rule], Rule],
) -> Any:
    """Binds a `custom_jvp_call` or `custom_vjp_call`, its function and forward rule wrapped."""
    params = dict(eqn.primitive.get_bind_params(eqn.params))
    function, rule, *backward = params["subfuns"]
    params["subfuns"] = (
        linear_util.wrap_init(wrap_function(function.call_wrapped), debug_info=function.debug_info),
        linear_util.wrap_init(wrap_rule(rule.call_wrapped), debug_info=rule.debug_info),
        *backward,
    )
    return eqn.primitive.bind(*operands, **params)


def shard_map_like(eqn: JaxprEqn, body: Rule) -> Rule:
    """The `shard_map` of `eqn` around another body, which returns a tuple."""
    params = eqn.params
    return jax.shard_map(
        body,
        mesh=params["mesh"],
        in_specs=tuple(params["in_specs"]),
        out_specs=tuple(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )
