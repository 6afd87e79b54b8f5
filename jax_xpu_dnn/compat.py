"""What differs between supported versions of JAX, or rests on how it represents a program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jaxlib
from jax.extend import linear_util
from jax.extend.core import JaxprEqn

Rule = Callable[..., Any]

_OLDEST = (0, 10, 2)

if min(jax.version.__version_info__, jaxlib.version.__version_info__) < _OLDEST:
    raise ImportError(
        f"jax_xpu_dnn needs jax and jaxlib {'.'.join(map(str, _OLDEST))} or newer, and found "
        f"jax {jax.__version__} with jaxlib {jaxlib.version.__version__}: "
        "pip install --upgrade jax jaxlib"
    )


def refuses_handler(name: str, handler: Any) -> bool:
    """Whether a handler's version of the FFI is too new or too old for this jaxlib.

    The public function only queues a handler, and the refusal then comes while JAX starts. So this
    registers it at once, under a `name` of its own and for a platform that does not exist.
    """
    try:
        jaxlib._jax.register_custom_call_target(name, handler, "jax_xpu_dnn", 1)
    except jax.errors.JaxRuntimeError:
        return True
    except (AttributeError, TypeError):
        pass  # The call is private to jaxlib. A release that moves it is no reason to stop.
    return False


def open_jaxpr(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr and its constants' values. Older versions keep those in a `ClosedJaxpr` around it."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def is_jaxpr(value: Any) -> bool:
    return hasattr(value, "eqns") and hasattr(value, "invars")


def in_form_of(original: Any, closed: Any) -> Any:
    """`closed`, which has no constants, as an open jaxpr if `original` is one."""
    return closed if hasattr(original, "consts") else closed.jaxpr


def is_plain_jit(eqn: JaxprEqn) -> bool:
    """Whether this is a `jit` that says nothing of shardings, layouts or compiler options."""
    if eqn.primitive.name != "jit":
        return False
    params = eqn.params
    return (
        not any(
            isinstance(sharding, jax.sharding.Sharding)
            for sharding in (*params["in_shardings"], *params["out_shardings"])
        )
        and all(layout is None for layout in (*params["in_layouts"], *params["out_layouts"]))
        and not params["compiler_options_kvs"]
    )


def is_from_backward_pass(eqn: JaxprEqn) -> bool:
    """Whether reverse mode wrote this equation. JAX records that only among its names."""
    return "transpose(" in str(eqn.source_info.name_stack)


def varying_axes(aval: Any) -> Any:
    """The axes of `shard_map` along which a value differs."""
    return aval.mat.varying


def is_partitioned(aval: Any) -> bool:
    """Whether a type spreads its array over explicit mesh axes."""
    sharding = getattr(aval, "sharding", None)
    return sharding is not None and sharding.spec != jax.P(*(None,) * aval.ndim)


def custom_jvp_rule(eqn: JaxprEqn) -> Any:
    """A `custom_jvp_call`'s rule, as a jaxpr from primals and tangents to the same."""
    zeros = [False] * (len(eqn.invars) - eqn.params["num_consts"])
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
