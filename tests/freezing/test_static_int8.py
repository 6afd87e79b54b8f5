"""`quantize="int8"` with `calibration`: its arithmetic, what stays in 8 bits, and its report."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_xpu_dnn as xdnn
from jax_xpu_dnn.backends import cpu
from jax_xpu_dnn.core.call import Call
from jax_xpu_dnn.freezing.calibrated import layers
from jax_xpu_dnn.freezing.passes import packing
from jax_xpu_dnn.operations import packed
from jax_xpu_dnn.operations.matmul import Matmul
from tests.freezing.frozen_checks import calibrated, error
from tests.harness import assert_close, random, using_isa
from tests.transform.checks import conv, equations


def stored_types(frozen, x):
    """Of each layer's result."""
    layers = (x for x in equations(frozen, x) if x.primitive.name.startswith("jax_xpu_dnn_"))
    return [eqn.outvars[0].aval.dtype.name for eqn in layers]


def test_one_layer_follows_its_definition(backend):
    w, bias, x, seen = random((40, 7)), random((7,)), 2 * random((5, 40)), random((9, 40)) + 0.5
    w[:, 0] = 0
    frozen = calibrated(
        lambda weights, x: x @ weights[0] + weights[1], (w, bias), seen[:4], seen[4:]
    )
    step = (seen.max() - seen.min()) / 255
    zero = np.round(-seen.min() / step)
    rounded_x = (np.clip(np.round(x / step) + zero, 0, 255) - zero) * step
    has_seven_bits = jax.default_backend() == "cpu" and cpu.current_isa() in ("avx2", "avx512")
    scale = np.maximum(abs(w).max(0), 1e-9) / (64 if has_seven_bits else 127)
    if has_seven_bits:
        pairs = np.stack([w, -w]).clip(0).reshape(2, 10, 2, 2, 7).sum(3)
        coarser = np.maximum(scale, (pairs[:, 1:] + pairs[:, :-1]).max((0, 1, 2)) / 126)
        scale = coarser if np.mean((coarser / scale) ** 2) <= 1.1**2 else scale
    rounded_w = np.round(w / scale) * scale
    assert_close(frozen(x), rounded_x @ rounded_w + bias + seen.mean(0) @ (w - rounded_w))


@pytest.mark.cpu_kernels("they choose the bits")
@pytest.mark.parametrize("columns", [8, 70])
def test_weights_get_seven_bits_where_that_lets_bytes_be_multiplied(isa, columns):
    """Every weight and input is at an end of its range, where a sum of two could saturate."""
    w, x = np.sign(random((50, columns))), np.float32(random((37, 50)) > -1)
    w[:, 0], w[:, 1] = 1, -1
    with using_isa(isa.isas[0]), xdnn.use_backend("native"):
        frozen = calibrated(lambda w, x: x @ w, w, x)
        assert_close(frozen(x), x.astype(float) @ w)
        (record,) = xdnn.explain(frozen)(x)
    assert ("int7" in record.kernel) == (isa.isas[0] in ("avx2", "avx512"))


@pytest.mark.cpu_kernels("they choose the bits")
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("excess", [0, 1, 64])
@pytest.mark.parametrize("start", [0, 6, 64])
def test_no_sum_of_four_products_saturates(isa, sign, excess, start):
    """Beside 255s, one quad adds up to 128 + `excess`. It may straddle a multiple of 8."""
    w, x = np.zeros((72, 40), np.int8), np.full((13, 72), 255, np.uint8)
    w[start + np.array([0, 1, 4, 5]), 33] = sign * np.array([64, excess, 30, 34])
    call = Call(Matmul((0, 1), (1, 2), (0, 2)), np.dtype(np.int32), "native")
    call = dataclasses.replace(call, seven_bit_weights=True)
    with using_isa(isa.isas[0]):
        layout = packed.Layout(*cpu.plan(call, [x, w]).packing)
        pack = functools.partial(packed.pack, layout=layout)
        (sums,) = jax.jit(lambda x, w: packing.bind_packed(call, [x, w], layout, pack))(x, w)
        np.testing.assert_array_equal(sums, x.astype(int) @ w)


@pytest.mark.cpu_kernels("they choose the bits")
def test_steps_grow_to_make_quads_small_only_if_that_costs_little():
    def quads(w):
        scale = layers._weight_scales(w.reshape(1, 256, 1, -1), 64)[0]
        rounded = np.round(w / scale).reshape(64, 2, 2, -1)
        assert abs(rounded).max() == 64
        pairs = np.stack([rounded, -rounded]).clip(0).sum(3)
        return (pairs[:, 1:] + pairs[:, :-1]).max()

    assert 120 < quads(random((256, 100))) <= 128
    assert quads(np.sign(random((256, 100)))) == 256


def test_rounding_to_the_next_layers_format_on_each_instruction_set(isa):
    """Whole numbers up to 255 stay exact, and larger ones saturate."""

    def fn(w, x):
        first = jax.nn.relu(x @ w[0])
        return jax.nn.relu(first @ w[1] + first) @ w[2]

    shift = np.roll(np.eye(83, dtype=np.float32), 1, 0)
    w, seen = (shift, -shift, shift), np.zeros((1, 83), np.float32)
    seen[0, 0] = 255
    x = np.float32(np.round(abs(random((19, 83))) * 150))
    with using_isa(isa.isas[0]), xdnn.use_backend("native"):
        frozen = calibrated(fn, w, seen)
        assert_close(frozen(x), fn(w, np.minimum(x, 255)))
        assert [x.steps for x in xdnn.explain(frozen)(x)][:2] == [
            ("mul", "add"),
            ("mul", "add", "sum"),
        ]


WEIGHTS = {
    "stem": random((3, 3, 3, 16)) / 5,
    "norm": [random((16,), seed=seed) / 4 + 0.5 for seed in range(3)],
    "block": {"first": random((3, 3, 16, 16)) / 12, "second": random((1, 1, 16, 16)) / 4},
    "depthwise": random((3, 3, 1, 16)) / 3,
    "joined": random((1, 1, 32, 20)) / 6,
    "head": random((20, 10)),
}


def network(w, x):
    mean, scale, shift = w["norm"]
    x = jax.nn.relu((conv(x, w["stem"]) - mean) * scale + shift)
    x = lax.reduce_window(x, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")
    y = conv(jax.nn.relu6(4 * conv(x, w["block"]["first"])), w["block"]["second"])
    x = y + x
    side = conv(conv(x, w["block"]["second"]), w["depthwise"], feature_group_count=16)
    x = jax.nn.relu(conv(jnp.concatenate([x, side], -1), w["joined"]))
    return x.mean((1, 2)) @ w["head"]


@pytest.fixture(scope="module")
def quantized():
    return calibrated(network, WEIGHTS, *(random((4, 12, 12, 3), seed=seed) for seed in (1, 2)))


def test_activations_stay_in_8_bits_through_pools_residuals_and_concatenation(quantized):
    x = random((3, 10, 14, 3))
    assert 1e-4 < error(quantized(x), jax.jit(network)(WEIGHTS, x)) < 0.02
    # The depthwise layer reads floats, and so does the mean.
    assert stored_types(quantized, x) == [*["uint8"] * 3, "float32", "uint8", "float32", "float32"]


def test_a_large_pool_takes_its_bytes_in_our_kernel():
    x = random((2, 41, 40, 3))
    quantized = calibrated(network, WEIGHTS, random(x.shape, seed=1))
    assert 1e-4 < error(quantized(x), jax.jit(network)(WEIGHTS, x)) < 0.02
    lines = jax.jit(quantized).lower(x).as_text().splitlines()
    (pool,) = (line for line in lines if "@jax_xpu_dnn_max_pool" in line)
    assert pool.count("xui8>") == 2


@pytest.mark.slow
def test_a_saved_model_gives_the_same_for_any_batch(quantized, tmp_path):
    x = random((3, 10, 14, 3))
    quantized.save(tmp_path / "model", x[:1])
    assert error(xdnn.load(tmp_path / "model")(x), quantized(x)) < 1e-3


@pytest.mark.slow
def test_the_report_finds_the_layer_to_leave_in_float(nnx, capsys):
    class Model(nnx.Module):
        def __init__(self):
            self.first, self.last = (nnx.Linear(32, 32, rngs=nnx.Rngs(seed)) for seed in range(2))

    def fn(model, x, outlier):
        return model.last(model.first(x).at[0, 0].set(outlier))[1:]

    model, x = Model(), random((400, 32))
    model.last.kernel[0] = 0
    items = ((x, 900.0) for _ in range(3))
    frozen = xdnn.freeze(fn, model, quantize="INT8", calibration=items)
    assert capsys.readouterr().err.endswith("Calibrating: 3\n")
    first, last = report = frozen.report()
    assert (first.name, last.name) == ("first/kernel", "last/kernel")
    assert first.error < 0.02 < 0.5 < last.error and "last/kernel" in repr(report)
    better = calibrated(fn, model, (x, 900.0), float_layers="last")
    expected = fn(model, x, 900.0)
    assert error(better(x, 900.0), expected) < 0.02 < error(frozen(x, 900.0), expected)


@pytest.mark.parametrize("float_layers", [[], ["joined"]])
def test_the_report_gives_the_error_beside_a_layer_in_float(backend, float_layers):
    """While `joined` is quantized, its large inputs set the format of what `alone` reads too."""

    def fn(w, x):
        hidden = x @ w["first"]
        return hidden @ w["alone"], jnp.concatenate([hidden, 20 * x]) @ w["joined"]

    w = {name: random((32, 32)) / 6 for name in ("first", "alone", "joined")}
    x = random((64, 32))
    frozen = calibrated(fn, w, x, float_layers=["first", *float_layers])
    (reported,) = (layer.error for layer in frozen.report() if layer.name == "alone")
    assert reported == pytest.approx(error(frozen(x)[0], fn(w, x)[0]), rel=0.01)
    assert (reported < 0.03) == bool(float_layers)


@pytest.mark.slow
def test_layers_in_loops_and_in_a_branch_that_never_ran():
    def fn(w, x):
        x = lax.scan(lambda h, each: (jnp.tanh(h @ each), None), x, w["stacked"])[0]
        x = lax.fori_loop(0, 2, lambda _, h: jnp.tanh(h @ w["shared"]), x)
        return lax.cond(x.sum() > 1e9, lambda: x @ w["rare"], lambda: x)

    w = {
        "stacked": random((2, 24, 24)) / 5,
        "shared": random((24, 24)) / 5,
        "rare": random((24, 24)),
    }
    x = random((8, 24))
    frozen = calibrated(fn, w, x)
    with pytest.warns(UserWarning, match="never ran them: rare$"):
        assert error(frozen(x), fn(w, x)) < 0.04
    assert [record.steps[:1] for record in xdnn.explain(frozen)(x)] == [("mul",)] * 3 + [()]


def test_weights_on_the_left_under_strict_rules_of_promotion():
    w, x = random((7, 24)), random((3, 24))
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        frozen = calibrated(jax.vmap(jnp.matmul, (None, 0)), w, x)
        assert 1e-4 < error(frozen(x), x @ w.T) < 0.02


def test_a_model_without_such_layers_warns():
    with pytest.warns(UserWarning, match="nothing is quantized"):
        assert not calibrated(jnp.add, random((4,)), random((4,))).report()


def test_calibration_ignores_what_is_not_finite_and_may_be_all_zeros():
    w, x = random((16, 4)), random((6, 16))
    bad = np.concatenate([x, np.full((2, 16), [[np.nan], [np.inf]], np.float32)])
    assert error(calibrated(lambda w, x: x @ w, w, bad)(x), x @ w) < 0.02
    assert not calibrated(lambda w, x: x @ w, w, 0 * x)(0 * x).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": []}, "calibration is empty"),
        ({"calibration": np.ones((2, 16))}, r"such as \[images\], not a ndarray"),
        ({"quantize": "int4"}, "needs quantize='int8', not quantize='int4'"),
        ({"quantize": None}, "needs quantize='int8'"),
        ({"calibration": None, "float_layers": "w"}, "needs quantize='int8' and calibration"),
        ({"float_layers": ["dens"]}, "'dens', which is no part .* are: dense/w$"),
        ({"float_layers": 3}, "float_layers must hold names"),
    ],
)
def test_bad_arguments(options, message):
    options = {"quantize": "int8", "calibration": [np.ones((2, 16))]} | options
    with pytest.raises((TypeError, ValueError), match=message):
        xdnn.freeze(lambda w, x: x @ w["dense"]["w"], {"dense": {"w": np.ones((16, 4))}}, **options)
