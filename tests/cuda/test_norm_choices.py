"""Which norms reach the tuned CUDA kernels, under `accelerate` too. This needs no GPU."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_xpu_dnn as xdnn
from jax_xpu_dnn.transform.calling import placement
from tests.cuda.test_lowering import lowered, our_calls
from tests.harness import BF16, F16, F32, random
from tests.transform.checks import equations

pytestmark = pytest.mark.usefixtures("extension")

IMAGES = (8, 16, 16, 96)


@pytest.fixture
def for_cuda(monkeypatch):
    """`accelerate` rewrites for an NVIDIA GPU, wherever the arguments are."""
    monkeypatch.setattr(placement, "platform", lambda *_: "cuda")


def flax_norm(layer, x):
    variables = jax.eval_shape(layer.init, jax.random.key(0), x)
    drawn = jax.tree.map(lambda like: random(like.shape), variables)
    return layer.apply(drawn, x, mutable="batch_stats")[0]


def training_calls(block, dtype=BF16):
    """The calls of both passes, which are the same on either side of `grad`."""

    def loss(x):
        return jnp.sin(block(x)).sum().astype(F32)

    orders = xdnn.accelerate(jax.grad(loss)), jax.grad(xdnn.accelerate(loss))
    outside, inside = (our_calls(lowered(each, [IMAGES], dtype)) for each in orders)
    assert outside == inside
    return [name.removeprefix("workspace_") for name in outside]


@pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=str)
@pytest.mark.parametrize("name", ["batch_norm", "group_norm", "layer_norm", "rms_norm"])
def test_auto_takes_large_norms_of_whole_vectors(name, dtype):
    def norm(x):
        return getattr(xdnn, name)(x, **({"groups": 2} if name == "group_norm" else {}))

    assert our_calls(lowered(norm, [IMAGES], dtype)) == [f"workspace_{name}"]
    for shape in (2, 4, 4, 96), (8, 32, 32, 58):
        assert not our_calls(lowered(norm, [shape], dtype))
        assert our_calls(lowered(norm, [shape], dtype, "native")) == [f"workspace_{name}"]


def test_auto_leaves_many_small_examples_to_xla_in_both_passes():
    gradient = jax.value_and_grad(lambda x: xdnn.group_norm(x, groups=8).sum())
    assert not our_calls(lowered(gradient, [(4096, 4, 4, 32)]))
    assert len(our_calls(lowered(gradient, [(4096, 32, 32, 32)]))) == 2


@pytest.mark.parametrize(("batch", "is_fused"), [(16, False), (64, True)])
def test_a_depthwise_layer_applies_only_a_large_norm(for_cuda, batch, is_fused):
    def block(x, w):
        return xdnn.convolution(xdnn.batch_norm(x)[0], w, stride=2, groups=96)

    text = lowered(xdnn.accelerate(block), [(batch, 112, 112, 96), (3, 3, 1, 96)])
    assert ("workspace_normalized_convolution" in our_calls(text)) == is_fused


def test_auto_leaves_steps_and_mixed_types_to_xla():
    def norms(x):
        scale = jnp.ones((IMAGES[0], 1, 1, IMAGES[-1]))
        return (
            xdnn.layer_norm(x, post_ops="relu"),
            xdnn.layer_norm(x, scale),
            xdnn.layer_norm(x, out_dtype=F32),
            xdnn.batch_norm(x, post_ops="tanh"),
            xdnn.batch_norm(x, out_dtype=F32),
        )

    assert not our_calls(lowered(norms, [IMAGES]))
    assert len(our_calls(lowered(norms, [IMAGES], backend="native"))) == 5


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("batch_norm", nn.BatchNorm(False, dtype=BF16)),
        ("group_norm", nn.GroupNorm(dtype=BF16)),
        ("layer_norm", nn.LayerNorm(dtype=BF16)),
        ("rms_norm", nn.RMSNorm(dtype=BF16)),
    ],
)
@pytest.mark.parametrize("after", [nn.silu, jnp.tanh, lambda y: 2 * y])
def test_what_follows_a_recognised_norm_does_not_cost_it_its_kernel(for_cuda, name, layer, after):
    calls = training_calls(lambda x: after(flax_norm(layer, 3 * x)))
    assert calls == [name, f"{name}_backward"]


def test_only_a_layer_norm_narrows_its_result(for_cuda):
    layer_norm, batch_norm = nn.LayerNorm(dtype=BF16), nn.BatchNorm(False, dtype=BF16)
    assert len(training_calls(lambda x: flax_norm(layer_norm, x), F32)) == 2
    widening = nn.BatchNorm(False, dtype=F32)
    assert not training_calls(lambda x: flax_norm(widening, x))
    assert len(training_calls(lambda x: flax_norm(batch_norm, x), F32)) == 2


def test_norms_stay_as_written_where_xla_partitions_them(for_cuda):
    def names(devices):
        mesh = jax.sharding.AbstractMesh((devices,), ("batch",), (jax.sharding.AxisType.Auto,))
        x = jax.ShapeDtypeStruct(IMAGES, F32, sharding=jax.NamedSharding(mesh, jax.P("batch")))
        found = equations(xdnn.accelerate(lambda x: flax_norm(nn.BatchNorm(False), x)), x)
        return [eqn.params["call"].problem.name for eqn in found if "call" in eqn.params]

    assert names(1) == ["batch_norm"] and not names(4)


def test_the_sums_around_a_layer_norm(for_cuda):
    def records(addend):
        def loss(x, other):
            x += addend(other)
            return jnp.sin(x + jnp.tanh(flax_norm(nn.LayerNorm(), x))).sum()

        x = np.ones(IMAGES, F32)
        found = equations(xdnn.accelerate(jax.grad(loss)), x, x)
        forward, backward = (eqn.params["call"] for eqn in found if "call" in eqn.params)
        return forward.problem.has_residual, [step.name for step in backward.steps]

    assert records(lambda other: other) == (True, ["add"])
    assert records(jnp.exp) == (False, ["add"])
