"""The form in which XLA gets a thin depthwise layer on a CPU."""

import jax
import numpy as np
import pytest

from tests.cases import Case, check_passes, expected_passes, three_passes
from tests.harness import BF16, F32, F64, U8, Backend, randoms

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU has this form")

XLA = Backend("xla")
LAYERS = {
    "same": Case((2, 7, 6, 3), 3, padding=1, groups=3),
    "dilated, cropped": Case((2, 19, 4), 4, kernel=4, dilation=3, padding=((-2, 11),), groups=4),
    "3-D": Case((1, 4, 5, 3, 2), 2, kernel=(2, 3, 1), groups=2, layout="channels_first"),
    "one tap, padded": Case((2, 5, 4, 9), 9, kernel=1, padding=((2, -1), (0, 1)), groups=9),
}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, F32) for name in LAYERS), ("same", BF16), ("same", U8), ("one tap, padded", F64)],
)
def test_passes(name, dtype):
    check_passes(XLA, LAYERS[name], dtype)


@pytest.mark.parametrize(("name", "convolutions"), [("same", 1), ("one tap, padded", 0)])
def test_a_nan_reaches_only_its_own_windows(name, convolutions):
    case = LAYERS[name]
    x, w, dy = map(np.array, randoms(case.x, case.w, case.y))
    x[1, 2, 2, 0] = dy[0, 3, 2, 1] = np.nan
    program = XLA.compile(three_passes(case), x, w, dy)
    assert program.as_text().count(" convolution(") == convolutions
    for actual, wanted in zip(program(x, w, dy), expected_passes(case, x, w, dy), strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-4)
