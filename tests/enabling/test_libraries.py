"""The standard loops of nnx, Equinox and Keras get our kernels under `enable`, with no edit."""

import contextlib
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import jax_xpu_dnn as xdnn
from jax_xpu_dnn.transform import report
from jax_xpu_dnn.transform.enabling import stand_in
from tests.harness import python
from tests.transform.checks import assert_same, random

X, Y = random((6, 8), (6, 4))


def nnx_step(model, optimizer):
    loss, gradients = nnx.value_and_grad(lambda model: ((model(X) - Y) ** 2).mean())(model)
    optimizer.update(model, gradients)
    return loss


def train_with_nnx():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(8, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs))
    optimizer, step = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param), nnx.jit(nnx_step)
    return [step(model, optimizer) for _ in range(2)], model.layers[1].mean[...]


def equinox_step(model):
    gradients = eqx.filter_grad(lambda model: ((jax.vmap(model)(X) - Y) ** 2).mean())(model)
    return eqx.apply_updates(model, jax.tree.map(lambda g: -0.1 * g, gradients))


def train_with_equinox():
    model = eqx.nn.MLP(8, 4, 8, 1, jnp.tanh, key=jax.random.key(0))
    for _ in range(2):
        model = eqx.filter_jit(equinox_step)(model)
    return model.layers[0].weight


@pytest.mark.parametrize("train", [train_with_nnx, train_with_equinox])
def test_training(train, monkeypatch):
    tables = []
    monkeypatch.setattr(stand_in, "OBSERVERS", [lambda _, *x: tables.append(report.report_of(*x))])
    results = []
    for scope in contextlib.nullcontext, xdnn.enable, contextlib.nullcontext:
        with scope():
            results.append(train())
    (table,) = tables
    assert {x.backend for x in table if x.op == "matmul"} == {"native"}
    assert_same(results[1], results[0])


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info >= (3, 15), reason="Keras' h5py has no wheel for this Python")
def test_keras_that_was_imported_before(tmp_path):
    variables = {"KERAS_BACKEND": "jax", "KERAS_HOME": str(tmp_path), "JAX_PLATFORMS": "cpu"}
    result = python("-m", "tests.enabling.with_keras", **variables)
    assert result.returncode == 0, result.stdout + result.stderr
