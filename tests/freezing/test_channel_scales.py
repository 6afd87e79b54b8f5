"""Static int8 gives the narrow channels of an activation finer steps than the wide ones."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_xpu_dnn as xdnn
from tests.freezing.frozen_checks import calibrated, error
from tests.harness import assert_close, random, using_isa
from tests.transform.checks import conv

CHANNELS = 32
# One channel is 16 times as wide as the others, and the weights that read it are that much smaller.
WIDTHS = np.float32([16] + [1] * (CHANNELS - 1))
AROUND = (0, 0, 0), (4, 4, 0), (4, 4, 0), (0, 0, 0)


@pytest.mark.parametrize(
    ("rows", "steps", "limits"),
    [(20_000, [1, 1 / 2, 1 / 4, 1 / 4], [255, 127.5, 63.75, 63.75]), (19_999, 1, 255)],
)
def test_steps_go_by_the_root_of_a_range_that_was_seen_often(isa, rows, steps, limits):
    seen = np.zeros((rows, 16), np.float32)
    seen[0, :4] = 255, 255 / 4, 255 / 100, 0
    x = np.zeros((50, 16), np.float32)
    x[:, :4] = np.linspace(0.01, 300.01, 50)[:, None]
    with using_isa(isa.isas[0]), xdnn.use_backend("native"):
        frozen = calibrated(lambda w, x: x @ w, np.eye(16, 4, dtype=np.float32), seen)
        assert_close(frozen(x), np.minimum(np.round(x[:, :4] / steps) * steps, limits))


def pooled(y, window):
    return lax.reduce_window(y, -np.inf, lax.max, window, (1, 1, 1, 1), "SAME")


# What lies between two layers, and whether each channel may keep a scale of its own through it.
BETWEEN = {
    "nothing": (lambda y, x: y, True),
    "relu": (lambda y, x: jax.nn.relu(y), True),
    "silu": (lambda y, x: jax.nn.silu(y), True),
    "residual": (lambda y, x: jax.nn.relu(y + x), True),
    "pool": (lambda y, x: pooled(jax.nn.relu(y), (1, 2, 2, 1)), True),
    "large_pool": (lambda y, x: pooled(y, (1, 8, 8, 1)), True),
    "zeros_around": (lambda y, x: lax.pad(y, 0.0, AROUND), True),
    "ones_around": (lambda y, x: lax.pad(y, 1.0, AROUND), False),
    "pool_of_channels": (lambda y, x: pooled(y, (1, 1, 1, 2)), False),
    "reversed_channels": (lambda y, x: y[..., ::-1], False),
    "transposed": (lambda y, x: y.swapaxes(2, 3), False),
    "floor": (lambda y, x: jnp.maximum(y[:, 1:], 0.5), False),
}


@pytest.mark.parametrize("float_layers", [[], ["first"]])
@pytest.mark.parametrize("between", BETWEEN)
def test_channel_scales_pass_only_where_channels_stay_apart(backend, between, float_layers):
    step, stay_apart = BETWEEN[between]

    def fn(w, x):
        return conv(step(conv(x, w["first"]), x), w["second"])

    # The weights are exact in 8 bits, or nearly so, which leaves the error of the activations.
    w = {
        "first": np.diag(WIDTHS)[None, None],
        "second": np.sign(random((1, 1, CHANNELS, 24))) / np.sqrt(WIDTHS)[:, None],
    }
    x = np.clip(np.round(random((1, 32, 32, CHANNELS)) * 50), -127, 128) / 64
    often, once = (
        error(calibrated(fn, w, *[x] * count, float_layers=float_layers)(x), fn(w, x))
        for count in (21, 1)
    )
    assert once < 0.1
    assert often < (0.6 if stay_apart else 1.01) * once


def test_a_residual_in_8_bits_is_added_on_the_scales_of_a_grouped_layers_input(isa):
    def fn(w, x):
        y = jax.nn.relu(conv(x, w[0]))
        return conv(jax.nn.relu(conv(y, w[1]) + y), w[2], feature_group_count=2)

    widths = np.float32(np.linspace(0.1, 3, CHANNELS))
    w = [random((1, 1, n, CHANNELS), seed=i) * widths / n for i, n in enumerate((32, 32, 16))]
    x = random((20, 32, 32, CHANNELS))
    with using_isa(isa.isas[0]), xdnn.use_backend("native"):
        assert error(calibrated(fn, w, x)(x[:2]), fn(w, x[:2])) < 0.03
