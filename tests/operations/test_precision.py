"""`precision` takes all of lax's spellings, and never gives less than a dot algorithm asks for."""

import re

import jax
import numpy as np
import pytest
from jax import lax

import jax_xpu_dnn as xdnn
from tests import oracle
from tests.cases import Case
from tests.harness import BF16, F16, F32, F64, randoms

DEFAULT, HIGH, HIGHEST = lax.Precision.DEFAULT, lax.Precision.HIGH, lax.Precision.HIGHEST
PRESETS = {
    "ANY_F8_ANY_F8_F32": DEFAULT,
    "ANY_F8_ANY_F8_ANY_FAST_ACCUM": DEFAULT,
    "BF16_BF16_BF16": DEFAULT,
    "BF16_BF16_F32": DEFAULT,
    "F16_F16_F16": HIGH,
    "F16_F16_F32": HIGH,
    "TF32_TF32_F32": HIGH,
    "BF16_BF16_F32_X3": HIGHEST,
    "BF16_BF16_F32_X6": HIGHEST,
    "BF16_BF16_F32_X9": HIGHEST,
    "TF32_TF32_F32_X3": HIGHEST,
    "F32_F32_F32": HIGHEST,
}


def levels(**options):
    """The precisions that XLA is given for a convolution, a matmul and their gradients."""

    def loss(x, w):
        y = xdnn.convolution(x, w, post_ops="tanh", **options)
        return (xdnn.matmul(y, w[0], **options) ** 2).sum()

    with xdnn.use_backend("xla"):
        text = jax.jit(jax.grad(loss, (0, 1))).lower(*randoms((1, 5, 4), (2, 4, 4))).as_text()
    lines = re.findall(r"stablehlo\.(?:convolution|dot_general).*", text)
    assert len(lines) >= 6
    return {lax.Precision[max(re.findall("HIGH(?:EST)?", x), default="DEFAULT")] for x in lines}


@pytest.mark.parametrize("name", PRESETS)
def test_presets(name):
    for spelling in name, name.lower(), lax.DotAlgorithmPreset[name]:
        assert levels(precision=spelling) == {PRESETS[name]}
    with jax.default_matmul_precision(name):
        assert levels() == {PRESETS[name]}


@pytest.mark.parametrize(
    ("precision", "level"),
    [
        (lax.DotAlgorithm(BF16, BF16, F32), DEFAULT),
        (lax.DotAlgorithm(F16, F16, F32), HIGH),
        (lax.DotAlgorithm(BF16, BF16, F32, 1, 1, 3), HIGHEST),
        (lax.DotAlgorithm(BF16, BF16, F32, 3, 3, 6), HIGHEST),
        (lax.DotAlgorithm(BF16, F32, F32), HIGHEST),
        (lax.DotAlgorithmPreset.DEFAULT, DEFAULT),
        (["bfloat16", "tensorfloat32"], HIGH),
        ((HIGHEST, DEFAULT), HIGHEST),
    ],
)
def test_other_spellings(precision, level):
    assert levels(precision=precision) == {level}


@pytest.mark.parametrize("precision", ["F32_F32_F32", "BF16_BF16_F32_X3", "F64_F64_F64"])
@pytest.mark.cpu_kernels("no other has Winograd's algorithm")
def test_precise_algorithms_overrule_fast_math(native, fast_math, precision):
    case = Case((1, 24, 24, 48), 48)
    x, w = (np.round(4 * array) for array in randoms(case.x, case.w))

    def layer(x, w):
        return xdnn.convolution(x, w, precision=precision)

    assert "Winograd" not in xdnn.explain(layer)(x, w)[0].kernel
    native.check(layer, (x, w), oracle.convolution(x, w, **case.geometry), slack=0)


@pytest.mark.parametrize(
    ("precision", "default"),
    [("F64_F64_F64", None), (lax.DotAlgorithm(F32, F32, F64), None), (None, "F64_F64_F64")],
)
@pytest.mark.cpu_kernels("the GPU kernels have no float64")
def test_sums_in_f64_without_x64(backend, precision, default):
    """In f32, a large pair that cancels would swallow the small terms in most orders."""
    terms = np.tile(np.array([1, 2**30, 1, -(2**30), 1], F32), 9)
    x, ones = np.tile(terms, (8, 1)), np.ones((45, 8), F32)

    def results(x, ones):
        def layer(w):
            return xdnn.matmul(ones.T, w, post_ops="square", precision=precision)

        return (
            xdnn.matmul(x, ones, precision=precision),
            xdnn.convolution(x[..., None], ones[:, None], precision=precision)[:, 0],
            *jax.jvp(layer, (x.T,), (x.T,)),
            jax.vjp(lambda w: xdnn.matmul(x.T, w, precision=precision), ones[:8])[1](ones)[0],
        )

    expected = [np.full((8, 8), value) for value in (27, 27, 27**2, 2 * 27**2, 27)]
    with jax.default_matmul_precision(default):
        backend.check(results, (x, ones), expected, dtype=F32, slack=0)
