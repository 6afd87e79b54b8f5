"""What "auto" gives our kernels on a CPU, and that the rest stays as the user wrote it."""

import functools
import re

import jax
import jax.numpy as jnp
import jax.scipy.signal
import numpy as np
import pytest
from jax import lax

import jax_xpu_dnn as xdnn
from benchmarks.layers import layer as layers
from tests.transform.checks import CHANNELS_LAST, conv, conv_first, fused_steps, with_gradients

pytestmark = [
    pytest.mark.skipif(
        jax.default_backend() != "cpu", reason="these are the rules for a processor"
    ),
    pytest.mark.usefixtures("x64", "auto"),
]


@pytest.fixture
def auto():
    with xdnn.use_backend("auto"):
        yield


def arrays(description):
    """From "2x3 3x4 bfloat16": shapes, then their type unless it is float32."""
    *shapes, dtype = (description + " float32" * description.split()[-1][0].isdigit()).split()
    return [jax.ShapeDtypeStruct([*map(int, shape.split("x"))], dtype) for shape in shapes]


def operations(function, *args):
    """The lowered program's convolutions, products, pools and custom calls, with their types."""
    text = jax.jit(function).lower(*args).as_text()
    names = "convolution|dot_general|custom_call|reduce_window|select_and_scatter"
    return [re.sub(r"%\w+", "", x) for x in re.findall(rf"stablehlo\.(?:{names}).*", text)]


def einsum(formula):
    return functools.partial(jnp.einsum, formula)


def integer_matmul(a, b):
    return jnp.matmul(a, b, preferred_element_type=jnp.int32)


def in_a_loop(step):
    return lambda x, w: lax.fori_loop(0, 2, lambda _, x: step(x, w), x)


def max_pool(size, stride):
    return lambda x: lax.reduce_window(
        x, -np.inf, lax.max, (1, size, size, 1), (1, stride, stride, 1), "VALID"
    )


blur = functools.partial(jax.scipy.signal.convolve2d, mode="same")

AS_WRITTEN = {
    "many small matrices times vectors": (jax.vmap(jnp.matmul), "100000x3x3 100000x3"),
    "many small matrices": (jnp.matmul, "400000x3x3 400000x3x3 bfloat16"),
    "few columns": (jnp.matmul, "65536x256 256x3"),
    "short sums": (jnp.matmul, "16384x8 8x128"),
    "short sums of bytes": (integer_matmul, "32768x2 2x64 int8"),
    "a dot product": (jnp.vdot, "9000000 9000000"),
    "matrices that fit the cache, times vectors": (einsum("bij,bj->bi"), "4096x64x64 4096x64"),
    "short runs of an operand": (einsum("bik,bjk->ij"), "900x64x9 900x128x9"),
    "a few rows at a time": (einsum("bkt,kn->btn"), "32x512x16 512x256"),
    "a few outputs of a wide layer": (conv_first, "1x226x4x4 16x226x7x7"),
    "one token times widened rows": (
        lambda x, w: x.astype(np.float32) @ w.T.astype(np.float32),
        "1x768 50257x768 bfloat16",
    ),
    "bf16 times bytes": (lambda x, w: x @ w.astype(np.int8), "256x2048 2048x256 bfloat16"),
    "a large kernel with few outputs": (conv, "1x39x39x64 7x7x64x8"),
    "a pool with a remainder": (max_pool(3, 3), "506x32x32x1"),
    "f64": (jnp.matmul, "4096x4096 4096 float64"),
    "a computed matrix times a vector": (lambda a, v: jnp.exp(a) @ v, "4096x4096 4096"),
    "a shallow product that is reduced": (lambda a, b: abs(a @ b).min(1), "65536x32 32x64"),
    "one channel in f64": (blur, "512x512 5x5 float64"),
    "one channel in a loop": (in_a_loop(blur), "256x256 3x3"),
    "two taps": (jnp.convolve, "65536 2"),
    "a filter as long as the signal": (jax.vmap(jnp.convolve, (0, None)), "8x800 700"),
    "a colour matrix": (conv_first, "8x3x256x256 3x3x1x1"),
    "gaps between windows": (functools.partial(conv, stride=4), "8x64x64x3 3x3x3x32"),
    "constants": (lambda v: jnp.eye(256) @ jnp.tri(256) @ v, "256"),
    "a global pool": (max_pool(7, 1), "32x7x7x512"),
    "a tiled pool of few channels": (max_pool(2, 2), "64x24x24x6"),
}


@pytest.mark.parametrize("name", AS_WRITTEN)
def test_xla_gets_what_the_user_wrote(name):
    function, description = AS_WRITTEN[name]
    args = arrays(description)
    assert operations(xdnn.accelerate(function), *args) == operations(function, *args)
    records = xdnn.explain(function)(*args)
    assert all(record.backend == "xla" and record.reason for record in records)
    if args[0].dtype != np.int8:
        ours, stock = (with_gradients(f) for f in (xdnn.accelerate(function), function))
        assert operations(ours, *args) == operations(stock, *args)


OURS = {
    "a dense layer": (jnp.matmul, "4x128x768 768x768"),
    "one token": (jnp.matmul, "1x4096 4096x4096"),
    "one token, transposed": (lambda x, w: x @ w.T, "1x512 512x512"),
    "eight tokens": (jnp.matmul, "8x1024 1024x1024 bfloat16"),
    "bytes": (integer_matmul, "8x64 64x64 int8"),
    "attention scores": (einsum("bqhd,bkhd->bhqk"), "8x197x12x64 8x197x12x64"),
    "attention values": (einsum("bhqk,bkhd->bqhd"), "8x12x197x197 8x197x12x64"),
    "a very large result of short sums": (lambda x, dy: x.T @ dy, "8x4096 8x4096"),
    "one channel in f32": (blur, "512x512 5x5"),
    "one channel, channels-last, in a loop": (in_a_loop(conv), "1x64x64x1 3x3x1x1"),
    "many channels in f64": (conv, "2x32x32x16 3x3x16x16 float64"),
    "groups in f64": (functools.partial(conv, feature_group_count=8), "1x64x64x8 3x3x1x8 float64"),
}


@pytest.mark.parametrize("name", OURS)
def test_our_kernels_keep(name):
    function, description = OURS[name]
    assert [record.backend for record in xdnn.explain(function)(*arrays(description))] == ["native"]


def test_every_pass_of_the_benchmarked_layers_is_ours():
    for layer in layers.read(layers.parse_options(None, [])):
        args = [jax.ShapeDtypeStruct(shape, np.float32) for shape in layer.shapes[:2]]
        records = xdnn.explain(with_gradients(layer.stock))(*args)
        assert [record.backend for record in records] == ["native"] * 3, layer.name


def test_a_transpose_that_would_leave_few_columns_stays_outside_the_call():
    def shrink(image, weights):
        return jnp.tensordot(image, weights, (1, 0)).transpose(0, 2, 1)

    (record,) = xdnn.explain(shrink)(*arrays("256x1024x32 1024x512"))
    assert (record.backend, record.shapes[2]) == ("native", (256, 512, 32))
    (record,) = xdnn.explain(shrink)(*arrays("256x1024x16 1024x512"))
    assert (record.backend, record.shapes[2]) == ("native", (256, 16, 512))


def test_a_product_that_xla_gets_stays_in_bytes():
    (product,) = operations(xdnn.matmul, *arrays("32768x2 2x64 int8"))
    assert "xi8>) -> tensor<32768x64xi32>" in product


def test_an_outer_product_for_xla_needs_no_transpose():
    def gradient(x, w):
        return jax.grad(lambda w: xdnn.matmul(x, w, transpose_b=True).sum())(w)

    assert "transpose" not in jax.jit(gradient).lower(*arrays("1x300 9000x300")).as_text()


def test_nothing_fuses_in_f64():
    args = arrays("2x32x32x16 3x3x16x16 float64")
    assert fused_steps(lambda x, w: jnp.tanh(conv(x, w)), *args) == [[]]


def test_a_depthwise_layer_of_one_tap_is_a_product_that_keeps_a_nan_in_its_channel():
    def layer(x, w):
        return lax.conv_general_dilated(x, w, (1, 1), "VALID", None, None, CHANNELS_LAST, 4)

    x, dy = np.random.default_rng(0).integers(-4, 5, (2, 8, 16, 16, 4)).astype(np.float32)
    x[3, 2, 1, 0], w = np.nan, np.arange(4, dtype=np.float32).reshape(1, 1, 1, 4)

    def passes(x, w, dy):
        y, pull_back = jax.vjp(layer, x, w)
        return y, *pull_back(dy)

    assert not operations(xdnn.accelerate(passes), x, w, dy)
    expected = x * w, dy * w, (x * dy).sum((0, 1, 2), keepdims=True)
    for actual, wanted in zip(xdnn.accelerate(passes)(x, w, dy), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)


def test_the_weight_gradient_of_one_tap_adds_many_equal_terms_accurately():
    def gradient(x, w):
        return jax.vjp(lambda w: xdnn.convolution(x, w, groups=4), w)[1](x)[0]

    x = np.full((4, 512, 512, 4), 0.1, np.float32)
    dw = jax.jit(gradient)(x, np.ones((1, 1, 1, 4), np.float32))
    np.testing.assert_allclose(dw, 2**20 * float(x[0, 0, 0, 0]) ** 2, rtol=1e-5)
