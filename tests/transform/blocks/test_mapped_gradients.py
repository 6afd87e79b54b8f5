"""Blocks are recognised under `vmap(grad(f))`, whose backward pass `vmap` has rewritten."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

from tests.transform.checks import check_blocks, random

pytestmark = [
    pytest.mark.blocks,
    pytest.mark.usefixtures("native"),
]

# All axes have one size, so that a wrong one goes unnoticed by JAX.
X, SCALES, BIASES = random((4, 4, 4, 4), (4, 4), (4, 4))


def linen(layer):
    def function(x, scale, bias):
        variables = {"params": {"scale": scale, "bias": bias}}
        averages = {"batch_stats": {"mean": 0 * bias, "var": 0 * bias}}
        return layer.apply(variables | averages, x, mutable=["batch_stats"])[0]

    return function


def attention(x, scale, bias):
    x = x[None]
    return nn.dot_product_attention(x * scale, jnp.cos(x), x + bias, jnp.outer(scale, bias))[0]


BLOCKS = {
    "layer_norm": linen(nn.LayerNorm(use_fast_variance=False)),
    "group_norm": lambda x, *others: nn.silu(linen(nn.GroupNorm(2))(x, *others) + x.mT),
    "attention": attention,
}


@pytest.mark.parametrize(
    ("name", "is_ensemble"), [("layer_norm", True), ("group_norm", False), ("attention", False)]
)
def test_each_example_has_its_own_gradients(name, is_ensemble):
    gradient = jax.grad(lambda *args: jnp.sin(BLOCKS[name](*args)).sum(), (0, 1, 2))
    mapped = jax.vmap(gradient, 0 if is_ensemble else (0, None, None))
    args = (X, SCALES, BIASES) if is_ensemble else (X, SCALES[0], BIASES[0])
    assert check_blocks(mapped, *args) == [name, f"{name}_backward"]


def test_a_mapped_batch_norm_has_statistics_for_each_example():
    norm = linen(nn.BatchNorm(use_running_average=False))
    gradient = jax.grad(lambda *args: (nn.relu(norm(*args)) * X[0]).sum(), (0, 1, 2))
    mapped, args = jax.vmap(gradient, (0, None, 0)), (X, SCALES[0], BIASES)
    assert check_blocks(mapped, *args) == ["group_norm", "group_norm_backward"]
