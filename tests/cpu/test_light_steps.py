"""The microkernels apply a bias, a residual and an activation themselves, as the epilogue would."""

import jax
import numpy as np
import pytest

import jax_xpu_dnn as xdnn
from tests import oracle
from tests.harness import Backend, random

# Whole vectors of columns. The first sum has several chunks, and the second several segments.
PRODUCTS = [((7, 2100), (2100, 80)), ((13, 700), (700, 16))]


@pytest.mark.parametrize("activation", ["relu", "relu6", "silu", "gelu", "gelu_erf", "hard_swish"])
def test_every_kernel_with_special_values(activation):
    xs, ws = ([random(shape) / 4 for shape in side] for side in zip(*PRODUCTS, strict=True))
    image, taps = random((1, 3, 17, 48)), random((1, 3, 1, 48))
    sums = [x.astype(float) @ w for x, w in zip(xs, ws, strict=True)]
    sums.append(sum(image[:, :, t : t + 15].astype(float) * taps[0, t, 0] for t in range(3)))
    biases = [random(y.shape[-1:], seed=1) for y in sums]
    for bias in biases:
        bias[:3] = np.nan, np.inf, -1e30
    residual = random(sums[0].shape, seed=2)

    def layers(xs, ws, image, residual):
        return [
            xdnn.matmul(
                xs[0], ws[0], biases[0], post_ops=[xdnn.Binary("add", residual), activation]
            ),
            xdnn.matmul(xs[1], ws[1], biases[1], post_ops=activation),
            xdnn.convolution(image, taps, biases[2], groups=48, post_ops=activation),
        ]

    before = [y + bias for y, bias in zip(sums, biases, strict=True)]
    before[0] += residual
    with np.errstate(all="ignore"):
        expected = jax.tree.map(oracle.ELTWISE[activation], before)
    Backend("native").check(layers, (xs, ws, image, residual), expected)


@pytest.mark.parametrize("ending", ["nothing", "residual", "relu", "relu6"])
def test_short_sums_with_even_and_odd_counts_of_vectors(ending):
    """Small integers make every sum exact. 23 rows need tiles of six rows and of five."""
    shapes = [(8, 16), (24, 24), (16, 72), (192, 40), (200, 24), (20, 32), (32, 8), (8, 30)]
    xs = [np.round(random((23, depth))) for depth, _ in shapes]
    ws = [np.round(random(shape, seed=1)) for shape in shapes]
    biases = [np.round(random((columns,), seed=2)) for _, columns in shapes]
    residuals = [np.round(random((23, columns), seed=3)) for _, columns in shapes]
    for bias in biases:
        bias[[0, 3, -1]] = np.nan, -np.inf, np.inf

    def layer(x, w, bias, residual):
        steps = {"nothing": [], "residual": [xdnn.Binary("add", residual)]}.get(ending, [ending])
        return xdnn.matmul(x, w, bias, post_ops=steps)

    def expected(x, w, bias, residual):
        y = x.astype(float) @ w + bias + (ending == "residual") * residual
        return oracle.ELTWISE[ending](y) if "relu" in ending else y

    operands = xs, ws, biases, residuals
    Backend("native").check(
        lambda *operands: jax.tree.map(layer, *operands),
        operands,
        jax.tree.map(expected, *operands),
    )
