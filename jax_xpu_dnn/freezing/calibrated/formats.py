"""The range of an activation, and the 8-bit format that covers it."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import numpy as np

from jax_xpu_dnn.core import epilogue

# A channel's steps are no finer than this share of the widest channel's, so that one which was
# quiet during calibration still has room.
_SMALLEST_SHARE = 1 / 4


class Range(NamedTuple):
    """It holds 0. The ends are scalars, or vectors with an entry for each channel."""

    low: Any = 0.0
    high: Any = 0.0

    def whole(self) -> Range:
        """The same for all channels."""
        return Range(np.min(self.low), np.max(self.high))


def joined(*ranges: Range) -> Range:
    """It tells channels apart only if all of these do."""
    if len({np.shape(each.low) for each in ranges}) > 1:
        ranges = tuple(each.whole() for each in ranges)
    lows, highs = zip(*ranges, strict=True)
    return Range(np.min(lows, 0), np.max(highs, 0))


class Format(NamedTuple):
    """Of an array in uint8, which stands for `(values - zero_point) * scales`."""

    scale: float
    zero_point: int
    shares: tuple[float, ...] = (1.0,)  # Of `scale`: one for all, or one for each channel.

    @classmethod
    def covering(cls, seen: Range) -> Format:
        """It represents 0 exactly.

        A narrow channel gets finer steps. The weights that read it shrink by the same share, which
        costs them precision, so the square root splits the imbalance between the two.
        """
        low, high = (np.atleast_1d(end).astype(np.float64) for end in seen)
        reach = np.maximum(-low, high)
        if reach.max() < 255e-30:
            return cls(1.0, 0)
        shares = np.maximum(np.sqrt(reach / reach.max()), _SMALLEST_SHARE).astype(np.float32)
        lowest, highest = (low / shares).min(), (high / shares).max()
        scale = float(np.float32((highest - lowest) / 255))
        return cls(scale, round(-lowest / scale), tuple(shares.tolist()))

    def scales(self, rank: int) -> np.ndarray[Any, Any]:
        """For an array of that rank, whose last axis has the channels. A scalar has none."""
        shares = np.reshape(self.shares, (1,) * (rank - 1) + (-1,)) if rank else 1
        return np.asarray(self.scale * shares, np.float32)

    def round(self, x: jax.Array) -> jax.Array:
        shifted = x.astype(np.float32) * (1 / self.scales(x.ndim)) + self.zero_point
        return epilogue.convert(shifted, np.dtype(np.uint8))
