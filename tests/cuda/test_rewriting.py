"""What `accelerate` does for an NVIDIA GPU to the work that XLA runs there."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import jax_xpu_dnn as xdnn
from tests.cases import Case, expected_passes, three_passes
from tests.harness import BF16, F16, F32, assert_close, randoms, with_gradients
from tests.transform import checks

pytestmark = pytest.mark.usefixtures("auto_on_cuda")

exact_gelu = functools.partial(jax.nn.gelu, approximate=False)


def names(function, *args):
    return [eqn.primitive.name for eqn in checks.equations(function, *args)]


def test_dense_layers_reach_xla_as_they_were_written():
    both = with_gradients(lambda x, w, bias: x + jnp.tanh(x @ w + bias) @ w.T)
    args = randoms((2, 64, 128), (128, 256), (256,), dtype=BF16)
    ours, stock = (names(wrap(both), *args) for wrap in (xdnn.accelerate, jax.jit))
    assert ours == stock


def test_a_bias_stays_where_xla_can_give_it_to_cudnn():
    args = randoms((2, 8, 8, 64), (3, 3, 64, 64), (64,), dtype=BF16)
    (record,) = xdnn.explain(lambda x, w, bias: jax.nn.relu(checks.conv(x, w) + bias))(*args)
    assert (record.backend, record.steps) == ("xla", ())


@pytest.mark.parametrize(("stride", "padding"), [(1, 0), (2, 0), (1, 1)])
def test_only_a_layer_from_each_pixel_to_itself_is_a_matmul(stride, padding):
    case = Case((2, 25, 33, 40), 48, kernel=1, stride=stride, padding=padding)
    args = randoms(case.x, case.w, case.y)
    lowered = xdnn.accelerate(three_passes(case)).lower(*args)
    assert lowered.as_text().count("dot_general") == 3 * ((stride, padding) == (1, 0))
    for actual, wanted in zip(lowered.compile()(*args), expected_passes(case, *args), strict=True):
        assert_close(actual, wanted)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("inside", [False, True], ids=["grad outside", "grad inside"])
def test_the_exact_gelu_is_right_for_every_16_bit_number(dtype, inside):
    def both(gelu, x):
        y, pull_back = jax.vjp(gelu, x)
        return y, *pull_back(jnp.ones_like(x))

    x = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    ours = functools.partial(both, exact_gelu if inside else xdnn.accelerate(exact_gelu))
    ours = xdnn.accelerate(ours) if inside else jax.jit(ours)
    assert names(ours, x).count("jax_xpu_dnn_elementwise") == 2
    y, slope = (np.asarray(each, np.float64) for each in ours(x))
    with np.errstate(all="ignore"):
        real = x.astype(np.float64)
        below, density = special.ndtr(real), np.exp(-(real**2) / 2) / np.sqrt(2 * np.pi)
        value, gradient = real * below, below + real * density
    info = jnp.finfo(dtype)
    rounding, tiny = 0.52 * float(info.eps), max(1e-35, float(info.smallest_subnormal))
    np.testing.assert_allclose(y, value, rounding, tiny)
    np.testing.assert_allclose(slope, gradient, rounding, 2e-6)


def projections(x, weights, biases):
    """Three of one input, of which the last two have fewer heads."""
    q, k, v = (jnp.tensordot(x, w, 1) + bias for w, bias in zip(weights, biases, strict=True))
    return jnp.tanh(q) * (k * jnp.sin(v)) + x[..., :8, None].mT


def test_layers_that_share_an_input_share_their_backward_products():
    heads = 2, 1, 1
    args = (
        *checks.random((4, 2048, 64)),
        [w / 8 for w in checks.random(*((64, count, 8) for count in heads))],
        checks.random(*((count, 8) for count in heads)),
    )
    both = checks.with_gradients(projections)
    counts = [names(each, *args).count("dot_general") for each in (xdnn.accelerate(both), both)]
    assert counts == [5, 9]
    checks.check_values(both, *args)


def test_pools_and_enlargements_need_no_scatter():
    def function(x):
        pooled = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        return jax.image.resize(pooled, x.shape, "nearest")

    both, (x,) = checks.with_gradients(function), randoms((2, 32, 32, 32), dtype=F32)
    x = np.round(x)  # With many ties.
    assert not any("scatter" in name for name in names(xdnn.accelerate(both), x))
    checks.check_values(both, x)


def test_tiny_loops_read_one_array_and_change_no_bit():
    def step(weights, bias, state, x):
        def loss(weights):
            y = functools.reduce(lambda x, w: x @ w.astype(BF16), weights, x + bias.astype(BF16))
            return y.sum()

        return jax.grad(loss)(weights), [-0.5 * each for each in state]

    state = [np.float32([0, -0.0, np.inf, np.nan, index]) for index in range(4)]
    args = randoms(*[(16, 16)] * 6), *randoms((16,)), state, *randoms((8, 16), dtype=BF16)
    found = names(xdnn.accelerate(step), *args)
    assert (found.count("optimization_barrier"), found.count("select_n")) == (1, 6 + 1 + 4)
    ours, stock = (jax.tree.leaves(wrap(step)(*args)) for wrap in (xdnn.accelerate, jax.jit))
    assert [np.asarray(x).tobytes() for x in ours] == [np.asarray(x).tobytes() for x in stock]
