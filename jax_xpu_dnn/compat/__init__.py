"""Every assumption about the internals of JAX and Flax, and what differs between their versions.

Each module has one subject, and a file in `tests/compat/` that says what a new release has changed.
"""

# First, so that too old a JAX is named as such, and fails no other import.
from jax_xpu_dnn.compat.versions import refuses_handler

# isort: split
from jax_xpu_dnn.compat.avals import defers_a_sum, is_partitioned, varying_axes
from jax_xpu_dnn.compat.equations import (
    AXIS_PARAMETER,
    CALLS,
    CONTRACTIONS,
    CONTROL_FLOW,
    CUSTOM_RULES,
    ELEMENTWISE,
    PER_AXIS_PARAMETERS,
    REDUCTIONS,
    is_plain_jit,
    known_name,
    set_parameters,
    unknown_parameters,
)
from jax_xpu_dnn.compat.flax_layers import WithoutBias, linen_padding, nnx_padding
from jax_xpu_dnn.compat.jaxprs import (
    bind,
    bind_custom_call,
    custom_jvp_rule,
    function_name,
    in_form_of,
    is_jaxpr,
    last_equation,
    open_jaxpr,
    settings_key,
    settings_of,
    shard_map_like,
)
from jax_xpu_dnn.compat.lowering import (
    is_lowered_for_export,
    lowered_device_count,
    lowered_platforms,
    partitioning_attributes,
)
from jax_xpu_dnn.compat.model_state import (
    equinox_module_type,
    nnx_call_scope,
    nnx_flattener,
    nnx_object_types,
    nnx_unflattener,
)
from jax_xpu_dnn.compat.rules import allow_jax_partitioning, set_checkify_rule, set_dead_code_rule
from jax_xpu_dnn.compat.source_info import is_from_backward_pass, source_of, source_within
from jax_xpu_dnn.compat.tracing import (
    NamedFunction,
    belongs_to,
    callback_of,
    current_trace,
    is_traced_directly_by_jit,
    lowers_for_export,
)

__all__ = [
    "AXIS_PARAMETER",
    "CALLS",
    "CONTRACTIONS",
    "CONTROL_FLOW",
    "CUSTOM_RULES",
    "ELEMENTWISE",
    "PER_AXIS_PARAMETERS",
    "REDUCTIONS",
    "NamedFunction",
    "WithoutBias",
    "allow_jax_partitioning",
    "belongs_to",
    "bind",
    "bind_custom_call",
    "callback_of",
    "current_trace",
    "custom_jvp_rule",
    "defers_a_sum",
    "equinox_module_type",
    "function_name",
    "in_form_of",
    "is_from_backward_pass",
    "is_jaxpr",
    "is_lowered_for_export",
    "is_partitioned",
    "is_plain_jit",
    "is_traced_directly_by_jit",
    "known_name",
    "last_equation",
    "linen_padding",
    "lowered_device_count",
    "lowered_platforms",
    "lowers_for_export",
    "nnx_call_scope",
    "nnx_flattener",
    "nnx_object_types",
    "nnx_padding",
    "nnx_unflattener",
    "open_jaxpr",
    "partitioning_attributes",
    "refuses_handler",
    "set_checkify_rule",
    "set_dead_code_rule",
    "set_parameters",
    "settings_key",
    "settings_of",
    "shard_map_like",
    "source_of",
    "source_within",
    "unknown_parameters",
    "varying_axes",
]
