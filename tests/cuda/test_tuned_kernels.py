"""Each tuned CUDA kernel, at the edges of its tiles, with its epilogue and with NaN."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_xpu_dnn as xdnn
from tests import oracle
from tests.cases import Case, expected_passes, three_passes
from tests.harness import BF16, F16, F32, Backend, random
from tests.strategies import cases

pytestmark = pytest.mark.usefixtures("gpu")

NATIVE = Backend("native")
STRIPS, TOEPLITZ = "tuned depthwise", "tuned depthwise, on tensor cores"
NARROW = "tuned for few channels, on tensor cores"
CHANNELS, GROUPS = "tuned depthwise, sliding", "tuned for groups, sliding"


def depthwise(x, kernel, **geometry):
    return Case(x, x[-1], kernel, groups=x[-1], **geometry)


# The kernel that 16-bit floats get under `fast_math`, and a layer.
LAYERS = {
    "3x3": (CHANNELS, depthwise((2, 57, 55, 144), 3, padding=1)),
    "3x3_7_wide": (CHANNELS, depthwise((3, 7, 7, 968), 3, padding=1)),
    "3x3_58_channels": (CHANNELS, depthwise((2, 20, 21, 58), 3, padding=((2, 4), (-1, 3)))),
    "3x3_stride_2": (CHANNELS, depthwise((3, 28, 31, 22), 3, stride=2, padding=((0, 1), (1, 1)))),
    "5x5": (CHANNELS, depthwise((2, 19, 15, 67), 5, padding=2)),
    "5x5_stride_2": (CHANNELS, depthwise((2, 33, 41, 40), 5, stride=2, padding=2)),
    "5x5_cropped": (CHANNELS, depthwise((2, 24, 22, 9), 5, stride=2, padding=((-3, 1), (5, -2)))),
    "7x7": (CHANNELS, depthwise((2, 29, 23, 24), 7, padding=3)),
    "3x3_dilated": (STRIPS, depthwise((2, 57, 55, 144), 3, padding=2, dilation=2)),
    "4x4_stride_2": (STRIPS, depthwise((2, 33, 41, 40), 4, stride=2, padding=1)),
    "stride_over_kernel": (STRIPS, depthwise((2, 20, 29, 8), 2, stride=(3, 8))),
    "stride_and_dilation": (STRIPS, depthwise((2, 31, 40, 16), 3, stride=(2, 4), dilation=(3, 6))),
    "causal": (STRIPS, depthwise((2, 1031, 264), 4, padding=((3, 0),))),
    "dilated_1d": (STRIPS, depthwise((2, 700, 32), 5, padding=16, dilation=8)),
    "cropped": (STRIPS, depthwise((2, 12, 30, 24), (1, 9), padding=((-1, 2), (-2, 11)))),
    "pairs_of_channels": (STRIPS, depthwise((2, 20, 21, 58), 3, padding=2, dilation=2)),
    "quads_of_channels": (STRIPS, depthwise((2, 3, 9, 10, 300), 3, padding=1)),
    "3x3x3": (STRIPS, depthwise((1, 9, 17, 15, 24), 3, stride=(1, 2, 1), padding=1)),
    "9x9": (TOEPLITZ, depthwise((2, 57, 63, 24), 9, padding=4)),
    "13x13_dilated": (TOEPLITZ, depthwise((1, 61, 57, 16), 13, padding=12, dilation=2)),
    "31x31": (TOEPLITZ, depthwise((2, 28, 27, 8), 31, padding=15)),
    "5x51": (TOEPLITZ, depthwise((1, 30, 65, 16), (5, 51), padding=((2, 2), (25, 25)))),
    "31_taps": (TOEPLITZ, depthwise((8, 255, 40), 31, padding=15)),
    "128_taps_causal": (TOEPLITZ, depthwise((2, 1000, 16), 128, padding=((127, 0),))),
    "5x5x5": (TOEPLITZ, depthwise((1, 6, 32, 32, 16), 5, padding=2)),
    "groups_of_4": (GROUPS, Case((2, 29, 27, 136), 136, padding=1, groups=34)),
    "groups_of_8_stride_2": (GROUPS, Case((3, 22, 25, 40), 40, stride=2, padding=1, groups=5)),
    "groups_of_16": (GROUPS, Case((5, 14, 13, 48), 48, padding=((3, -1), (0, 2)), groups=3)),
    "groups_of_32": (GROUPS, Case((11, 13, 10, 96), 96, padding=((1, 2), (0, 1)), groups=3)),
    "groups_of_4_5x5": (NARROW, Case((2, 29, 27, 136), 136, kernel=5, padding=2, groups=34)),
    "groups_of_32_stride_2": (NARROW, Case((2, 15, 14, 96), 96, stride=2, padding=1, groups=3)),
    "groups_unequal": (NARROW, Case((2, 20, 21, 27), 45, padding=2, dilation=2, groups=9)),
    "multiplier": (NARROW, Case((2, 300, 24), 48, kernel=5, groups=24)),
    "odd_channels": (NARROW, depthwise((2, 420, 59), 3, padding=1)),
    "21_classes": (NARROW, Case((2, 30, 26, 21), 21, kernel=4, stride=2, padding=1)),
    "stem": (NARROW, Case((2, 75, 70, 3), 64, kernel=7, stride=2, padding=3)),
    "stem_stride_1": (NARROW, Case((2, 37, 30, 3), 32, padding=1)),
    "stem_for_audio": (NARROW, Case((2, 1502, 1), 256, kernel=10, stride=5, padding=((-2, 7),))),
    "small_images": (NARROW, Case((19, 7, 7, 48), 48, padding=1, groups=2)),
    "stem_3d": (NARROW, Case((1, 9, 16, 17, 1), 24, stride=(1, 2, 2), padding=1)),
    "patches": (NARROW, Case((2, 33, 34, 3), 96, kernel=4, stride=4, padding=((-1, 0), (5, 0)))),
    "blur": (NARROW, depthwise((2, 40, 45, 3), 11, padding=5)),
    "one_channel": (NARROW, Case((2, 1003, 1), 1, kernel=65, stride=2, padding=32)),
    "one_output": (NARROW, Case((2, 40, 41, 64), 1, padding=1)),
}
ONE_OF_EACH = ["3x3", "3x3_dilated", "9x9", "groups_of_4", "groups_of_4_5x5", "stem", "one_output"]


@pytest.fixture(autouse=True)
def with_every_kernel():
    with xdnn.fast_math():
        yield


def operands(case, dtype):
    """Values with few bits, whose products are exact in TF32 too."""
    shapes = case.x, case.w, case.y
    return [random(shape, BF16, seed).astype(dtype) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize("fast_math", [False, True])
@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_passes(name, dtype, fast_math):
    kernel, case = LAYERS[name]
    args = operands(case, dtype)
    if kernel == TOEPLITZ and (dtype == F32 or not fast_math):
        kernel = STRIPS
    if kernel == GROUPS and dtype == F32:
        kernel = NARROW
    with xdnn.use_backend("native"), xdnn.fast_math(fast_math):
        records = xdnn.explain(three_passes(case))(*args)
        assert records[0].kernel == kernel
        assert all(record.kernel.startswith("tuned") for record in records)
        NATIVE.check(three_passes(case), args, expected_passes(case, *args), dtype=dtype)


@given(case=cases(), dtype=st.sampled_from([BF16, F16, F32]))
def test_drawn_geometries(case, dtype):
    case.layout = "channels_last"
    args = operands(case, dtype)
    for fast_math in False, True:
        with xdnn.fast_math(fast_math):
            NATIVE.check(three_passes(case), args, expected_passes(case, *args), dtype=dtype)


@pytest.mark.parametrize("name", LAYERS)
def test_a_value_that_is_not_finite_reaches_only_its_own_sums(name):
    _, case = LAYERS[name]
    x, w, dy = operands(case, BF16)
    bad_x, bad_dy = x.copy(), dy.copy()
    for array in (bad_x, bad_dy):
        array.flat[-1], array.flat[array.size // 3] = np.nan, np.inf
    passes = three_passes(case)

    def one_bad_operand_each(x, w, dy, bad_x, bad_dy):
        return *passes(bad_x, w, bad_dy)[:2], passes(bad_x, w, dy)[2]

    expected = *expected_passes(case, bad_x, w, bad_dy)[:2], expected_passes(case, bad_x, w, dy)[2]
    NATIVE.check(one_bad_operand_each, (x, w, dy, bad_x, bad_dy), expected)


@pytest.mark.parametrize("name", LAYERS)
def test_an_image_full_of_nan_leaves_the_others_alone(name):
    _, case = LAYERS[name]
    x, w, dy = operands(case, BF16)
    x[0], dy[-1] = np.nan, np.nan
    NATIVE.check(
        lambda *a: three_passes(case)(*a)[:2], (x, w, dy), expected_passes(case, x, w, dy)[:2]
    )


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize(
    "name", [*ONE_OF_EACH, "5x5_stride_2", "pairs_of_channels", "groups_of_32"]
)
def test_epilogues(name, dtype):
    _, case = LAYERS[name]
    x, w, previous = operands(case, dtype)
    bias, scale = random(case.y[-1:], dtype), random(case.y[-1:], F32, 1)
    key = jax.random.key(3)

    def chains(x, w, previous, bias, scale):
        def layer(*post_ops, **options):
            return xdnn.convolution(x, w, bias, post_ops=post_ops, **options, **case.geometry)

        return {
            **{name: layer(name) for name in ("relu", "relu6", "silu", "gelu", "hard_swish")},
            "block": layer(xdnn.Binary("mul", scale), xdnn.Sum(previous, 0.5), "leaky_relu"),
            "residual": layer(xdnn.Binary("add", previous), xdnn.PRelu(scale)),
            "norm": layer(*map(xdnn.Binary, ("sub", "mul", "add"), (scale, bias, scale)), "relu"),
            "quotient": layer(xdnn.Binary("div", 1 + scale * scale)),
            "bias": layer(),
            "long": layer(*["relu6"] * 7),
            "dropout": layer("tanh", xdnn.Dropout(key, 0.25)),
            "wide": xdnn.convolution(x, w, out_dtype=F32, **case.geometry),
        }

    sums = oracle.convolution(x, w, **case.geometry)
    v, previous64 = sums + oracle.real(bias), oracle.real(previous)
    words = np.asarray(jax.random.bits(key, (2,), jnp.uint32))
    kept = oracle.keep(words, 0.25, np.arange(v.size).reshape(v.shape))
    expected = {
        **{n: oracle.eltwise(n, v) for n in ("relu", "relu6", "silu", "gelu", "hard_swish")},
        "block": oracle.eltwise("leaky_relu", v * scale + 0.5 * previous64),
        "residual": oracle.eltwise("leaky_relu", v + previous64, scale),
        "norm": oracle.eltwise("relu", (v - scale) * oracle.real(bias) + scale),
        "quotient": v / (1 + scale * scale),
        "bias": v,
        "long": oracle.eltwise("relu6", v),
        "dropout": kept * np.tanh(v) / 0.75,
        "wide": sums,
    }
    NATIVE.check(chains, (x, w, previous, bias, scale), expected, slack=1e-4)


@pytest.mark.parametrize("name", ["3x3_stride_2", "5x5_cropped", "groups_of_8_stride_2"])
def test_the_epilogue_of_a_layer_that_enlarges(name):
    _, case = LAYERS[name]
    previous, w, dy = operands(case, BF16)
    bias = random(case.x[-1:], F32)

    def layers(dy, w, bias, previous):
        chains = [], [xdnn.Sum(previous), "relu"]
        options = case.transposed_options
        return [xdnn.deconvolution(dy, w, bias, post_ops=steps, **options) for steps in chains]

    v = oracle.backward_data(dy, w, case.x, **case.geometry) + bias
    expected = [v, oracle.eltwise("relu", v + oracle.real(previous))]
    NATIVE.check(layers, (dy, w, bias, previous), expected, slack=1e-4)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_the_accumulator_serves_the_derivative(name):
    _, case = LAYERS[name]
    x, w, _ = operands(case, BF16)
    bias = random(case.y[-1:], F32)

    def slope(x, w, bias):
        def total(bias):
            y = xdnn.convolution(x, w, bias, post_ops=["silu"], **case.geometry)
            return y.astype(F32).sum()

        return jax.grad(total)(bias)

    v = oracle.convolution(x, w, **case.geometry) + bias
    sigmoid = oracle.eltwise("sigmoid", v)
    expected = (sigmoid * (1 + v * (1 - sigmoid))).reshape(-1, len(bias)).sum(0)
    NATIVE.check(slope, (x, w, bias), expected, slack=1e-4)


@pytest.mark.parametrize("axes", [(0, None, 0), (None, 0, 0), (0, 0, 0)], ids=str)
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_mapped_operands(name, axes):
    _, case = LAYERS[name]
    stacks = [np.stack([x, -x[::-1]]) for x in operands(case, BF16)]
    args = [stack if axis == 0 else stack[0] for stack, axis in zip(stacks, axes, strict=True)]

    def residual_layer(x, w, previous):
        fused = xdnn.convolution(x, w, post_ops=[xdnn.Sum(previous)], **case.geometry)
        return fused, *three_passes(case)(x, w, previous)

    def expected(i):
        own = [x[i] if axis == 0 else x for x, axis in zip(args, axes, strict=True)]
        results = expected_passes(case, *own)
        return results[0] + oracle.real(own[2]), *results

    stacked = [np.stack(pair) for pair in zip(expected(0), expected(1), strict=True)]
    NATIVE.check(jax.vmap(residual_layer, axes), args, stacked)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_every_run_gives_the_same_bits(name):
    _, case = LAYERS[name]
    args = [
        jnp.tile(x, (n, 1, 1, 1)) for x, n in zip(operands(case, F16), (20, 1, 20), strict=True)
    ]
    program = NATIVE.compile(three_passes(case), *args)
    first, *others = (jax.device_get(program(*args)) for _ in range(5))
    for other in others:
        jax.tree.map(np.testing.assert_array_equal, first, other)


def test_f32_is_rounded_to_tf32_unless_precision_is_highest():
    _, case = LAYERS["groups_of_4"]
    x, w = np.abs(random(case.x)), np.abs(random(case.w))
    exact = oracle.convolution(x, w, **case.geometry)

    def both(x, w):
        return [xdnn.convolution(x, w, precision=p, **case.geometry) for p in (None, "highest")]

    quick, precise = (y / exact - 1 for y in NATIVE.results(both, x, w)["native"])
    assert np.abs(precise).max() < 1e-6 < np.abs(quick).max() < 1e-3
    assert abs(quick.mean()) < 2e-5  # Truncation would leave -7e-4.
