"""Which wrappers share compiled programs, when those are freed, and copying a wrapper."""

import functools
import gc
import pickle
import weakref

import cloudpickle
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_xpu_dnn as xdnn
from tests.transform.checks import assert_same, random

X, W = random((2, 3), (3, 3))


def test_the_cache_does_not_keep_a_function_alive():
    def function(x):
        return x + 1

    xdnn.accelerate(function)(X)
    reference = weakref.ref(function)
    del function
    gc.collect()
    assert reference() is None


class Holder(eqx.Module):
    function: object

    def __call__(self, x):
        return self.function(x)


class StaticHolder(Holder):
    function: object = eqx.field(static=True)


@pytest.mark.parametrize(
    "wrap", [lambda f: f, functools.partial, jax.tree_util.Partial, Holder, StaticHolder]
)
def test_closed_over_arrays_go_with_their_function(wrap):
    def run():
        w = W + 1
        assert_same(xdnn.accelerate(wrap(lambda x: x @ w))(X), X @ (W + 1))
        return weakref.ref(w)

    reference = run()
    for _ in range(3):  # Each collection lets another of JAX's weak caches drop its entry.
        gc.collect()
    assert reference() is None


TRACES = []


class Linear(eqx.Module):
    w: jax.Array

    def __call__(self, x):
        TRACES.append(None)
        return x @ self.w


def test_a_model_that_is_wrapped_anew_after_each_update_is_traced_once():
    TRACES.clear()
    for factor in 1, 2, 3:
        assert_same(xdnn.accelerate(Linear(W * factor))(X), X @ (W * factor))
        gc.collect(0)
    assert len(TRACES) == 1


@pytest.mark.parametrize("partial", [functools.partial, jax.tree_util.Partial])
def test_a_living_function_with_arrays_keeps_its_programs(partial):
    traces, w = [], W + 1
    function = partial(lambda v, x: traces.append(None) or x @ w @ v, W)
    xdnn.accelerate(function)(X)
    gc.collect()
    xdnn.accelerate(function)(X)
    assert len(traces) == 1


class Plain:
    def predict(self, x):
        return x * self.w

    __call__ = predict

    @xdnn.accelerate
    def decorated(self, x):
        return x * self.w


@pytest.mark.parametrize("values", [(X, -X), (np.array(X), np.array(-X)), (2.0, 3.0)])
def test_a_method_that_is_wrapped_anew_sees_its_object_as_it_is_now(values):
    model, earlier = Plain(), []
    for model.w in values:
        earlier.append(xdnn.accelerate(model.predict))
        assert_same(earlier[-1](X), X * model.w)


def test_a_pytree_over_a_method_sees_new_arrays():
    model, earlier = Plain(), []
    for model.w in X, -X:
        earlier.append(xdnn.accelerate(jax.tree_util.Partial(model.predict)))
        assert_same(earlier[-1](X), X * model.w)


def test_a_callable_object_and_a_decorated_method_see_new_arrays():
    model = Plain()
    for model.w in X, -X:
        assert_same([xdnn.accelerate(model)(X), model.decorated(X)], [X * model.w] * 2)


def test_clear_cache_traces_again_and_frees_constants():
    closed_over = [W + 1]
    ours = xdnn.accelerate(lambda x: x @ closed_over[0])
    ours(X)
    reference = weakref.ref(closed_over[0])
    closed_over[0] = W
    ours.clear_cache()
    gc.collect()
    assert reference() is None
    assert_same(ours(X), X @ W)


@xdnn.accelerate(static_argnames="n")
def first_rows(x, n):
    return x[:n]


def test_pickling():
    assert pickle.loads(pickle.dumps(first_rows)) is first_rows
    for function, options in [
        (lambda x, n=1: (jnp.tanh(x @ W), isinstance(n, int)), {"static_argnames": "n"}),
        (Holder(jnp.tanh), {}),
    ]:
        ours = xdnn.accelerate(function, **options)
        args = (X, 2) if options else (X,)
        expected = ours(*args)
        assert_same(cloudpickle.loads(cloudpickle.dumps(ours))(*args), expected)
