"""The order in which the layers of Flax linen and nnx do their work."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax import lax

from jax_xpu_dnn import compat

X = jnp.ones((1, 4, 2))


def steps_of(layer, call, hook):
    """What Flax's `call` asks of the stand-in, and whether it returns the product untouched."""
    steps, product = [], []

    def promote(inputs, kernel):
        steps.append("promote")
        return inputs, kernel, "the bias"

    def multiply(users_hook, bias, *args, **kwargs):
        steps.append((users_hook, bias))
        product.append(getattr(lax, hook)(*args, **kwargs))
        return product[0]

    result = call(compat.WithoutBias(layer, hook, promote, multiply), X)
    return steps, jnp.array_equal(result, product[0])


EXPECTED = ["promote", (None, "the bias")], True
CHANGED = "Flax no longer promotes the types, calls the hook once, and then only adds the bias"
ONES = {"bias_init": jax.nn.initializers.ones}


@pytest.mark.parametrize(
    ("kind", "sizes", "hook"),
    [(nn.Dense, (3,), "dot_general"), (nn.Conv, (3, (3,)), "conv_general_dilated")],
)
def test_linen(kind, sizes, hook):
    class Probe(kind):
        @nn.compact
        def __call__(self):
            return steps_of(self, kind.__call__, hook)

    found, variables = Probe(*sizes, **ONES).init_with_output(jax.random.key(0))
    assert found == EXPECTED, CHANGED
    assert list(variables["params"]) == ["kernel"], "Flax makes a bias in spite of `use_bias`"


@pytest.mark.parametrize(
    ("kind", "sizes", "hook"),
    [(nnx.Linear, (2, 3), "dot_general"), (nnx.Conv, (2, 3, (3,)), "conv_general_dilated")],
)
def test_nnx(kind, sizes, hook):
    layer = kind(*sizes, rngs=nnx.Rngs(0), **ONES)
    assert steps_of(layer, kind.__call__, hook) == EXPECTED, CHANGED


@pytest.mark.parametrize("canonical", [compat.linen_padding, compat.nnx_padding])
def test_padding(canonical):
    found = canonical("SAME", 2), list(canonical([1, (2, 3)], 2))
    assert found == ("SAME", [(1, 1), (2, 3)]), "Flax spells its canonical padding another way"
