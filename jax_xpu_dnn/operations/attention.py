"""Scaled dot-product attention, and its backward pass."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_xpu_dnn.core.call import Call
from jax_xpu_dnn.core.problem import Attributes, Inputs, Labels, Place, Problem, Run, Unmapped
from jax_xpu_dnn.core.types import Shape, accumulator_type
from jax_xpu_dnn.operations.tangent import HasBackward, Tangent

Window = tuple[int | None, int | None]

# The handlers take this for a side of the window that has no limit. No array is as long.
_UNLIMITED = 1 << 56

_REMAINDER_TYPE = np.dtype(jnp.bfloat16)


class Arrays(NamedTuple):
    """The inputs of attention, or something for each of them. All but three may be None."""

    query: Any
    key: Any
    value: Any
    bias: Any = None
    mask: Any = None
    keep: Any = None
    query_lengths: Any = None
    key_lengths: Any = None

    @classmethod
    def of(cls, inputs: Sequence[Any]) -> Arrays:
        """Leaves out the further inputs of the backward pass."""
        return cls(*inputs[: len(cls._fields)])


@dataclasses.dataclass(frozen=True)
class Attention(HasBackward):
    """`(softmax(scores) * keep * keep_scale) @ value`.

    The scores are `scale * query . key + bias` where the mask, the window and the lengths allow
    it, and `fill` elsewhere. `api.attention.attend` gives the shapes. Key and value have the same
    batch axes. The second result has the largest score of each query, and the sum of
    `exp(score - largest)`, in place of the depth. With `has_remainder`, a third has what the first
    lost in rounding to 16 bits, for the backward kernel. Only the first has a derivative.
    """

    length_axis: int
    scale: float
    fill: float = -math.inf
    window: Window = (None, None)
    keep_scale: float = 1.0
    bias_after_mask: bool = False  # Adds the bias to `fill` too.
    present: tuple[str, ...] = ()  # The names of the optional inputs that are there.
    has_remainder: bool = False
    bias_gradient: bool = False  # Whether the backward pass computes one.

    @property
    def name(self) -> str:
        return "attention"

    @property
    def takes_steps(self) -> bool:
        return False

    def batch_of(self, entries: Sequence[Any]) -> tuple[Any, ...]:
        """Among entries for the axes of a query, key or value, those of the batch axes."""
        return (*entries[: self.length_axis], *entries[self.length_axis + 1 : -1])

    def result_types(
        self, inputs: Inputs, out_dtype: np.dtype[Any]
    ) -> list[tuple[Shape, np.dtype[Any]]]:
        rows = inputs[0].shape[:-1]
        shape = *rows, inputs[2].shape[-1]
        remainder = [(shape, _REMAINDER_TYPE)] * self.has_remainder
        return [(shape, out_dtype), ((*rows, 2), _real_type(inputs)), *remainder]

    def labels(self, inputs: Inputs) -> tuple[Sequence[Labels], Sequence[Labels]]:
        axes = range(len(inputs[0].shape) - 1)
        rows = (*(None if axis == self.length_axis else axis for axis in axes), None)
        batch = self.batch_of(rows)
        return [rows] * 3 + [(*batch, None, None)] * 3 + [batch] * 2, [rows] * (
            2 + self.has_remainder
        )

    def mapped(self, axes: Sequence[int | None]) -> tuple[Attention, Sequence[Place]]:
        places = Arrays.of([Unmapped.SHARED if axis is None else 0 for axis in axes])
        keys = places.key if places.key == places.value else 0
        problem = dataclasses.replace(self, length_axis=self.length_axis + 1)
        return problem, places._replace(query=0, key=keys, value=keys)

    def conditions(self, arrays: Arrays) -> list[jax.Array]:
        """Masks that must all allow a score."""
        queries, keys = (x.shape[self.length_axis] for x in arrays[:2])
        query_index, key_index = jnp.arange(queries)[:, None], jnp.arange(keys)
        found = [] if arrays.mask is None else [arrays.mask]
        for distance, limit in zip(
            (query_index - key_index, key_index - query_index), self.window, strict=True
        ):
            if limit is not None:
                found.append(distance <= max(-(2**31), min(limit, 2**31 - 1)))
        for index, lengths in (query_index, arrays.query_lengths), (key_index, arrays.key_lengths):
            if lengths is not None:
                found.append(index < lengths[..., None, None])
        return found

    def reference(self, call: Call, inputs: Inputs) -> list[jax.Array]:
        with jax.numpy_rank_promotion("allow"):
            return self._with_stored_scores(call, inputs)

    def _with_stored_scores(self, call: Call, inputs: Inputs) -> list[jax.Array]:
        arrays, real_type = Arrays.of(inputs), _real_type(inputs)
        query, key, value = (
            jnp.moveaxis(x, self.length_axis, -2).astype(real_type) for x in arrays[:3]
        )
        scores = jnp.matmul(query, key.mT, precision=call.precision) * self.scale
        bias = None if arrays.bias is None else arrays.bias.astype(real_type)
        if bias is not None and not self.bias_after_mask:
            scores += bias
        for allowed in self.conditions(arrays):
            scores = jnp.where(allowed, scores, self.fill)
        if bias is not None and self.bias_after_mask:
            scores += bias
        largest = lax.stop_gradient(scores.max(-1, keepdims=True, initial=-np.inf))
        weights = jnp.exp(scores - largest)
        total = weights.sum(-1, keepdims=True)
        weights /= total
        if arrays.keep is not None:
            weights *= arrays.keep.astype(real_type) * self.keep_scale
        result = jnp.matmul(weights, value, precision=call.precision)
        statistics = jnp.concatenate([largest, lax.stop_gradient(total)], -1)
        # The reference of the backward pass reads no remainder.
        remainder = [jnp.zeros_like(result, _REMAINDER_TYPE)] * self.has_remainder
        return [jnp.moveaxis(y, -2, self.length_axis) for y in (result, statistics, *remainder)]

    def work(self, inputs: Inputs) -> int:
        query, key, value = (x.shape for x in inputs[:3])
        return math.prod(query[:-1]) * key[self.length_axis] * (key[-1] + value[-1])  # type: ignore[no-any-return]

    def attributes(self, call: Call) -> Attributes:
        limits = (_UNLIMITED if limit is None else limit for limit in self.window)
        return {
            "length_axis": self.length_axis,
            "scale": self.scale,
            "fill": self.fill,
            "window": tuple(max(-_UNLIMITED, min(limit, _UNLIMITED)) for limit in limits),
            "keep_scale": self.keep_scale,
            "bias_after_mask": self.bias_after_mask,
            "remainder": self.has_remainder,
            **{name: name in self.present for name in Arrays._field_defaults},
        }

    def tangents(
        self, call: Call, inputs: Inputs, dots: Inputs, results: Sequence[jax.Array], run: Run
    ) -> list[jax.Array | None]:
        primal = dataclasses.replace(
            self,
            has_remainder=call.out_dtype.itemsize == 2,
            bias_gradient=Arrays.of(dots).bias is not None,
        )
        saved = results
        if primal.has_remainder and not self.has_remainder:  # It was dropped as unused.
            saved = run(primal, inputs, call.out_dtype)
        tangent = Tangent(primal, tuple(range(len(saved))))
        dot = run(tangent, (*inputs, *dots, *saved), call.out_dtype)[0]
        return [dot] + [None] * (len(results) - 1)

    def backward(self, inputs: Inputs, cts: Sequence[jax.Array], run: Run) -> Inputs:
        arrays, saved = Arrays.of(inputs), inputs[len(Arrays._fields) :]
        bias = arrays.bias
        # Heads take turns at each block of a bias gradient. Were the queries or keys summed over
        # too, they would have to take turns as a whole. So each head gets a gradient of its own.
        by_head = self.bias_gradient and 1 in bias.shape[-2:]
        if by_head:
            shape = *self.batch_of(arrays.query.shape), *bias.shape[-2:]
            arrays = arrays._replace(bias=jnp.broadcast_to(bias, shape))
        found = run(AttentionBackward(self), (*arrays, *saved, cts[0]), arrays.query.dtype)
        if by_head:
            shared = [axis for axis, size in enumerate(bias.shape) if size == 1]
            found[3] = found[3].sum(shared, keepdims=True)
        return tuple(Arrays(*found))

    def beyond_limits(self, inputs: Inputs) -> str | None:
        if any(x is not None and x.dtype == np.float64 for x in inputs):
            return "its kernels have no float64; cast to float32, or use 'auto'"
        return None

    def without_unused(self, used: Sequence[bool]) -> tuple[Problem, Sequence[bool]]:
        return dataclasses.replace(self, has_remainder=any(used[2:])), [True, True, *used[2:]]

    def explained_shapes(self, inputs: Inputs) -> tuple[Shape, Shape]:
        return inputs[0].shape, inputs[1].shape


@dataclasses.dataclass(frozen=True)
class AttentionBackward(Problem):
    """From attention's inputs, its results and the first one's cotangent, to the gradients of
    query, key and value, and of the bias if it has one. The last is not rounded yet."""

    forward: Attention

    @property
    def name(self) -> str:
        return "attention_backward"

    @property
    def takes_steps(self) -> bool:
        return False

    @property
    def _gradients(self) -> int:
        return 3 + self.forward.bias_gradient

    def result_types(
        self, inputs: Inputs, out_dtype: np.dtype[Any]
    ) -> list[tuple[Shape, np.dtype[Any]]]:
        types = out_dtype, inputs[1].dtype, inputs[2].dtype, _real_type(inputs)
        return [(inputs[index].shape, types[index]) for index in range(self._gradients)]

    def labels(self, inputs: Inputs) -> tuple[Sequence[Labels], Sequence[Labels]]:
        of_inputs, of_results = self.forward.labels(inputs)
        return [*of_inputs, *of_results, of_results[0]], of_inputs[: self._gradients]

    def mapped(self, axes: Sequence[int | None]) -> tuple[Problem, Sequence[Place]]:
        # Each example has its own gradients, so it needs its own copy of what they belong to.
        forward, places = self.forward.mapped(axes)
        count = self._gradients
        return AttentionBackward(forward), [
            *[0] * count,
            *places[count:],
            *[0] * (len(axes) - len(places)),
        ]

    def reference(self, call: Call, inputs: Inputs) -> list[jax.Array]:
        real_type, count = _real_type(inputs), self._gradients

        def forward(*varied: jax.Array) -> jax.Array:
            return self.forward.reference(call, (*varied, *inputs[count:]))[0]

        pullback = jax.vjp(forward, *(x.astype(real_type) for x in inputs[:count]))[1]
        types = (dtype for _, dtype in self.result_types(inputs, real_type))
        return [*map(jnp.astype, pullback(inputs[-1].astype(real_type)), types)]

    def work(self, inputs: Inputs) -> int:
        return 5 * self.forward.work(inputs) // 2

    def attributes(self, call: Call) -> Attributes:
        return self.forward.attributes(call)

    def beyond_limits(self, inputs: Inputs) -> str | None:
        return self.forward.beyond_limits(inputs)

    def without_unused(self, used: Sequence[bool]) -> tuple[Problem, Sequence[bool]]:
        forward = dataclasses.replace(self.forward, bias_gradient=any(used[3:]))
        return AttentionBackward(forward), [True, True, True, *used[3:]]

    def explained_shapes(self, inputs: Inputs) -> tuple[Shape, Shape]:
        return self.forward.explained_shapes(inputs)


def _real_type(inputs: Inputs) -> np.dtype[Any]:
    """The type of the scores."""
    return accumulator_type(*(x.dtype for x in inputs[:3]))
