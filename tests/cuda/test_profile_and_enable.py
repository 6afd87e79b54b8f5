"""`profile` and `enable` on an NVIDIA GPU. No test depends on how long anything takes."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jax_xpu_dnn as xdnn
from jax_xpu_dnn import compat
from tests.harness import BF16, custom_calls, random

pytestmark = pytest.mark.usefixtures("gpu", "auto_on_cuda")


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Conv(64, (3, 3), use_bias=False, dtype=BF16, name="dense")(x)
        x = nn.relu(nn.BatchNorm(use_running_average=False, dtype=BF16, name="norm")(x))
        x = nn.Conv(64, (3, 3), feature_group_count=64, dtype=BF16, name="depthwise")(x)
        return nn.Dense(32, dtype=BF16, name="head")(x)


def loss(variables, x):
    y, _ = Block().apply(variables, x, mutable="batch_stats")
    return jnp.square(y.astype(jnp.float32) - 1).mean()


def arguments():
    x = jnp.asarray(random((8, 28, 28, 64)), BF16)
    return Block().init(jax.random.key(0), x), x


def test_each_operation_has_its_row_and_counts_once():
    """The step is long enough for a command buffer, and a weight gradient takes two kernels."""
    profile = xdnn.profile(jax.grad(loss, (0, 1)), stock=True, runs=3)(*arguments())
    operations = [row for row in profile if row.flops or row.backend == "native"]
    backends = {"Block/dense": "xla", "Block/depthwise": "native", "Block/head": "xla"}
    for layer, backend in backends.items():
        rows = [row for row in operations if row.layer == layer and row.flops]
        assert [row.backend for row in rows] == [backend] * 3
    assert [row.backend for row in operations if row.layer == "Block/norm"] == ["native"] * 2
    assert all(row.calls == 1 and row.seconds > 0 and row.bytes > 0 for row in operations)
    stock = {layer.layer: layer.stock_seconds for layer in profile.layers}
    assert all(stock[layer] > 0 for layer in backends)


def test_a_loop_counts_its_steps():
    def repeated(w, x):
        return lax.fori_loop(0, 7, lambda _, x: jnp.tanh(x @ w), x)

    profile = xdnn.profile(repeated, runs=3)(random((256, 256)), random((256, 256)))
    assert [(row.calls, row.flops) for row in profile if row.op == "matmul"] == [(7, 14 * 256**3)]


def test_the_runs_are_told_apart():
    def sines(x):
        return jnp.sin(x)

    jitted, x = jax.jit(sines), jnp.ones(1 << 20)
    jitted(x).block_until_ready()
    events = compat.record_events("jit_sines", lambda: jitted(x), 4)
    assert [event.run for event in events] == [0, 1, 2, 3]


def test_enable_gives_jit_our_kernels():
    variables, x = arguments()
    expected = jax.jit(loss)(variables, x)
    with xdnn.enable():
        jitted = jax.jit(loss)
        assert len(custom_calls(jitted.lower(variables, x).compile())) == 2
        assert jitted(variables, x) == pytest.approx(expected, rel=1e-2)
