"""Each tuned CUDA kernel keeps outputs to their windows, and gives equal windows equal bits."""

import pytest

from tests import windows
from tests.cuda.test_tuned_kernels import LAYERS, NATIVE
from tests.harness import BF16, F16, F32

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.parametrize(
    "check", [windows.check_only_its_window_matters, windows.check_equal_windows_give_equal_bits]
)
@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_windows(name, dtype, check):
    _, case = LAYERS[name]
    check(NATIVE, windows.wide_passes(case), case, dtype)
