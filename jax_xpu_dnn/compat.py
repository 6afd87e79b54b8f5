"""What differs between supported versions of JAX, or rests on how it represents a program."""

from __future__ import annotations

import itertools
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jaxlib
from jax.experimental import checkify
from jax.extend import linear_util
from jax.extend.core import JaxprEqn, Primitive, primitives, take_current_trace
from jax.interpreters import mlir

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


def allow_jax_partitioning(primitive: Primitive) -> None:
    """For a primitive that only ever sees whole or local arrays, and so needs no partitioning.

    The option `jax_partitioning`, of jax 0.12, wants a rule for every primitive under an explicit
    mesh. A rule that returns None has the primitive bound as it is.
    """
    if hasattr(mlir, "collective_rules"):
        mlir.collective_rules[primitive] = lambda *types, **params: None


# "closed_call" in jax 0.10, and "eval_jaxpr" since.
CLOSED_CALL: str = primitives.closed_call_p.name

_WINDOW = "window_dimensions window_strides padding base_dilation window_dilation"
_PRODUCT = "dimension_numbers precision preferred_element_type out_sharding"

# The parameters that the passes were written for, in all supported versions. A primitive that is
# not listed has none. Each key is a list of primitives.
_PARAMETERS_BY_GROUP = {
    "dot_general": _PRODUCT,
    "conv_general_dilated": f"""{_PRODUCT} window_strides padding lhs_dilation rhs_dilation
        feature_group_count batch_group_count""",
    "cbrt cos erfc exp exp2 expm1 log log1p log2 logistic rsqrt sin sqrt tan tanh": "accuracy",
    "convert_element_type": "new_dtype weak_type sharding",
    "integer_pow": "y",
    "mul": "out_dtype",
    "name": "name",
    "pvary": "axes",
    "reduce_precision": "exponent_bits mantissa_bits",
    "reshard": "dst_sharding concrete_mesh",
    "round": "rounding_method",
    "reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or": "axes out_sharding",
    "reduce_window_sum reduce_window_max reduce_window_min": _WINDOW,
    "select_and_gather_add select_and_scatter_add": f"{_WINDOW} select_prim",
    "broadcast_in_dim": "shape broadcast_dimensions sharding",
    "concatenate": "dimension",
    "pad": "padding_config",
    "reshape": "new_sizes dimensions sharding",
    "rev squeeze": "dimensions",
    "slice": "start_indices limit_indices strides",
    "split": "sizes axis",
    "transpose": "permutation",
    "custom_jvp_call": "call_jaxpr jvp_jaxpr_fun num_consts symbolic_zeros",
    "jit": """jaxpr in_shardings out_shardings in_layouts out_layouts donated_invars ctx_mesh name
        keep_unused inline compiler_options_kvs""",
    "shard_map": "jaxpr mesh in_specs out_specs newly_manual_axes check_vma",
}
_KNOWN_PARAMETERS = {
    primitive: frozenset(parameters.split())
    for group, parameters in _PARAMETERS_BY_GROUP.items()
    for primitive in group.split()
}


def set_parameters(eqn: JaxprEqn) -> dict[str, Any]:
    """An equation's parameters, less those that are None: JAX's default for every new option."""
    return {name: value for name, value in eqn.params.items() if value is not None}


def unknown_parameters(eqn: JaxprEqn) -> dict[str, Any]:
    """Those that are set and that no pass was written for, such as `reduction_order`."""
    known = _KNOWN_PARAMETERS.get(eqn.primitive.name, ())
    return {name: value for name, value in set_parameters(eqn).items() if name not in known}


def known_name(eqn: JaxprEqn | None) -> str | None:
    """The name of an equation's primitive, or None if an unknown parameter may change its meaning.

    A pass that replaces, moves or looks through an equation recognises it by this name.
    """
    return None if eqn is None or unknown_parameters(eqn) else eqn.primitive.name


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
    if known_name(eqn) != "jit":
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


def is_traced_directly_by_jit() -> bool:
    """Whether `jax.jit` itself, with no other function between, called into this package."""
    modules = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe())
    )
    outside = itertools.dropwhile(lambda name: name.startswith(f"{__package__}."), modules)
    in_jax = set(itertools.takewhile(lambda name: name.startswith("jax._src."), outside))
    # The second has `grad`, and `eval_shape` and `make_jaxpr`, which use `jit` to trace.
    return "jax._src.pjit" in in_jax and "jax._src.api" not in in_jax


def lowers_for_export(options: dict[str, Any]) -> bool:
    """Whether these options of `Traced.lower` come from `jax.export`."""
    return bool(getattr(options.get("_private_parameters"), "for_export", False))


def current_trace() -> Any:
    with take_current_trace() as trace:
        return trace


def belongs_to(trace: Any, value: Any) -> bool:
    """Whether a value is a tracer of this trace, and so is useless once that has ended."""
    return isinstance(value, jax.core.Tracer) and value._trace is trace


def set_checkify_rule(primitive: Any, rule: Rule) -> None:
    """`rule(error, enabled_errors, *operands, **params)` gives the new error and the results.

    The table is private to JAX. A release that moves it is no reason to stop.
    """

    def adapted(*args: Any, **params: Any) -> Any:
        has_context = not isinstance(args[0], checkify.Error)  # From jax 0.11.
        return rule(*args[has_context:], **params)

    getattr(sys.modules[checkify.Error.__module__], "error_checks", {})[primitive] = adapted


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
    with eqn.ctx.manager:  # JAX traces the rule only now, and its types must have the same mesh.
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
