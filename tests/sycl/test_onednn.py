"""What oneDNN itself computes under "onednn", and that `explain` tells the truth about it."""

import functools

import jax
import numpy as np
import pytest

import jax_xpu_dnn as xdnn
from jax_xpu_dnn.backends import sycl
from tests import oracle
from tests.cases import Case, check_float_passes
from tests.harness import BF16, F16, F32, I8, I32, U8, Backend, python, random, randoms

ONEDNN = Backend("onednn")


def kernels(function, *args):
    with xdnn.use_backend("onednn"):
        return [record.kernel for record in xdnn.explain(function)(*args)]


def executed(script):
    """The primitives that a script runs, by oneDNN's own log, without the reorders."""
    start = "import jax, jax_xpu_dnn as xdnn\nfrom tests.harness import *\n"
    result = python("-c", start + script, JAX_XPU_DNN_BACKEND="onednn", ONEDNN_VERBOSE="1")
    assert result.returncode == 0, result.stderr
    return [x for x in result.stdout.splitlines() if ",exec," in x and ",reorder," not in x]


def test_its_primitives_run_with_the_steps_that_mean_the_same():
    forward, data, weights, affine, relu = executed("""
x, w, dy, bias = randoms((2, 9, 9, 16), (3, 3, 16, 32), (2, 7, 7, 32), (32,))
xdnn.convolution(x, w, bias).block_until_ready()
xdnn.convolution_backward_data(dy, w, x.shape).block_until_ready()
jax.block_until_ready(xdnn.convolution_backward_weights(dy, x, w.shape))
xdnn.matmul(x, w[0, 0], bias, post_ops=[xdnn.Binary("mul", 2.0), "abs"]).block_until_ready()
xdnn.matmul(x, w[0, 0], bias, post_ops="relu").block_until_ready()
""")
    assert ",convolution," in forward and "binary_add" in forward
    assert ",deconvolution," in data
    assert ",backward_weights," in weights
    assert all(part in affine for part in (",matmul,", "binary_add", "binary_mul", "eltwise_abs"))
    assert ",matmul," in relu and "post-ops" not in relu
    for line in (forward, data, weights, affine, relu):
        assert "scratchpad:user" in line and "deterministic:1" in line


@pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=str)
@pytest.mark.parametrize("groups", [1, 4, 32])
def test_it_takes_every_pass_of_a_usual_layer(groups, dtype):
    case = Case((2, 14, 14, 32), 32, stride=2, padding=1, groups=groups)

    def passes(x, w, dy):
        y, pullback = jax.vjp(functools.partial(xdnn.convolution, **case.options), x, w)
        return y, pullback(dy)

    names = kernels(passes, *randoms(case.x, case.w, case.y, dtype=dtype))
    assert [name.startswith("oneDNN") for name in names] == [True] * 3


@pytest.mark.parametrize(
    ("function", "shapes", "dtype", "reason"),
    [
        (functools.partial(xdnn.convolution, padding=-1), [(1, 9, 4), (3, 4, 4)], F32, "negative"),
        (jax.vmap(xdnn.convolution), [(2, 1, 9, 4), (2, 3, 4, 4)], F32, "batch of weights"),
        (xdnn.matmul, [(4, 0), (0, 4)], F32, "empty sums"),
        (xdnn.matmul, [(4, 2000), (2000, 4)], I8, "exact"),
    ],
    ids=["padding", "vmap", "empty", "integers"],
)
def test_explain_says_why_our_kernels_run_instead(function, shapes, dtype, reason):
    (name,) = kernels(function, *randoms(*shapes, dtype=dtype))
    assert "(ours: oneDNN has" in name and reason in name


def test_explain_knows_that_zero_points_can_make_a_sum_inexact():
    a, b = randoms((4, 500), (500, 4), dtype=I8)
    assert kernels(xdnn.matmul, a, b)[0].startswith("oneDNN")
    assert "exact" in kernels(xdnn.matmul, xdnn.Quantized(a, 1.0, random((4, 1), I8)), b)[0]


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("groups", [1, 3, 21])
@pytest.mark.parametrize("transposed", [False, True], ids=["convolution", "deconvolution"])
def test_its_post_ops_have_our_values_and_pass_nan(transposed, groups, dtype):
    case = Case((2, 9, 10, 21), 21, padding=1, groups=groups)
    x, w, bias, residual = randoms(case.x, case.w, (21,), case.y, dtype=dtype)
    x[0, 0, 0, 0] = bias[5] = residual[1, 4, 4, 20] = np.nan
    layer = xdnn.deconvolution if transposed else xdnn.convolution

    def fused(x, w, bias, residual):
        chain = [xdnn.Binary("sub", residual), "abs", xdnn.Binary("mul", -0.5), "square"]
        return layer(x, w, bias, **case.options, post_ops=chain)

    if transposed:
        v = oracle.backward_data(x, w, case.x, **case.geometry)
    else:
        v = oracle.convolution(x, w, **case.geometry)
    expected = np.square(v + oracle.real(bias) - oracle.real(residual)) / 4
    ONEDNN.check(fused, (x, w, bias, residual), expected, dtype=dtype)


@pytest.fixture
def narrow_on_processor():
    sycl.extension().onednn.allow_narrow_types(True)
    yield
    sycl.extension().onednn.allow_narrow_types(False)


def test_its_integer_kernels_take_zero_points_and_scales(narrow_on_processor):
    """With 7-bit activations they are exact on every processor."""
    a = xdnn.Quantized(random((30, 300), U8) // 2, 0.5, 37)
    b = xdnn.Quantized(random((300, 20), I8), 2.0 ** -np.arange(20), -5)
    case = Case((2, 8, 8, 16), 16, padding=1)
    x, w = random(case.x, U8) // 2, random(case.w, I8)

    def products(a, b, x, w):
        return xdnn.matmul(a, b), xdnn.convolution(x, w, padding=1)

    for name in kernels(products, a, b, x, w):
        assert name.startswith("oneDNN") and "widened" not in name
    y = oracle.convolution(x, w, **case.geometry).astype(I32)
    ONEDNN.check(products, (a, b, x, w), (oracle.dequantize(a) @ oracle.dequantize(b), y), slack=0)


def test_the_strided_1x1_weight_gradient_avoids_a_kernel_that_overruns_its_memory():
    check_float_passes(ONEDNN, Case((32, 32, 32, 4), 8, kernel=1, stride=2))


def test_more_shapes_than_its_cache_holds():
    case = Case((1, 6, 6, 8), 8)
    check_float_passes(ONEDNN, case)
    a, b = randoms((300, 5), (5, 3))
    ONEDNN.check(
        lambda a, b: [xdnn.matmul(a[:rows], b)[-1] for rows in range(1, 301)], (a, b), [*(a @ b)]
    )
    check_float_passes(ONEDNN, case)
