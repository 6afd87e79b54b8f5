"""By default an output depends on its own window alone, and equal windows give equal bits."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_xpu_dnn as xdnn
from tests import oracle, windows
from tests.cases import Case, expected_passes, three_passes
from tests.harness import BF16, F16, F32, random, randoms

# Under `fast_math`, both run by Winograd's algorithm.
IMAGE = Case((1, 24, 24, 48), 48, padding=1)
CAUSAL = Case((1, 256, 128), 128, padding=((2, 0),))


def test_a_sum_of_squares_beside_zeros_has_a_root(native):
    x, w = randoms(IMAGE.x, IMAGE.w)
    x[:, 5:15, 6:17] = 0

    def norms(x, w):
        return jnp.sqrt(xdnn.convolution(x * x, abs(w), padding=1) + 1e-6)

    expected = np.sqrt(oracle.convolution(x * x, abs(w), **IMAGE.geometry) + 1e-6)
    native.check(norms, (x, w), expected, slack=1e-6)


def test_a_black_background_keeps_relus_closed(native):
    model = nn.Sequential([nn.Conv(32, (3, 3)), nn.relu, nn.Conv(64, (3, 3)), nn.relu])
    strokes = np.zeros((2, 28, 28, 1), F32)
    strokes[0, 5:22, 13:15] = strokes[1, 9:11, 4:20] = 1
    variables = jax.jit(model.init)(jax.random.key(0), strokes)
    gradients = jax.grad(lambda variables, x: ((model.apply(variables, x) - 1) ** 2).sum())
    native.check_like(xdnn.accelerate(gradients), gradients, (variables, strokes))


def test_masks_and_small_integers_are_summed_exactly(native):
    mask = (random(IMAGE.x[:-1]) > 1.5)[..., None] * np.ones(IMAGE.x, F32)
    args = mask, np.ones(IMAGE.w, F32), np.round(4 * random(IMAGE.y))
    native.check(three_passes(IMAGE), args, expected_passes(IMAGE, *args), slack=0)


def test_a_causal_layer_ignores_its_future(native):
    x, w, dy = randoms(CAUSAL.x, CAUSAL.w, CAUSAL.y)
    now = 101
    dy[:, now:] = 0
    other, only_future = x.copy(), x.copy()
    other[:, now:] *= -3
    only_future[:, : now - 1] = 0  # The last output with a gradient meets it in its last tap.

    def passes(*inputs):
        return [three_passes(CAUSAL)(x, w, dy) for x in inputs]

    for label, (one, two, three) in native.results(passes, x, other, only_future).items():
        windows.assert_same_bits(one.y[:, :now], two.y[:, :now], label)
        assert not one.dx[:, now:].any(), label
        assert not three.dw[:2].any() and three.dw[2].all(), label


def test_a_fill_value_stays_in_its_windows(native):
    x, w = randoms(IMAGE.x, IMAGE.w)
    x[:, 9, 9] = 1e20
    outside = np.ones(IMAGE.y, F32)
    outside[:, 8:11, 8:11] = 0
    expected = oracle.convolution(x, w, **IMAGE.geometry) * outside
    native.check(lambda x, w: xdnn.convolution(x, w, padding=1) * outside, (x, w), expected)


LAYERS = {
    "dense": Case((2, 13, 14, 67), 59, padding=1),
    "deep": Case((2, 5, 7, 300), 19, padding=1),
    "stem": Case((2, 29, 31, 3), 20, kernel=7, stride=2, padding=3),
    "few_outputs": Case((2, 13, 15, 70), 2, padding=1),
    "strided": Case((2, 18, 21, 20), 36, kernel=4, stride=2, padding=1),
    "dilated": Case((2, 17, 19, 33), 35, padding=((2, 2), (3, 3)), dilation=(2, 3)),
    "3d": Case((1, 6, 7, 9, 24), 22, padding=1),
    "groups_of_4": Case((2, 13, 15, 36), 36, padding=1, groups=9),
    "unequal_groups": Case((2, 13, 15, 30), 21, padding=1, groups=3),
    "depthwise": Case((2, 19, 23, 43), 43, kernel=5, padding=2, groups=43),
    "multiplier": Case((2, 90, 24), 48, kernel=5, stride=2, padding=2, groups=24),
    "long_depthwise": Case((2, 700, 16), 16, kernel=601, padding=9, groups=16),
}
IN_16_BITS = [(name, BF16) for name in ("dense", "stem", "few_outputs", "groups_of_4", "depthwise")]


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, F32) for name in LAYERS), *IN_16_BITS, ("dense", F16)], ids=str
)
def test_layers(native, name, dtype):
    case = LAYERS[name]
    passes = windows.wide_passes(case)
    windows.check_only_its_window_matters(native, passes, case, dtype)
    if native.name != "onednn":
        windows.check_equal_windows_give_equal_bits(native, passes, case, dtype)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(5, 1101, 67), (14, 523, 131), (53, 2101, 37), (131, 701, 3), (601, 5, 7)],
)
def test_equal_rows_of_a_matmul_give_equal_bits(native, rows, depth, columns, dtype):
    if native.name == "onednn":
        pytest.skip("oneDNN orders its sums as it likes")
    a, b = randoms((depth,), (depth, columns), dtype=dtype)
    a = np.tile(a, (rows, 1))

    def products(a, b, a_t, b_t):
        return {
            "a @ b": xdnn.matmul(a, b, out_dtype=F32),
            "a @ b.T": xdnn.matmul(a, b_t, transpose_b=True, out_dtype=F32),
            "a.T @ b": xdnn.matmul(a_t, b, 0.3, transpose_a=True, post_ops="gelu", out_dtype=F32),
            "columns": xdnn.matmul(b_t, a_t, out_dtype=F32).T,
        }

    for label, results in native.results(products, a, b, a.T, b.T).items():
        for name, y in results.items():
            windows.assert_same_bits(y, np.broadcast_to(y[0], y.shape), f"{name} on {label}")
