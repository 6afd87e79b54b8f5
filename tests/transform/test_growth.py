"""The rewritten program grows in step with the original, however long or shared that is."""

from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jax_xpu_dnn as xdnn
from tests.transform.checks import conv, conv_first, equations, random

# Longer than Python's limit on recursion.
LONG = 1100

pytestmark = pytest.mark.usefixtures("native")


def repeated(step, count):
    def function(x, w):
        for _ in range(count):
            x = step(x, w)
        return x

    return function


def gradient(function):
    return jax.grad(lambda x, w: jnp.sum(function(x, w) ** 2), (0, 1))


def growth(function, *args):
    return len(equations(xdnn.accelerate(function), *args)) / len(equations(function, *args))


def test_equal_layers_share_their_traces(monkeypatch):
    def layer(x, w):
        y = conv_first(x, w)
        return jnp.sin((y - y.mean((0, 2, 3), keepdims=True)) * w[0, :, :1, :1])

    def traces(layers):
        counted = mock.Mock(wraps=jax.make_jaxpr)
        with monkeypatch.context() as patch:
            patch.setattr(jax, "make_jaxpr", counted)
            xdnn.accelerate(gradient(repeated(layer, layers))).trace(x, w)
        return counted.call_count

    x, w = random((2, 3, 4, 4), (3, 3, 3, 3))
    few = traces(3)
    assert traces(9) <= few


@pytest.mark.blocks
def test_norms_that_share_their_parameters():
    def step(x, scale):
        return x + jax.nn.standardize(x) * scale

    assert growth(gradient(repeated(step, 20)), *random((2, 4), (4,))) < 0.25


def test_a_constant_behind_many_casts():
    def function(x, w):
        slope = jnp.float32(0.25)
        for dtype in (jnp.float16, jnp.float32) * (LONG // 2):
            slope = lax.convert_element_type(slope, dtype)
        return jax.nn.leaky_relu(x @ w, slope)

    (record,) = xdnn.explain(function)(*random((4, 4), (4, 4)))
    assert record.steps[-1] == "leaky_relu"


def test_a_kernel_behind_many_transposes():
    def function(x, w):
        return conv(x, repeated(lambda w, _: w.swapaxes(0, 1), LONG)(w, None))

    assert growth(function, *random((1, 4, 4, 2), (3, 3, 2, 2))) < 0.1


def test_a_namesake_of_relu_that_uses_each_value_twice():
    @jax.custom_jvp
    def relu(x):
        return repeated(lambda x, _: (x + x) / 2, LONG // 2)(x, None)

    relu.defjvps(lambda dx, _, x: dx)
    (record,) = xdnn.explain(lambda x, w: relu(x @ w))(*random((4, 4), (4, 4)))
    assert "relu" not in record.steps


def twice_by_jit(inner):
    return jax.jit(repeated(inner, 2))


def twice_by_scan(inner):
    def loop(x, w):
        return lax.fori_loop(0, 1, lambda _, x: inner(x, w), x)

    return repeated(jax.jit(loop), 2)


def distinct_equations(jaxpr, seen):
    if jaxpr not in seen:
        seen.add(jaxpr)
        for eqn in jaxpr.eqns:
            yield eqn
            for inner in jax.extend.core.jaxprs_in_params(eqn.params):
                yield from distinct_equations(inner, seen)


@pytest.mark.parametrize("twice", [twice_by_jit, twice_by_scan])
def test_programs_that_each_call_the_next_twice(twice):
    def function(x, w):
        return repeated(lax.add, 15)(x @ w, w)

    for _ in range(14):
        function = twice(function)
    jaxpr = jax.make_jaxpr(xdnn.accelerate(function))(*random((2, 2), (2, 2)))
    names = [eqn.primitive.name for eqn in distinct_equations(jaxpr, set())]
    assert len(names) < 2**12
    assert "dot_general" not in names
