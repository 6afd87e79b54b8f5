"""Which calls "auto" leaves to XLA on a CPU: those too thin or too small for our kernels.

The limits come from `python -m benchmarks.cliffs` and `python -m benchmarks.small`.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_xpu_dnn.backends.xla import shifted_sums
from jax_xpu_dnn.core.call import Call
from jax_xpu_dnn.core.problem import Inputs, Problem
from jax_xpu_dnn.core.types import BYTE_TYPES, Shape
from jax_xpu_dnn.operations.attention import Attention, AttentionBackward
from jax_xpu_dnn.operations.concatenation import Concatenation
from jax_xpu_dnn.operations.contraction import Contraction
from jax_xpu_dnn.operations.convolution import Convolution, Pass
from jax_xpu_dnn.operations.elementwise import Elementwise
from jax_xpu_dnn.operations.matmul import Matmul
from jax_xpu_dnn.operations.norm import Norm, NormBackward
from jax_xpu_dnn.operations.packed import Packed
from jax_xpu_dnn.operations.pool import MANY_CHANNELS, Pool
from jax_xpu_dnn.operations.weight_products.base import WeightProduct

# A side of a matrix that is shorter than this leaves much of a tile empty.
_SHORT = 32
_FEW_ROWS = 16


@dataclasses.dataclass(frozen=True)
class _Matrices:
    """A matmul as our kernels see it: many products of rows x depth by depth x columns.

    Vectors run along the columns, which are the result's last axes, whichever operand has them.
    Axes count as one side only where they adjoin in both of the arrays that have them.
    """

    rows: int
    depth: int
    columns: int
    all_rows: int  # That meet the same columns, in this product or others.
    contiguous: int  # The shorter of the sides that the operands' last axes are in.

    @classmethod
    def of(cls, problem: Matmul, lhs: Shape, rhs: Shape) -> _Matrices:
        sizes = problem.sizes(lhs, rhs)
        left, right, result = (
            [label for label in labels if sizes[label] != 1]
            for labels in (problem.lhs, problem.rhs, problem.result)
        )
        if result and result[-1] not in right:
            left, right = right, left

        def runs(first: list[int], second: list[int], third: list[int]) -> list[int]:
            """The first array's sizes, merged. An axis that the third has too counts as 1."""
            neighbours = set(itertools.pairwise(second))
            merged = [1]
            for before, label in zip([None, *first], first, strict=False):
                if label in third:
                    merged.append(1)
                elif (before, label) in neighbours:
                    merged[-1] *= sizes[label]
                else:
                    merged.append(sizes[label])
            return merged

        rows, depths = runs(left, result, right), runs(left, right, result)
        last_runs = (
            max(rows[-1], depths[-1]),
            max(runs(right, result, left)[-1], runs(right, left, result)[-1]),
        )
        columns = runs(result, right, left)[-1]
        return cls(max(rows), max(depths), columns, math.prod(rows), min(last_runs))


def _thin_product(problem: Matmul, lhs: Any, rhs: Any) -> str | None:
    m = _Matrices.of(problem, lhs.shape, rhs.shape)
    if m.columns < _SHORT:
        return f"{m.columns} columns leave much of our vectors empty"
    # A large result gains from our huge pages, and one in 16 bits from not being stored in f32.
    is_half = lhs.dtype.itemsize == rhs.dtype.itemsize == 2
    large_result = 1 << 18 if is_half and m.depth >= 8 else 1 << 23
    if (
        m.depth >= 4
        and m.rows >= _SHORT
        and m.columns >= 256
        and m.rows * m.columns >= large_result
    ):
        return None
    if m.depth < _SHORT:
        return f"sums of {m.depth} terms cost little beside storing them, which XLA may avoid"
    if m.contiguous < _SHORT // 2:
        return f"an operand would be read {m.contiguous} values at a time"
    if m.all_rows > m.rows and m.rows < 2 * _SHORT:
        return f"we would read or pack an operand again for every {m.rows} rows"
    if m.rows >= _FEW_ROWS:
        return None
    # So few rows take as long as reading the matrix. XLA must convert one that is not f32, but it
    # reads f32 as fast as we do unless the sums are long and the matrix is large.
    is_f32 = lhs.dtype == rhs.dtype == np.float32
    least_depth, least_size = (128, 1 << 16) if is_f32 else (_SHORT, 1 << 12)
    is_large = m.depth >= least_depth and m.columns >= 64 and m.depth * m.columns >= least_size
    if not is_large:
        return f"XLA is as fast at {m.rows} rows times a matrix of {m.depth}x{m.columns}"
    return None


def _fewest_for_matmul(problem: Matmul, lhs: Any, rhs: Any) -> int:
    if lhs.dtype in BYTE_TYPES or rhs.dtype in BYTE_TYPES:
        return 1 << 13
    is_f32 = lhs.dtype == rhs.dtype == np.float32
    is_transposed = any(label not in problem.result for label in problem.rhs[-1:])
    if (is_transposed or not is_f32) and rhs.size >= 1 << 18:
        return 0  # XLA would first copy it.
    return 1 << 23 if is_f32 else 1 << 21


def thin_layer(
    problem: Convolution, lhs: Any, rhs: Any, *, in_direct_loop: bool = False
) -> str | None:
    """Why a convolution has too few channels for our kernels, if it has.

    Their vectors run along the channels, and each pixel has a fixed cost. That loses only to XLA's
    direct loop, whose vectors run along the pixels. XLA uses it in f64 and for integers, for the
    smallest kernels, for some strided passes, and where the caller says so.
    """
    channels, features = problem.weights_shape(lhs.shape, rhs.shape)[-2:]
    per_tap, taps = channels * features, math.prod(problem.kernel_size)
    is_f64 = np.dtype(np.float64) in (lhs.dtype, rhs.dtype)
    is_integer = lhs.dtype in BYTE_TYPES and rhs.dtype in BYTE_TYPES
    has_gaps = any(s > k for s, k in zip(problem.stride, problem.kernel_size, strict=True))
    if problem.groups > 1:
        # To keep a NaN in its group, XLA would have to run f64 groups one after the other.
        is_thin = per_tap < 32 and (taps == 1 or is_integer) and not is_f64
        is_thin |= is_integer and taps == channels == 1
        is_thin |= shifted_sums.suits(problem, lhs.shape, rhs.shape)
    elif (taps == 1 or has_gaps) and (min(channels, features) < 16 or per_tap < 512):
        is_thin = True
    elif is_f64 and taps == 1:
        return "to XLA this is a matmul, and its kernels for f64 are as fast as ours"
    elif is_f64 or is_integer:
        is_thin = per_tap < 32 or features < 4
    elif in_direct_loop:
        is_thin = per_tap < 16
    else:
        # With a kernel nearly as large as the input, most windows hang over an edge.
        overhangs = 4 * taps > max(math.prod(problem.input_size), 64)
        is_strided = math.prod(problem.stride) > 1
        is_thin = per_tap * taps <= 2 or (per_tap < 8 and (is_strided or overhangs))
        if problem.kind is Pass.FORWARD:  # XLA's library is quick at these, but not backward.
            pixels = math.prod(problem.result_shape(lhs.shape, rhs.shape)[:-1])
            is_small = features < _SHORT and pixels <= _SHORT
            is_narrow = (is_strided and features < 4) or (taps >= 49 and features <= 8)
            is_thin |= channels >= _SHORT and (is_small or is_narrow)
    reason = f"{channels}x{features} weights a tap leave most of our vectors empty"
    return reason if is_thin else None


def _fewest_for_layer(problem: Convolution, lhs: Any, rhs: Any) -> int:
    if problem.groups > 1 or problem.is_strided_and_dilated:
        return 1 << 10
    if lhs.dtype in BYTE_TYPES or rhs.dtype in BYTE_TYPES:
        return 1 << 14
    # A stride splits our data gradient into many small ones.
    return 1 << 10 if lhs.size >= 1 << 11 and math.prod(problem.stride) == 1 else 1 << 16


def _too_small(problem: Problem, inputs: Inputs, fewest: int) -> str | None:
    """A small custom call costs more than it saves, above all inside a loop, which XLA can
    otherwise compile as a whole. The slower XLA is at a form, the less work repays the call."""
    work = problem.work(inputs)
    return f"{work} multiply-adds are too few for a custom call" if work < fewest else None


@functools.singledispatch
def _slower(problem: Problem, call: Call, inputs: Inputs) -> str | None:
    return _too_small(problem, inputs, 1 << 13)


@_slower.register(Elementwise)
def _slower_chain(problem: Elementwise, call: Call, inputs: Inputs) -> str | None:
    # Alone, our steps gain only on curves. XLA is as fast at the others, and may fuse them.
    if not any(step.is_smooth_activation for step in call.steps):
        return "XLA is as fast at these steps"
    return _too_small(problem, inputs, 1 << 15)


@_slower.register(Pool)
def _slower_pool(problem: Pool, call: Call, inputs: Inputs) -> str | None:
    if inputs[0].shape[-1] < MANY_CHANNELS:
        return "XLA is faster with few channels"
    return _too_small(problem, inputs, 1 << 15)


@_slower.register(Norm)
@_slower.register(NormBackward)
def _slower_norm(problem: Norm | NormBackward, call: Call, inputs: Inputs) -> str | None:
    # Our kernels copy a row that is shorter than two vectors. XLA is slow at such rows too, but
    # only when there are many.
    is_short = math.prod(inputs[0].shape[-problem.axes :]) < 16
    return _too_small(problem, inputs, 1 << 15 if is_short else 1 << 13)


@_slower.register(Attention)
def _slower_attention(problem: Attention, call: Call, inputs: Inputs) -> str | None:
    query, key = (x.shape for x in inputs[:2])
    keys = key[problem.length_axis]
    scores = math.prod(query[:-1]) * keys // max(math.prod(problem.batch_of(key)), 1)
    if keys < 64 and scores < 1 << 10:
        return f"{scores} scores for each head do not repay packing it"
    return _too_small(problem, inputs, 1 << 13)


# Both passes go the same way, because the backward kernel needs what the forward one saves.
_slower.register(AttentionBackward, lambda problem, *rest: _slower(problem.forward, *rest))


_slower.register(Packed, lambda *_: None)  # Its weights were packed because our kernels suit it.
# XLA would write their weights in f32.
_slower.register(WeightProduct, lambda problem, call, inputs: _too_small(problem, inputs, 1 << 9))


@_slower.register(Convolution)
def _slower_layer(problem: Convolution, call: Call, inputs: Inputs) -> str | None:
    lhs, rhs = (x.values for x in inputs)
    # With zero points XLA multiplies in 32 bits, which is slower than our kernels at their worst.
    thin = None if call.is_quantized else thin_layer(problem, lhs, rhs)
    return _too_small(problem, inputs, _fewest_for_layer(problem, lhs, rhs)) or thin


@_slower.register(Matmul)
def _slower_product(problem: Matmul, call: Call, inputs: Inputs) -> str | None:
    lhs, rhs = (x.values for x in inputs)
    if problem.result and problem.result[-1] in set(problem.lhs) & set(problem.rhs):
        return "the result's last axis is a batch axis, which our kernels do not vectorise"
    if np.dtype(np.float64) in (lhs.dtype, rhs.dtype):
        return "XLA's kernels for f64 are as fast as ours"
    if problem.depth(lhs.shape, rhs.shape) == 1:
        return "it sums nothing, so XLA can fuse it with its neighbours"
    thin = None if call.is_quantized else _thin_product(problem, lhs, rhs)
    return _too_small(problem, inputs, _fewest_for_matmul(problem, lhs, rhs)) or thin


def left_to_xla(call: Call, operands: Sequence[Any]) -> str | None:
    """Why XLA is faster than our kernels on one device, if it is."""
    return _slower(call.problem, call, call.inputs(operands))


@functools.singledispatch
def is_partitioned_better(problem: Problem) -> bool:
    """Whether XLA spreads its own form over several devices better than it spreads our call."""
    return False


is_partitioned_better.register(Matmul, lambda problem: True)
is_partitioned_better.register(Concatenation, lambda problem: True)


@functools.singledispatch
def is_too_long_for_xla(problem: Problem, call: Call, inputs: Inputs) -> bool:
    """Whether XLA's sums on a CPU could miss the relative error of 1e-5 that we promise in f32.

    In a contraction it adds the terms one after the other, and n of them can then be off by
    n * 2**-26. A reduction it adds as a tree.
    """
    return False


def _is_longer(problem: Contraction, call: Call, inputs: Inputs, terms: int = 640) -> bool:
    lhs, rhs = inputs
    is_f32 = lhs.dtype == rhs.dtype == call.out_dtype == np.float32
    return bool(is_f32 and problem.depth(lhs.shape, rhs.shape) > terms)


@is_too_long_for_xla.register(Convolution)
def _is_long_layer(problem: Convolution, call: Call, inputs: Inputs) -> bool:
    is_reduction = shifted_sums.suits(problem, *(x.shape for x in inputs))
    return not is_reduction and _is_longer(problem, call, inputs)


@is_too_long_for_xla.register(Matmul)
def _is_long_product(problem: Matmul, call: Call, inputs: Inputs) -> bool:
    if set(problem.lhs) == set(problem.rhs):
        return False  # Inner products become a reduction.
    if set(problem.lhs) & set(problem.rhs) & set(problem.result):
        # On a batch of thin products our kernels are several times slower.
        return _is_longer(problem, call, inputs, 1 << 14)
    return _is_longer(problem, call, inputs)
