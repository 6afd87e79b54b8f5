"""Depthwise layers that apply the batch norm before them as they load.

Without a GPU, the calls are checked as they are lowered for one, and run in parts on the CPU.
"""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_xpu_dnn as xdnn
from jax_xpu_dnn.backends import cuda, ffi
from tests import oracle
from tests.cuda import cudnn_stand_in
from tests.cuda.test_lowering import our_calls
from tests.harness import BF16, F16, F32, assert_close, random
from tests.transform import checks

pytestmark = pytest.mark.usefixtures("extension", "any_size")

SHAPE = (4, 37, 38, 24)
HALVES = "batch_norm_statistics", "normalized_convolution"
CALLS = [
    *HALVES,
    "batch_norm_backward",
    "convolution_backward_data",
    "normalized_convolution_backward_weights",
]


@pytest.fixture
def any_size(monkeypatch):
    """Arrays that are large enough to gain would make these tests slow."""
    if "NVIDIA" not in jax.devices()[0].device_kind:
        cudnn_stand_in.pretend_card(monkeypatch)
    monkeypatch.setattr(cuda, "_FEWEST_NORMALIZED", 0)
    with xdnn.use_backend("auto"):
        yield


def block(x, scale, bias, w, activation="relu6", stride=1, padding=1):
    y, mean, variance = xdnn.batch_norm(x, scale, bias, post_ops=activation)
    z = xdnn.convolution(y, w, stride=stride, padding=padding, groups=x.shape[-1])
    return z, mean, variance


def operands(shape=SHAPE, dtype=BF16, taps=3):
    """With a flat channel, a flat region and a large mean. No bias is near the padding's zero."""
    x, channels = random(shape), shape[-1:]
    x[..., 0], x[:, 5:20, :, 1], x[..., 2] = 3, 0, 4 * x[..., 2] + 300
    w = random((taps, taps, 1, *channels), dtype)
    return x.astype(dtype), random(channels, F32, 1), 2 + random(channels, F32, 2) / 2, w


def training(function):
    def run(*args):
        z, pull_back, statistics = jax.vjp(lambda *a: _with_aux(function(*a)), *args, has_aux=True)
        wave = jnp.cos(jnp.arange(z.size, dtype=F32)).reshape(z.shape) / 16
        return z, *statistics, *pull_back(wave.astype(z.dtype))

    return run


def _with_aux(results):
    return results[0], results[1:]


def both_orders(function):
    return xdnn.accelerate(training(function)), training(xdnn.accelerate(function))


def calls(function, *args):
    text = jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    return sorted(name.removeprefix("workspace_") for name in our_calls(text))


def check_bits(function, *args):
    """`jax.jit` runs the whole norm, which other tests compare with the oracle."""
    expected = jax.jit(training(function))(*args)
    for ours in both_orders(function):
        assert calls(ours, *args) == sorted(CALLS)
        for actual, wanted in zip(jax.jit(ours)(*args), expected, strict=True):
            np.testing.assert_array_equal(oracle.real(actual), oracle.real(wanted))
    return expected


def test_both_orders_of_grad_give_the_bits_of_the_whole_norm():
    x, scale, bias, w = args = operands()
    z = check_bits(block, *args)[0]
    centred = oracle.real(x) - oracle.real(x).mean((0, 1, 2))
    y = np.clip(centred / np.sqrt(centred.var((0, 1, 2)) + 1e-5) * scale + bias, 0, 6)
    geometry = {"stride": (1, 1), "dilation": (1, 1), "padding": ((1, 1),) * 2, "groups": 24}
    assert_close(z, oracle.convolution(y, w, **geometry), slack=2**-7)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize(
    ("activation", "stride", "padding"),
    [
        (None, 1, ((2, 4), (-1, 3))),
        ("relu", 2, ((0, 1), (0, 1))),
        ("relu6", 2, ((-3, 1), (5, -2))),
        ("silu", 1, 1),
        ("silu", 2, 1),
        (xdnn.Eltwise("clip", -0.3, 2.7), 1, 1),
    ],
    ids=str,
)
def test_each_kernel_and_activation(gpu, activation, stride, padding, dtype):
    function = functools.partial(block, activation=activation, stride=stride, padding=padding)
    check_bits(function, *operands((3, 29, 31, 72), dtype))


@pytest.mark.parametrize("stride", [1, 2])
def test_values_that_are_not_finite(stride):
    """The weight gradient then sums term by term, and normalises each term itself."""
    x, scale, bias, w = operands()
    x[1, 7, 9, 5], x[2, 0, 0, 6] = np.nan, np.inf

    def infinite_at_a_corner(*args):
        z, *statistics = block(*args, stride=stride)
        z = jax.lax.optimization_barrier(z)  # Or else the product would be the layer's step.
        return z * jnp.ones_like(z).at[0, 0, 0, 8:10].set(np.inf), *statistics

    dw = oracle.real(check_bits(infinite_at_a_corner, x, scale, bias, w)[-1])
    assert np.isnan(dw[..., 5:7]).all()
    assert np.isfinite(dw[0, :, :, 8:]).all()
    assert not np.isfinite(dw[1:, 1:, :, 8:10]).any()


def test_flax_layers():
    model = nn.Sequential(
        [
            nn.BatchNorm(use_running_average=False, dtype=BF16),
            nn.relu6,
            nn.Conv(24, (3, 3), 2, feature_group_count=24, use_bias=False, dtype=BF16),
        ]
    )
    x = random(SHAPE, BF16)
    types = jax.eval_shape(model.init, jax.random.key(0), x)
    variables = jax.tree.map(lambda like: random(like.shape), types)

    def function(x, params):
        return model.apply(variables | {"params": params}, x, mutable="batch_stats")

    expected = jax.jit(training(function))(x, variables["params"])
    for ours in both_orders(function):
        assert calls(ours, x, variables["params"]) == sorted(CALLS)
        checks.assert_same(jax.jit(ours)(x, variables["params"])[:2], expected[:2], 2**-6)


def test_the_norm_stays_whole_unless_only_such_layers_read_it():
    def with_a_second_reader(x, scale, bias, w):
        y = xdnn.batch_norm(x, scale, bias)[0]
        return xdnn.convolution(y, w, padding=1, groups=24), y

    def with_a_bias(x, scale, bias, w):
        return xdnn.convolution(xdnn.batch_norm(x, scale, bias)[0], w, bias, groups=24)

    with_gelu = functools.partial(block, activation="gelu")
    cases = [(f, operands()) for f in (with_a_second_reader, with_a_bias, with_gelu)]
    for function, args in [*cases, (block, operands(dtype=F32)), (block, operands(taps=5))]:
        assert calls(xdnn.accelerate(function), *args) == ["batch_norm", "convolution"]


def _of_statistics(function):
    return jax.grad(lambda *args: sum((v * v).sum() for v in function(*args)[1:]))


def _in_forward_mode(function):
    return lambda *args: jax.jvp(function, args, args[:1] + args[2:0:-1] + args[3:])


def _of_each_batch(function):
    mapped = training(jax.vmap(function, (0, None, None, None)))
    return lambda x, *others: mapped(jnp.stack([x, 1 - x]), *others)


def _twice(function):
    def slopes(*args):
        return sum(jnp.square(v.astype(F32)).sum() for v in training(function)(*args)[4:])

    return jax.grad(slopes, (1, 3))


@pytest.mark.parametrize("transform", [_of_statistics, _in_forward_mode, _of_each_batch, _twice])
def test_transformations_around_accelerate(transform):
    args = operands()
    assert calls(xdnn.accelerate(block), *args) == [*HALVES]
    ours, plain = (checks.run(transform(f), *args) for f in (xdnn.accelerate(block), block))
    checks.assert_same(ours, plain, 2**-6)


def test_an_export_is_portable():
    exported = jax.export.export(jax.jit(xdnn.accelerate(block)), platforms=["cuda"])(*operands())
    assert not our_calls(exported.mlir_module())


@pytest.mark.parametrize(
    ("place", "wrong", "rule"),
    [
        (1, ("float32", (8,)), "scale and bias"),
        (4, ("float32", (8,)), "statistics"),
        (5, ("bfloat16", (24,)), "statistics"),
        (6, ("bfloat16", (3, 3, 1, 8)), "weights"),
        (6, None, "seven operands"),
    ],
)
def test_the_handler_refuses_operands_that_do_not_fit(place, wrong, rule):
    equations = checks.equations(xdnn.accelerate(block), *operands())
    (eqn,) = (x for x in equations if x.primitive.name.endswith("normalized_convolution"))
    name, types, *others = ffi.question(eqn.params["call"], [x.aval for x in eqn.invars])
    assert cuda.extension().plan(name, types, *others)["tuned"]
    types[place : place + 1] = [wrong] if wrong else []
    with pytest.raises(ValueError, match=rule):
        cuda.extension().plan(name, types, *others)
