"""The matmul that XLA gets for a layer whose windows lie side by side. Any platform can run it."""

import jax
import numpy as np
import pytest

from jax_xpu_dnn.backends import selection
from jax_xpu_dnn.backends.xla import on_cuda
from tests.cases import Case, expected_passes, three_passes
from tests.cuda.test_lowering import lowered
from tests.harness import Backend, randoms

CASES = {
    "square": Case((2, 32, 48, 3), 24, kernel=16, stride=16),
    "7x7": Case((2, 21, 15, 3), 24, kernel=7, stride=7),
    "ragged": Case((2, 45, 31, 3), 8, kernel=(14, 9), stride=(14, 9), padding=((3, 0), (0, 8))),
    "audio": Case((3, 200, 1), 16, kernel=40, stride=40),
    "video": Case((1, 4, 20, 20, 3), 8, kernel=(2, 10, 10), stride=(2, 10, 10)),
}


@pytest.mark.parametrize("name", CASES)
def test_each_pass_is_one_matmul(name, monkeypatch):
    case = CASES[name]
    text = lowered(three_passes(case), (case.x, case.w, case.y))
    assert text.count("stablehlo.dot_general") == 3 and "stablehlo.convolution" not in text

    monkeypatch.setattr(selection, "on_cpu", on_cuda)
    args = randoms(case.x, case.w, case.y)
    Backend("xla").check(three_passes(case), args, expected_passes(case, *args))


def test_each_example_may_have_its_own_weights(monkeypatch):
    monkeypatch.setattr(selection, "on_cpu", on_cuda)
    case = CASES["ragged"]
    args = randoms(*((2, *shape) for shape in (case.x, case.w, case.y)))
    each = [expected_passes(case, *own) for own in zip(*args, strict=True)]
    expected = jax.tree.map(lambda *results: np.stack(results), *each)
    Backend("xla").check(jax.vmap(three_passes(case)), args, expected)
