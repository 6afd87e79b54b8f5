"""Whole training steps: every contraction is ours, and the results are stock JAX's."""

import functools
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_xpu_dnn as xdnn
from models import equinox_resnet, flax_networks
from tests.harness import custom_calls
from tests.transform.checks import QUICKLY, assert_same, transposed_copies

IMAGES = jax.ShapeDtypeStruct((8, 224, 224, 3), np.float32)
LABELS = jax.ShapeDtypeStruct((8,), np.int32)


@pytest.mark.parametrize(
    ("model", "layers", "outside"),
    [
        (flax_networks.ResNet18(), 20, True),
        (flax_networks.ResNet18(), 20, False),
        (flax_networks.MobileNetV2(), 52, True),
    ],
    ids=["ResNet-18", "ResNet-18, inside grad", "MobileNetV2"],
)
def test_a_compiled_training_step_has_no_stock_convolution(model, layers, outside):
    variables = jax.eval_shape(functools.partial(flax_networks.seeded_variables, model))
    loss = functools.partial(flax_networks.training_loss, model)
    if outside:
        step = xdnn.accelerate(jax.grad(loss, has_aux=True))
    else:
        step = jax.grad(xdnn.accelerate(loss), has_aux=True)
    with xdnn.use_backend("auto"):
        lowered = jax.jit(step).lower(variables["params"], variables["batch_stats"], IMAGES, LABELS)
    program = lowered.compile(QUICKLY)
    convolutions = [x for x in custom_calls(program) if '"jax_xpu_dnn_convolution' in x]
    assert len(convolutions) == 3 * layers - 1  # The images need no gradient.
    assert " convolution(" not in program.as_text()
    assert not re.search(r"stablehlo\.(convolution|select_and_scatter)", lowered.as_text())


def test_resnet_inference_is_fused_and_right(native):
    model, generator = flax_networks.ResNet18(classes=10), np.random.default_rng(0)

    def fill(path, leaf):
        noise = generator.standard_normal(leaf.shape, np.float32)
        return noise / np.sqrt(np.prod(leaf.shape[:-1])) if leaf.ndim > 1 else 1 + abs(noise) / 9

    shapes = jax.eval_shape(functools.partial(flax_networks.seeded_variables, model))
    variables = jax.tree.map_with_path(fill, shapes)
    images = generator.standard_normal((2, 40, 40, 3), np.float32)
    *convolutions, _ = xdnn.explain(model.apply)(variables, images)
    assert all(record.steps[:3] == ("sub", "mul", "add") for record in convolutions)
    assert sum(record.steps[-1] == "relu" for record in convolutions) == 17
    expected = jax.jit(model.apply)(variables, images)
    assert_same(xdnn.accelerate(model.apply)(variables, images), expected)


def test_an_equinox_resnet_transposes_only_its_images_and_weights(native):
    model, state = eqx.filter_eval_shape(equinox_resnet.seeded_model)
    step = xdnn.accelerate(equinox_resnet.training_step)
    traced, static = eqx.partition((model, state), lambda x: isinstance(x, jax.ShapeDtypeStruct))

    def run(traced):
        images, labels = jnp.zeros((5, 3, 64, 64)), jnp.zeros(5, int)
        return step(*eqx.combine(traced, static), images, labels)[-1]

    assert {shape for shape in transposed_copies(run, traced) if shape[0] == 5} == {(5, 64, 64, 3)}
