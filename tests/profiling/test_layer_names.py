"""`explain` names each operation's layer, and counts its FLOPs."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_xpu_dnn as xdnn
from tests.transform.checks import conv

X = np.ones((2, 4, 8), np.float32)


# Under "auto", layers of this size stay lax's.
ALSO_IN_LAX = pytest.mark.parametrize("requested", ["native", "auto"], indirect=True)


@pytest.fixture(autouse=True)
def requested(request):
    cpu = jax.default_device(jax.devices("cpu")[0])
    with xdnn.use_backend(getattr(request, "param", "native")), cpu:
        yield


def layers(function, *args, op=""):
    return [record.layer for record in xdnn.explain(function)(*args) if record.op.startswith(op)]


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x):
        y = nn.relu(nn.Conv(8, 3, name="stem")(x))
        return nn.remat(nn.Dense)(8, name="head")(nn.relu(nn.GroupNorm(2)(y) + x)) + x


def test_scopes_name_a_fused_call_after_its_own_layer():
    variables = jax.eval_shape(Linen().init, jax.random.key(0), X)
    gradient = jax.grad(lambda variables: (Linen().apply(variables, X) ** 2).sum())
    assert layers(gradient, variables, op="convolution") == ["Linen/stem"] * 2
    assert layers(gradient, variables, op="matmul") == ["Linen/head"] * 3
    assert layers(gradient, variables, op="group_norm") == ["Linen/GroupNorm_0"] * 2


def test_nnx_layers_have_the_paths_to_their_weights(nnx):
    class Block(nnx.Module):
        def __init__(self, rngs):
            zeros = {"kernel_init": nnx.initializers.zeros, "rngs": rngs}
            self.norm = nnx.LayerNorm(8, rngs=rngs)
            self.attend = nnx.MultiHeadAttention(2, 8, decode=False, **zeros)

        def __call__(self, x):
            return x + self.attend(self.norm(x))

    model = nnx.eval_shape(lambda: nnx.Sequential(*(Block(nnx.Rngs(0)) for _ in range(2))))
    inner = ["norm", "attend/query", "attend/key", "attend/value", "attend", "attend/out"]
    expected = [f"layers/{i}/{name}" for i in range(2) for name in inner]
    gradient = nnx.grad(lambda model, batch: (model(batch["x"]) * batch["y"]).sum())
    assert layers(model.__call__, X) == expected
    found = layers(gradient, model, {"x": X, "y": X})
    backward = [x for x in expected for _ in range(1 if x.endswith(("norm", "attend")) else 2)]
    assert sorted(found[-len(backward) :]) == sorted(backward)


@ALSO_IN_LAX
def test_equinox_layers_and_their_gradients():
    model = eqx.filter_eval_shape(eqx.nn.MLP, 8, 8, 8, 1, key=jax.random.key(0))
    parameters, rest = eqx.partition(model, lambda x: isinstance(x, jax.ShapeDtypeStruct))
    gradient = jax.grad(lambda p, x: (jax.vmap(eqx.combine(p, rest))(x) ** 2).sum())
    assert layers(gradient, parameters, X[0]) == [f"layers/{i}" for i in (0, 1, 1, 1, 0)]


@ALSO_IN_LAX
def test_plain_functions_loops_and_frozen_weights():
    def network(weights, x):
        x = x @ weights["first"]["w"].astype(x.dtype).T
        x, _ = lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, weights["stack"])
        return x @ weights["last"]

    square = np.eye(8, dtype=np.float32)
    weights = {"first": {"w": np.float16(square)}, "stack": square[None] * 2, "last": square * 3}
    assert layers(network, weights, X) == ["first", "stack", "last"]
    assert layers(xdnn.freeze(network, weights), X) == ["first", "stack", "last"]
    assert layers(lambda x, w: x @ w @ square, X, square) == ["w", ""]


@ALSO_IN_LAX
def test_flops():
    def flops(function, *shapes):
        types = (jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes)
        return [record.flops for record in xdnn.explain(function)(*types)]

    assert flops(jnp.matmul, (5, 2, 3), (5, 3, 7)) == [2 * 5 * 2 * 3 * 7]
    strided = jax.value_and_grad(lambda x, w: conv(x, w, 2).sum(), (0, 1))
    assert flops(strided, (2, 8, 8, 3), (3, 3, 3, 5)) == [2 * (2 * 4 * 4 * 5) * (3 * 3 * 3)] * 3
    grouped = lambda x, w: conv(x, w, feature_group_count=2)  # noqa: E731
    assert flops(grouped, (1, 4, 4, 6), (3, 3, 3, 4)) == [2 * (4 * 4 * 4) * (3 * 3 * 3)]
    assert flops(xdnn.layer_norm, (2, 8)) == [0]
    queries, keys = (2, 3, 4, 8), (2, 5, 4, 8)
    assert flops(xdnn.dot_product_attention, queries, keys, keys) == [2 * 2 * (2 * 4 * 3 * 5 * 8)]
