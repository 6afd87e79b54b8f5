"""One side of a contraction: its values, and what turns them into real numbers."""

from __future__ import annotations

import dataclasses
import enum
from typing import Any

import jax
import numpy as np

from jax_xpu_dnn.core.types import BYTE_TYPES, Shape


class Format(enum.Enum):
    """How a factor's values are stored, which decides the kernels that can read them."""

    FLOATS = enum.auto()
    BYTES = enum.auto()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Factor:
    """The real array `(values - zero_point) * scale`, where None changes nothing.

    All three have the same axes, and each entry of `scale` covers a `block` of values. No block may
    end inside a sum. The parts are arrays, or anything that stands for them, such as their types.
    """

    values: Any
    scale: Any = None
    zero_point: Any = None  # Broadcasts to the values.

    @property
    def shape(self) -> Shape:
        return tuple(self.values.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = self.values.dtype
        return dtype

    @property
    def format(self) -> Format:
        return Format.BYTES if self.dtype in BYTE_TYPES else Format.FLOATS

    @property
    def block(self) -> tuple[int | None, ...]:
        """On each axis, how many values share an entry of `scale`. None means all of them."""
        entries = (1,) * len(self.shape) if self.scale is None else self.scale.shape
        sizes = zip(self.shape, entries, strict=True)
        return tuple(None if count in (0, 1) else size // count for size, count in sizes)

    def centred(self, dtype: np.dtype[Any]) -> Any:
        """The values less the zero point, in `dtype` if there is one to subtract."""
        if self.zero_point is None or self.format is Format.FLOATS:
            return self.values
        return self.values.astype(dtype) - self.zero_point.astype(dtype)
