"""Runs the passes on a function, and on every program nested in it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, jaxpr_as_fun

from jax_xpu_dnn import compat
from jax_xpu_dnn.backends import request
from jax_xpu_dnn.transform import remat, static
from jax_xpu_dnn.transform.graph.graph import Graph, distinct
from jax_xpu_dnn.transform.passes import (
    contractions,
    fusion,
    layout,
    normalization,
    pooling,
    sums,
)
from jax_xpu_dnn.transform.patterns import activations

_CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call")

# Their jaxprs can be exchanged for any of the same types. Others, such as a Pallas kernel's or a
# reduction's, go to compilers that know nothing of our primitives.
_CALLS = ("jit", "scan", "while", "cond", "remat2", compat.CLOSED_CALL, "custom_linear_solve")


def why_not_entered(eqn: JaxprEqn) -> str | None:
    name = eqn.primitive.name
    # A `shard_map` is made anew from its parameters. The others keep theirs, known or not.
    if name in (*_CALLS, *_CUSTOM_RULES) or compat.known_name(eqn) == "shard_map":
        return None
    return f"it is inside {name}, which accelerate does not enter"


def _may_change(eqn: JaxprEqn) -> bool:
    names = (*contractions.DROP_INS, *pooling.PRIMITIVES, *_CUSTOM_RULES)
    return any(
        inner.primitive.name in names or contractions.is_ours(inner.primitive)
        for inner in distinct([eqn])
    )


@dataclasses.dataclass(frozen=True)
class Rewriter:
    # Derivative rules are traced late, when the caller's `with` blocks may have ended.
    backend: str
    fuses: bool = True
    in_control_flow: bool = False
    fast_math: bool = dataclasses.field(default_factory=request.requested_fast_math)
    # A nested program is rewritten once, however many equations call it.
    _done: dict[Any, Any] = dataclasses.field(default_factory=dict, compare=False)

    def function(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """The rewritten function. What is not an array, in or out, passes around the trace."""

        def rewritten(*args: Any) -> Any:
            skeleton, arrays = static.split(args)
            jaxpr, (result_skeleton, _) = jax.make_jaxpr(
                lambda *traced: static.split(original(*skeleton.fill(traced))), return_shape=True
            )(*arrays)
            return result_skeleton.fill(self.evaluate(jaxpr, arrays))

        return rewritten

    def evaluate(self, jaxpr: Any, arguments: Sequence[Any]) -> tuple[Any, ...]:
        """The results of the rewritten jaxpr."""
        with request.use_backend(self.backend), request.fast_math(self.fast_math):
            return self._run(jaxpr, *arguments)

    def _run(self, jaxpr: Any, *arguments: Any) -> tuple[Any, ...]:
        graph = sums.simplify(Graph.of(jaxpr))
        graph = contractions.replace(graph, in_control_flow=self.in_control_flow)
        graph = fusion.fuse(graph, with_steps=self.fuses)
        if self.fuses:
            graph = normalization.take_over(graph)
        return tuple(layout.evaluate(graph, arguments, self._bind))

    def _parameter(self, value: Any) -> Any:
        """An equation's parameter, with any jaxprs in it rewritten."""
        if isinstance(value, tuple) and any(map(compat.is_jaxpr, value)):
            parts = [self._parameter(part) for part in value]
            return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
        if not compat.is_jaxpr(value):
            return value
        key = value, self.fuses, self.in_control_flow
        if key not in self._done:
            self._done[key] = self._program(value)
        return self._done[key]

    def _program(self, jaxpr: Any) -> Any:
        types = [var.aval for var in jaxpr.invars]
        closed = jax.make_jaxpr(functools.partial(self._run, jaxpr))(*types)
        if closed.consts:  # Not every primitive's jaxpr may have constants, but a jit's may.
            closed = jax.make_jaxpr(jax.jit(jaxpr_as_fun(closed)))(*types)
        return compat.in_form_of(jaxpr, closed)

    def _bind(self, eqn: JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
        name, params = eqn.primitive.name, eqn.params
        unfused = dataclasses.replace(self, fuses=False)
        if (pooled := pooling.replacement(eqn, operands)) is not None:
            return [pooled]
        if compat.known_name(eqn) == "shard_map":
            body = functools.partial(self._run, params["jaxpr"])
            return tuple(compat.shard_map_like(eqn, body)(*operands))
        if name in _CUSTOM_RULES and activations.known_function(eqn) is None:
            # A JVP rule gets transposed, for which its tangents must meet only linear primitives.
            for_rule = unfused if name == "custom_jvp_call" else self
            return list(compat.bind_custom_call(eqn, operands, self.function, for_rule.function))
        if name in _CALLS and _may_change(eqn):
            # A policy chooses among the values that fusion would remove.
            policy = params.get("policy")
            inner = self if policy is None else unfused
            if name in ("scan", "while", "cond"):
                inner = dataclasses.replace(inner, in_control_flow=True)
            params = {key: inner._parameter(value) for key, value in params.items()}
            if policy is not None:
                params["policy"] = remat.Policy(policy)
        elif (reason := why_not_entered(eqn)) and any(
            inner is not eqn and inner.primitive.name in contractions.DROP_INS
            for inner in distinct([eqn])
        ):
            request.require_fallback(reason)
        results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(params))
        return list(results) if eqn.primitive.multiple_results else [results]
