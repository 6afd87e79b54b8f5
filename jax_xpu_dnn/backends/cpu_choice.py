"""Which calls "auto" leaves to XLA on a CPU: those too thin or too small for our kernels.

The limits come from `python -m benchmarks.cliffs` and `python -m benchmarks.small`.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_xpu_dnn.problem import BYTE_TYPES, Call, Convolution, Matmul, Pass, Shape

# With fewer rows, a product takes as long as reading its other operand.
_FEW_ROWS = 16


@dataclasses.dataclass(frozen=True)
class Matrices:
    """A matmul as our kernels see it: many products of rows x depth by depth x columns.

    Vectors run along the columns, which are the result's last axes, whichever operand has them.
    Axes count as one side only where they adjoin in both of the arrays that have them.
    """

    rows: int
    depth: int
    columns: int

    @classmethod
    def of(cls, problem: Matmul, lhs: Shape, rhs: Shape) -> Matrices:
        sizes = problem.sizes(lhs, rhs)
        left, right, result = (
            [label for label in labels if sizes[label] != 1]
            for labels in (problem.lhs, problem.rhs, problem.result)
        )
        if result and result[-1] not in right:
            left, right = right, left

        def runs(first: list[int], second: list[int], third: list[int]) -> list[int]:
            """The sizes of the merged axes that only the first two arrays have."""
            neighbours = set(itertools.pairwise(second))
            merged = [1]
            for before, label in itertools.pairwise([None, *first]):
                if label in third or label not in second:
                    merged.append(1)
                elif (before, label) in neighbours:
                    merged[-1] *= sizes[label]
                else:
                    merged.append(sizes[label])
            return merged

        rows, depth = max(runs(result, left, right)), max(runs(left, right, result))
        return cls(rows, depth, columns=runs(result, right, left)[-1])


@dataclasses.dataclass(frozen=True)
class _Least:
    """The thinnest matrices that our kernels take, for one kind of operands."""

    depth: int
    columns: int
    depth_for_few_rows: float
    columns_for_few_rows: int
    multiply_adds: int  # In the whole call.


# XLA has good kernels for f32 and f64, and converts other floats before it multiplies them.
_F32 = _Least(32, 16, 128, 64, 1 << 23)
_F64 = _Least(32, 16, math.inf, 0, 1 << 22)  # We would pack an operand that is read only once.
_CONVERTED = _Least(8, 16, 32, 32, 1 << 21)
_BYTES = _Least(8, 32, 32, 64, 1 << 13)


def _least(lhs: Any, rhs: Any) -> _Least:
    types = {lhs.dtype, rhs.dtype}
    if np.dtype(np.float64) in types:
        return _F64
    if types == {np.dtype(np.float32)}:
        return _F32
    return _CONVERTED if types.isdisjoint(BYTE_TYPES) else _BYTES


def _thin_product(problem: Matmul, lhs: Any, rhs: Any) -> str | None:
    least = _least(lhs, rhs)
    rows, depth, columns = dataclasses.astuple(Matrices.of(problem, lhs.shape, rhs.shape))
    if rows * depth * columns < 1 << 13:
        return f"its matrices, {rows}x{depth} by {depth}x{columns}, are too small for our tiles"
    if columns < least.columns:
        return f"{columns} columns leave most of our vectors empty"
    if rows < _FEW_ROWS:
        # In f32, XLA's own loop is as fast as ours on a matrix that fits the cache.
        is_short = least is _F32 and depth * columns < 1 << 16
        if is_short or depth < least.depth_for_few_rows or columns < least.columns_for_few_rows:
            return f"XLA is as fast at {rows} rows times a matrix of {depth}x{columns}"
    # A very large result gains more from the huge pages that our kernels ask for.
    elif depth < least.depth and not (depth >= 4 and columns >= 256 and rows * columns >= 1 << 23):
        return f"sums of {depth} terms cost less than storing them, which XLA may avoid"
    return None


def _fewest_for_matmul(problem: Matmul, lhs: Any, rhs: Any) -> int:
    least = _least(lhs, rhs)
    is_transposed = any(label not in problem.result for label in problem.rhs[-1:])
    if (is_transposed or least is not _F32) and least is not _F64 and rhs.size >= 1 << 18:
        return 0  # XLA would first copy it.
    return least.multiply_adds


def thin_layer(call: Call, operands: Sequence[Any], *, in_direct_loop: bool = False) -> str | None:
    """Why a convolution has too few channels for our kernels, if it has.

    Their vectors run along the channels, and each pixel has a fixed cost. That loses only to XLA's
    direct loop, whose vectors run along the pixels. XLA uses it in f64 and for integers, for some
    strided passes, and where the caller says so. The answer is the same for a layer's three passes.
    """
    problem, (lhs, rhs) = call.problem, operands[:2]
    assert isinstance(problem, Convolution)
    weights = (
        problem.result_shape(lhs.shape, rhs.shape) if problem.kind is Pass.WEIGHTS else rhs.shape
    )
    channels, features = weights[-2:]
    is_pointwise = math.prod(problem.kernel_size) == 1
    is_f64 = np.dtype(np.float64) in (lhs.dtype, rhs.dtype)
    is_integer = lhs.dtype in BYTE_TYPES and rhs.dtype in BYTE_TYPES
    if problem.groups > 1:
        # To keep a NaN in its group, XLA would have to run f64 groups one after the other.
        is_thin = channels * features < 32 and (is_pointwise or is_integer) and not is_f64
    elif is_pointwise:  # To XLA this is a matmul.
        is_thin = min(channels, features) < 16
    elif is_f64 or is_integer:
        is_thin = channels * features < 32 or features < 4
    elif in_direct_loop:
        is_thin = channels * features < 16
    else:
        # With a kernel nearly as large as the input, most windows hang over an edge.
        overhangs = 4 * math.prod(problem.kernel_size) > max(math.prod(problem.input_size), 64)
        is_thin = channels * features < 8 and (math.prod(problem.stride) > 1 or overhangs)
    return (
        f"{channels}x{features} weights a tap leave most of our vectors empty" if is_thin else None
    )


def _fewest_for_layer(problem: Convolution, lhs: Any, rhs: Any) -> int:
    has_bytes = lhs.dtype in BYTE_TYPES or rhs.dtype in BYTE_TYPES
    is_slow = problem.groups > 1 or has_bytes or lhs.size >= 1 << 11
    return 1 << 10 if is_slow else 1 << 16


def left_to_xla(call: Call, operands: Sequence[Any]) -> str | None:
    """Why "auto" prefers XLA, if it does.

    A small custom call costs more than it saves, above all inside a loop, which XLA can otherwise
    compile as a whole. The slower XLA is at a form, the fewer multiply-adds repay the call.
    """
    problem, (lhs, rhs) = call.problem, operands[:2]
    thin = None
    if isinstance(problem, Convolution):
        fewest, thin = _fewest_for_layer(problem, lhs, rhs), thin_layer(call, operands)
    elif problem.result and all(problem.result[-1] in own for own in (problem.lhs, problem.rhs)):
        return "the result's last axis is a batch axis, which our kernels do not vectorise"
    elif not problem.rhs and call.steps:  # As `accelerate` writes a normalization.
        fewest = 1 << 18
    elif problem.depth(lhs.shape, rhs.shape) == 1:
        return "it sums nothing, so XLA can fuse it with its neighbours"
    else:
        fewest, thin = _fewest_for_matmul(problem, lhs, rhs), _thin_product(problem, lhs, rhs)
    if (work := problem.multiply_adds(lhs.shape, rhs.shape)) < fewest:
        return f"{work} multiply-adds are too few for a custom call"
    # With zero points XLA multiplies in 32 bits, which is slower than our kernels at their worst.
    return None if call.zero_points else thin
