"""The function that takes the place of a match: one call of our attention, and what it lacks."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_xpu_dnn.api import attention
from jax_xpu_dnn.core.precision import Level
from jax_xpu_dnn.core.types import Shape
from jax_xpu_dnn.transform.patterns.attention.arrangement import View
from jax_xpu_dnn.transform.patterns.attention.masking import Masking, Part, all_of

Array = jax.Array


class Input(NamedTuple):
    operand: int
    view: View

    def __call__(self, operands: Sequence[Array]) -> Array:
        return self.view(operands[self.operand])


@dataclasses.dataclass(frozen=True)
class Scores:
    """`scale * factor * query . key + bias_scale * sum(biases)` where allowed, or else `fill`."""

    query: Input
    key: Input
    query_shape: Shape  # With all batch axes at their full size.
    scale: float
    factor: Input | None
    biases: tuple[tuple[int, Input], ...]  # Each with its sign.
    bias_after_mask: bool
    bias_scale: float
    masking: Masking
    fill: float

    def _bias(self, operands: Sequence[Array]) -> Array | None:
        biases = [bias(operands) if sign > 0 else -bias(operands) for sign, bias in self.biases]
        if len(biases) > 1 or self.bias_scale != 1:
            biases = [bias.astype(np.float32) * self.bias_scale for bias in biases]
        return functools.reduce(jnp.add, biases) if biases else None

    def arguments(self, operands: Sequence[Array]) -> dict[str, Any]:
        """Those of `attend`."""
        query = self.query(operands)
        if self.factor:
            query = query.astype(np.float32) * self.factor(operands).astype(np.float32)
        return self.masking.arguments(operands) | {
            "query": jnp.broadcast_to(query, self.query_shape),
            "key": self.key(operands),
            "scale": self.scale,
            "bias": self._bias(operands),
            "bias_after_mask": self.bias_after_mask,
            "fill": self.fill,
        }


@dataclasses.dataclass(frozen=True)
class Dropout:
    """`where(selecting, weights * multiplying * scale, 0)`, each of which may be absent."""

    selecting: tuple[Part, ...]
    multiplying: tuple[Part, ...]
    scale: float

    @property
    def drops(self) -> bool:
        return bool(self.selecting or self.multiplying)


@dataclasses.dataclass(frozen=True)
class Attention:
    scores: Scores
    dropout: Dropout
    value: Input
    length_axis: int
    precision: Level
    dtypes: tuple[np.dtype[Any], ...]  # Of the kernel's result, and of the casts that follow.
    to_result: View
    result_shape: Shape
    # Masks that the kernel does not get. A query that they hide averages the values.
    rows: tuple[Part, ...] = ()

    def __call__(self, *operands: Array) -> Array:
        given, value = self.scores.arguments(operands), self.value(operands)
        if (is_row := all_of(self.rows, operands)) is not None:
            is_row = jnp.moveaxis(is_row, -2, self.length_axis)
            given["query"] = jnp.where(is_row, given["query"], 0)
        keep = all_of((*self.dropout.selecting, *self.dropout.multiplying), operands)
        # The kernels multiply by `keep`, which makes no zeros of a row of NaN, as selecting does.
        # So a row with nothing selected gets scores that are not all -inf, and its own result.
        selected = all_of(self.dropout.selecting, operands)
        is_selected = None if selected is None else selected.any(-1, keepdims=True)
        if is_selected is not None and self.scores.fill == -np.inf and given["mask"] is not None:
            given["mask"] |= ~is_selected
        result = attention.attend(
            **given,
            value=value,
            length_axis=self.length_axis,
            keep=keep,
            keep_scale=self.dropout.scale,
            precision=self.precision,
            out_dtype=self.dtypes[0],
        )
        if is_selected is not None:
            zeros = (0 * lax.stop_gradient(value)).sum(self.length_axis, keepdims=True)
            rows = jnp.moveaxis(is_selected, -2, self.length_axis)
            result = jnp.where(rows, result, zeros.astype(result.dtype))
        if is_row is not None:
            mean = value.mean(self.length_axis, np.float32, keepdims=True)
            result = jnp.where(is_row, result, mean.astype(result.dtype))
        result = functools.reduce(jnp.astype, self.dtypes[1:], result)
        return self.to_result(result).reshape(self.result_shape)
