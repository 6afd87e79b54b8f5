"""The sliding kernels: each run of taps, stride and width of a tile, in all three passes."""

import numpy as np
import pytest

import jax_xpu_dnn as xdnn
from tests import oracle
from tests.cases import Case, check_passes
from tests.harness import BF16, F32, randoms


@pytest.mark.parametrize(
    ("taps", "stride", "width", "dtype"),
    [
        (2, 1, 14, F32),
        (2, 2, 9, BF16),
        (3, 1, 1, F32),
        (3, 1, 23, F32),
        (3, 2, 31, F32),
        (4, 2, 27, F32),
        (5, 1, 11, BF16),
        (6, 2, 16, F32),
        (7, 2, 150, F32),
        (9, 1, 8, F32),
        (15, 1, 75, BF16),
    ],
    ids=str,
)
def test_runs_of_taps(native, taps, stride, width, dtype):
    padding = ((1, 2), (taps // 2, taps))
    case = Case((2, 5, width, 19), 19, kernel=(3, taps), stride=stride, padding=padding, groups=19)
    check_passes(native, case, dtype)


def test_a_nan_reaches_only_its_windows(native):
    x, w = randoms((1, 9, 10, 19), (3, 8, 1, 19))
    x[0, 4, 9, 3] = x[0, 0, 0, 18] = np.nan
    expected = oracle.convolution(x, w, **Case(x.shape, 19, kernel=(3, 8), groups=19).geometry)
    native.check(lambda x, w: xdnn.convolution(x, w, groups=19), (x, w), expected)
