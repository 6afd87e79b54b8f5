"""The calling convention: static arguments, caching, and the state of nnx and Equinox models."""

import functools
import gc
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_xpu_dnn as xdnn
from tests.transform.checks import assert_same, conv, random

pytestmark = pytest.mark.usefixtures("native")

X, W = random((2, 5, 5, 3), (3, 3, 3, 3))


def test_what_is_not_an_array_is_static():
    def layer(x, options, *, activation, flip):
        y = activation(conv(x, options["w"], options["stride"]))
        return {"y": -y if flip else y, "label": options["label"], "size": y.size}

    options = {"w": np.asarray(W), "stride": 2, "label": "stem"}
    result = xdnn.accelerate(layer)(X, options, activation=jnp.sin, flip=True)
    assert (result["label"], result["size"], type(result["size"])) == ("stem", 54, int)
    assert_same(result["y"], -jnp.sin(conv(X, W, 2)))


def test_each_signature_is_traced_once():
    traced = []

    def scaled(x, factor):
        traced.append(repr(factor))
        return x * factor

    for _ in range(2):
        for factor in (1, 1.0, True, 0.0, -0.0):
            xdnn.accelerate(scaled)(X + 1, factor)
        with xdnn.use_backend("xla"):
            xdnn.accelerate(scaled)(X, 2)
        xdnn.accelerate(scaled)(X, 2)
    assert traced == ["1", "1.0", "True", "0.0", "-0.0", "2", "2"]


def test_repeated_gradients_do_not_compile(caplog):
    loss = xdnn.accelerate(lambda w: jax.nn.relu(conv(X, w)).sum())
    jax.grad(loss)(W)
    with jax.log_compiles():
        jax.grad(loss)(W)
        assert "Compiling" not in caplog.text
        loss(W)
        assert "Compiling" in caplog.text


def test_the_cache_does_not_keep_a_function_alive():
    def function(x):
        return x + 1

    xdnn.accelerate(function)(X)
    reference = weakref.ref(function)
    del function
    gc.collect()
    assert reference() is None


def test_bad_arguments():
    with pytest.raises(TypeError, match="fn must be callable, not 3"):
        xdnn.accelerate(3)
    with pytest.raises(TypeError, match=r"holds \{1\}, which is neither an array nor hashable"):
        xdnn.accelerate(lambda x: x)({1})


def test_a_named_backend_raises_where_auto_falls_back():
    a = jnp.eye(3, dtype=np.complex64) * 1j
    with pytest.raises(ValueError, match=r"backend='\w+' cannot run.*complex64"):
        xdnn.accelerate(jnp.matmul)(a, a)
    with xdnn.use_backend("auto"):
        assert_same(xdnn.accelerate(jnp.matmul)(a, a), a @ a)


class Stateful(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(jax.random.key(0, impl="unsafe_rbg"))  # It compiles fastest.
        self.conv = nnx.Conv(3, 3, (3, 3), use_bias=False, kernel_init=lambda *_: W, rngs=rngs)
        self.norm = nnx.BatchNorm(3, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.norm(self.conv(x)))


def call(model, x):
    return model(x)


stock_call = nnx.jit(call)


def numbers(model):
    return nnx.state(model, nnx.Not(nnx.RngKey))


@pytest.mark.parametrize(
    "wrap",
    [
        xdnn.accelerate,
        lambda model: xdnn.accelerate(model.__call__),
        lambda model: xdnn.accelerate(functools.partial(call, model)),
        lambda model: functools.partial(xdnn.accelerate(call), model),
        lambda model: functools.partial(nnx.jit(xdnn.accelerate(call)), model),
        lambda model: functools.partial(xdnn.accelerate(stock_call), model),
    ],
)
def test_nnx_statistics_and_random_streams_advance(wrap):
    model, stock = Stateful(), Stateful()
    ours = wrap(model)
    for _ in range(2):
        assert_same(ours(X), stock_call(stock, X))
    assert_same(numbers(model), numbers(stock))


def test_nnx_modes_select_the_program():
    model, stock = Stateful(), Stateful()
    ours = xdnn.accelerate(model)
    for switch in Stateful.train, Stateful.eval:
        switch(model)
        switch(stock)
        assert_same(ours(X), stock_call(stock, X))


def test_nnx_training_in_either_order():
    def loss(model, x):
        return jnp.sin(model(x)).sum()

    def step(loss, model, x):
        gradients = nnx.grad(loss)(model, x)
        params = nnx.state(model, nnx.Param)
        nnx.update(model, jax.tree.map(lambda p, g: p - 0.1 * g, params, gradients))
        return gradients

    stock = Stateful()
    expected = nnx.jit(functools.partial(step, loss))(stock, X)
    inside = nnx.jit(functools.partial(step, xdnn.accelerate(loss)))
    for ours in inside, xdnn.accelerate(functools.partial(step, loss)):
        model = Stateful()
        assert_same(ours(model, X), expected)
        assert_same(numbers(model), numbers(stock))


def test_nnx_objects_keep_their_identity_and_new_attributes():
    def annotate(first, second):
        assert first is second
        first.seen = nnx.Intermediate(jnp.ones(2))
        return first

    model = Stateful()
    assert xdnn.accelerate(annotate)(model, model) is model
    assert_same(model.seen[...], jnp.ones(2))
    assert xdnn.accelerate(lambda model: model.conv)(model) is model.conv


def test_an_nnx_model_that_is_only_read_may_come_from_outside_a_jit():
    model = Stateful()
    model.eval()
    assert_same(jax.jit(xdnn.accelerate(model))(X), stock_call(model, X))


def test_explain_changes_no_state():
    model = Stateful()
    assert len(xdnn.explain(model)(X)) == 1
    assert_same(numbers(model), numbers(Stateful()))


def test_an_equinox_model_is_traced_not_baked_in():
    first, second = (eqx.nn.MLP(3, 2, 4, 1, key=jax.random.key(seed)) for seed in range(2))
    x = X[0, 0, 0]
    for model in first, second:
        assert_same(xdnn.accelerate(model)(x), eqx.filter_jit(model)(x))
    gradient = eqx.filter_grad(lambda model: model(x).sum())
    assert_same(xdnn.accelerate(gradient)(first), eqx.filter_jit(gradient)(first))
