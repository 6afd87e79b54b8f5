"""Attention and its backward pass on cuDNN, with the meaning that `Attention` states."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_xpu_dnn.backends.cudnn import biases, masks
from jax_xpu_dnn.backends.cudnn.folding import WEIGHTLESS, Kernels
from jax_xpu_dnn.backends.cudnn.limits import forward_of
from jax_xpu_dnn.backends.xla import generic
from jax_xpu_dnn.core.call import Call
from jax_xpu_dnn.operations.attention import Arrays, Attention


class _Pass:
    """What the two kinds below share. Statistics and `spoiled` are on the query's axes."""

    kernels: Kernels
    spoiled: jax.Array | None = None  # The rows that see a key which is not finite.

    def __init__(self, problem: Attention, arrays: Arrays) -> None:
        self.problem, self.arrays, self.axis = problem, arrays, problem.length_axis

    def _as_query(self, rows: jax.Array) -> jax.Array:
        return jnp.moveaxis(rows, -2, self.axis)

    def _key_for(self, allowed: jax.Array | None) -> jax.Array:
        if allowed is None:
            return self.arrays.key  # type: ignore[no-any-return]
        key, spoiled = masks.with_harmless_keys(self.arrays.key, allowed, self.axis)
        self.spoiled = None if spoiled is None else self._as_query(spoiled)
        return key

    def _run_forward(self) -> tuple[jax.Array, jax.Array]:
        result, log_sums = self.kernels.forward()
        log_sums = self._as_query(log_sums)
        if self.spoiled is None:
            return result, log_sums
        return jnp.where(self.spoiled, np.nan, result), jnp.where(self.spoiled, np.nan, log_sums)

    def _run_backward(self, result: jax.Array, log_sums: jax.Array, dy: jax.Array) -> list[Any]:
        rows = jnp.moveaxis(log_sums, self.axis, -2)
        return self.kernels.backward(result, rows, dy, of_table=self.problem.bias_gradient)


class _Masked(_Pass):
    """Attention without a bias."""

    def __init__(self, problem: Attention, arrays: Arrays) -> None:
        super().__init__(problem, arrays)
        self.sharing = sharing = masks.Sharing.of(problem, arrays)
        self.empty, allowed = sharing.empty_rows(problem, arrays), sharing.tabled(problem, arrays)
        key, value, self.order = self._key_for(allowed), arrays.value, None
        self.lengths = arrays.key_lengths if sharing.has_lengths else None
        if sharing.sorts_keys:
            is_allowed = masks.allowed_keys(problem, arrays)
            self.order = jnp.argsort(~is_allowed, stable=True)
            self.lengths = is_allowed.sum(-1, np.int32)
            key, value = (self._in_order(x, self.order) for x in (key, value))
        query = arrays.query if self.empty is None else jnp.where(self.empty, 0, arrays.query)
        table = None if allowed is None else masks.as_table(allowed, query.dtype)
        given = Arrays(query, key, value, table, key_lengths=self.lengths)
        self.kernels = Kernels.of(problem, given, sharing.is_causal, sharing.window)
        self.keys = arrays.key.shape[self.axis]
        self.empty_weight = 1 / self.keys if problem.fill > -math.inf else math.nan

    def _in_order(self, x: jax.Array, order: jax.Array) -> jax.Array:
        places = self._as_query(order[..., None])
        return jnp.take_along_axis(x, places, self.axis, mode="promise_in_bounds")

    def forward(self) -> tuple[jax.Array, jax.Array, Any]:
        """The result, the largest score, and the sum. A log-sum-exp may stand for the largest."""
        (result, log_sums), value = self._run_forward(), self.arrays.value
        if self.sharing.is_causal or self.sharing.has_lengths:
            # A weight of 0 does not hide a NaN among the values, but skipping its tile would.
            result += (0 * value).sum(self.axis, keepdims=True)
        if self.empty is None:
            return result, log_sums, 1
        mean = (value.astype(np.float32) * self.empty_weight).sum(self.axis, keepdims=True)
        return (
            jnp.where(self.empty, mean.astype(result.dtype), result),
            jnp.where(self.empty, self.problem.fill, log_sums),
            jnp.where(self.empty, 1 / self.empty_weight, 1),
        )

    def backward(self, result: jax.Array, log_sums: jax.Array, dy: jax.Array) -> list[jax.Array]:
        if (empty := self.empty) is None:
            return self._run_backward(result, log_sums, dy)
        if self.problem.fill == -math.inf:
            result = jnp.where(empty, 0, result)
        log_sums = jnp.where(empty, WEIGHTLESS, log_sums)
        dquery, dkey, dvalue = self._run_backward(result, log_sums, jnp.where(empty, 0, dy))
        if self.lengths is not None:  # cuDNN does not promise to write the rest.
            seen = jnp.arange(self.keys)[:, None] < self.lengths[..., None, None]
            dkey, dvalue = (jnp.where(self._as_query(seen), x, 0) for x in (dkey, dvalue))
        if self.order is not None:
            dkey, dvalue = (self._in_order(x, jnp.argsort(self.order)) for x in (dkey, dvalue))
        shared = [axis for axis, size in enumerate(dvalue.shape[:-1]) if size == 1]
        shares = jnp.where(empty, dy.astype(np.float32) * self.empty_weight, 0)
        dvalue = (dvalue + shares.sum((self.axis, *shared), keepdims=True)).astype(dvalue.dtype)
        return [dquery, dkey, dvalue]


class _Biased(_Pass):
    def __init__(self, problem: Attention, arrays: Arrays) -> None:
        super().__init__(problem, arrays)
        bias = biases.Bias.of(problem, arrays)
        self.shift, self.is_lost = map(self._as_query, (bias.shift, bias.loses_products))
        # Multiplying keeps a NaN, as the sum does. A row that a mask has emptied keeps none.
        query = jnp.where(self.is_lost, 0 * arrays.query, arrays.query)
        if bias.allowed is not None:
            query = jnp.where(self._as_query(bias.allowed.any(-1, keepdims=True)), query, 0)
        given = Arrays(query, self._key_for(bias.allowed), arrays.value, bias.table)
        self.kernels = Kernels.of(problem, given)

    def forward(self) -> tuple[jax.Array, jax.Array, Any]:
        result, log_sums = self._run_forward()
        largest = jnp.where(self.is_lost, self.shift, self.shift + log_sums)
        return result, largest, jnp.where(self.is_lost, jnp.exp(log_sums), 1)

    def suffices(self, log_sums: jax.Array, dy: jax.Array) -> jax.Array:
        """Whether the rows whose weights cuDNN cannot restore add nothing to the gradients."""
        is_idle = jnp.isfinite(log_sums) & (dy == 0).all(-1, keepdims=True)
        return ((abs(log_sums) < biases.FAR) | is_idle).all()

    def backward(self, result: jax.Array, log_sums: jax.Array, dy: jax.Array) -> list[jax.Array]:
        log_sums = jnp.where(abs(log_sums) < biases.FAR, log_sums - self.shift, WEIGHTLESS)
        found = self._run_backward(result, log_sums, dy)
        shared = [axis for axis, size in enumerate(self.arrays.bias.shape) if size == 1]
        return [*found[:3], *(x.sum(shared, np.float32, keepdims=True) for x in found[3:])]


def _forward(call: Call, operands: Sequence[jax.Array]) -> list[jax.Array]:
    problem, arrays = forward_of(call), Arrays.of(call.inputs(operands))
    result, largest, total = (_Masked if arrays.bias is None else _Biased)(
        problem, arrays
    ).forward()
    statistics = jnp.concatenate([largest, jnp.zeros_like(largest) + total], -1)
    # Only our own backward kernels read the remainder.
    remainders = (jnp.zeros_like(result, dtype) for _, dtype in call.result_types(operands)[2:])
    return [result, statistics, *remainders]


def _backward(call: Call, operands: Sequence[jax.Array]) -> list[jax.Array]:
    problem, inputs = forward_of(call), call.inputs(operands)
    arrays, (result, statistics, *_, dy) = Arrays.of(inputs), inputs[len(Arrays._fields) :]
    log_sums = statistics[..., :1] + jnp.log(statistics[..., 1:])
    if arrays.bias is None:
        return _Masked(problem, arrays).backward(result, log_sums, dy)
    biased = _Biased(problem, arrays)
    # With their axes, the gradients would be copied into the layout that suits the other branch.
    flat = lax.cond(
        biased.suffices(log_sums, dy),
        lambda: [x.ravel() for x in biased.backward(result, log_sums, dy)],
        lambda: [x.ravel() for x in generic.evaluate(call, *operands)],
    )
    return [x.reshape(like.shape) for x, like in zip(flat, arrays, strict=False)]


def evaluate(call: Call, *operands: jax.Array) -> list[jax.Array]:
    """The primitive's results, for a call without an `obstacle`."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        return (_forward if isinstance(call.problem, Attention) else _backward)(call, operands)
