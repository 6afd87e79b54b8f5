"""Attention and softmax are recognised on both sides of `grad`, and nothing else is.

`make fuzz` checks the values of many more cases, from `every_attention_spelling.py`.
"""

import functools
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_xpu_dnn as xdnn
from jax_xpu_dnn.transform.graph import dimensions
from tests.harness import BF16, F32
from tests.transform.blocks import attention_spellings as spelled
from tests.transform.blocks.attention_spellings import SPELLINGS, by_hand, causal
from tests.transform.checks import (
    QUICKLY,
    assert_same,
    equations,
    random,
    transposed_copies,
    with_gradients,
)

pytestmark = [
    pytest.mark.blocks,
    pytest.mark.usefixtures("native"),
]

ARGS = Q, K, V, BIAS = random(*[(4, 4, 4, 4)] * 3, (4, 4, 4))
ATTENTION = ["attention", "attention_backward"]
SOFTMAX = ["softmax", "softmax_backward"]


def run(function, *args):
    return jax.jit(function, compiler_options=QUICKLY)(*args)


def calls(function, *args):
    """The equations of our operations in a function, with their problems."""
    found = (eqn for eqn in equations(function, *args) if "call" in eqn.params)
    return [(eqn.params["call"].problem, eqn) for eqn in found]


def operations(function, *args):
    names = (problem.name for problem, _ in calls(xdnn.accelerate(function), *args))
    return [name for name in names if name != "elementwise"]


def check(function, *args, expected=ATTENTION, tolerance=1e-5):
    """Values and gradients under `accelerate(grad(f))`, against stock JAX in float64."""
    both = with_gradients(function)
    assert operations(both, *args) == expected
    actual = run(xdnn.accelerate(both), *args)
    with jax.enable_x64(True):
        exact = run(both, *(np.asarray(x, np.float64) for x in args))
    types = jax.eval_shape(both, *args)
    exact = jax.tree.map(lambda x, like: np.asarray(x).astype(like.dtype), exact, types)
    assert_same(actual, exact, tolerance)


@pytest.mark.parametrize(
    "name", ["jax.nn, everything", "keras", "repeated heads", "one array", "subtracted bias"]
)
def test_values_and_gradients(name):
    check(SPELLINGS[name], *ARGS)


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_is_one_call(name):
    assert operations(SPELLINGS[name], *ARGS) == ["attention"]


def test_weights_are_not_rounded_unless_the_program_rounds_them():
    def function(*args):
        return by_hand()(*map(spelled.wide, args)).astype(BF16)

    args = [x.astype(BF16) for x in ARGS]
    for each, dtype in (function, F32), (by_hand(), BF16):
        ((_, eqn),) = calls(xdnn.accelerate(each), *args)
        assert eqn.outvars[0].aval.dtype == dtype


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_a_linen_layer_has_a_window_and_no_array_of_scores(native, dtype):
    layer, x = nn.MultiHeadAttention(3, dtype=dtype), jnp.ones((2, 7, 12))
    variables = jax.eval_shape(layer.init, jax.random.key(0), x)

    def loss(variables, x):
        return (layer.apply(variables, x, mask=nn.make_causal_mask(x[..., 0])) ** 2).sum()

    records = [x for x in xdnn.explain(jax.grad(loss))(variables, x) if x.op != "matmul"]
    assert [(x.op, x.shapes, x.backend) for x in records] == [
        (op, ((2, 7, 3, 4),) * 3, native.name) for op in ATTENTION
    ]
    found = equations(xdnn.accelerate(jax.grad(loss)), variables, x)
    assert not [eqn for eqn in found if eqn.outvars[0].aval.shape.count(7) > 1]


@pytest.mark.parametrize(
    "function",
    [
        *(SPELLINGS[name] for name in ("equinox", "repeated heads")),
        lambda q, k, v, _: jax.nn.softmax(q @ k.mT) @ v,
        lambda q, k, v, _: spelled.stock(2)(q, k, v, None),
    ],
)
def test_nothing_is_copied(function):
    accelerated = xdnn.accelerate(with_gradients(lambda q, k, v: function(q, k, v, BIAS)))
    assert not transposed_copies(accelerated, Q, K, V)


def in_a_loop(function):
    def looped(q, *others):
        return lax.scan(lambda q, _: (function(q, *others), None), q, length=2)[0]

    return looped


def block(q, k, v, bias, mask=None):
    return jnp.sin(nn.dot_product_attention(q, k, v, bias, causal() if mask is None else mask))


TRANSFORMED = {
    "checkpoint": (lambda *xs: jax.checkpoint(block)(*xs, causal()), ["attention", *ATTENTION]),
    "checkpoint of it alone": (jax.checkpoint(SPELLINGS["jax.nn"]), ["attention", *ATTENTION]),
    "scan": (in_a_loop(block), ATTENTION),
    "scan of a checkpoint": (in_a_loop(jax.checkpoint(block)), ["attention", *ATTENTION]),
    "vmap": (lambda q, *xs: jax.vmap(lambda q: block(q, *xs))(jnp.stack([q, -q])), ATTENTION),
}


@pytest.mark.parametrize("name", TRANSFORMED)
def test_transformations_inside(name):
    function, expected = TRANSFORMED[name]
    found = [x for x, _ in calls(xdnn.accelerate(with_gradients(function)), *ARGS)]
    found = [problem for problem in found if problem.name != "elementwise"]
    assert [problem.name for problem in found] == expected
    assert (found[0].window, found[0].present) == ((None, 0), ("bias",))


def test_a_mask_that_a_loop_changes_is_read():
    def function(*args):
        return lax.scan(lambda mask, _: (~mask, block(*args, mask)), causal(), length=2)[1]

    assert_same(run(xdnn.accelerate(function), *ARGS), run(function, *ARGS))


def test_a_complex_constant_enters_a_loop():
    def function(q, *others):
        turns = jnp.ones(4) * jnp.exp(1j * jnp.arange(4))
        return in_a_loop(lambda q, *others: block((q * turns).real, *others))(q, *others)

    assert operations(function, *ARGS) == ["attention"]


def check_nan_and_infinities(function):
    assert operations(function, *ARGS) == ["attention"]
    ours, stock = (
        jax.jit(each, compiler_options=QUICKLY) for each in (xdnn.accelerate(function), function)
    )
    for index, place in (0, (0, 1, 2)), (1, (1, 3, 0)), (2, (2, 3, 1, 0)), (3, (0, 1, 3)):
        for value in np.nan, np.inf:
            args = [np.array(x) for x in ARGS]
            args[index][place] = value
            assert_same(ours(*args), stock(*args))


@pytest.mark.parametrize("name", ["bias after mask", "where="])
def test_nan_and_infinities_go_where_they_went(name):
    check_nan_and_infinities(SPELLINGS[name])


def test_a_fill_that_a_cast_makes_infinite():
    function = by_hand(
        lambda s, b: jnp.where(spelled.SCATTERED, s + b, np.finfo(F32).min).astype(BF16)
    )
    ((problem, _),) = calls(xdnn.accelerate(function), *(x.astype(BF16) for x in ARGS[:3]), BIAS)
    assert problem.fill == -np.inf


def test_a_cast_after_the_maximum_is_subtracted_leaves_the_fill_finite():
    def softmax(scores):
        scores = jnp.where(spelled.PADDING[:, None, None], scores.astype(F32), np.finfo(F32).min)
        e = jnp.exp((scores - scores.max(-1, keepdims=True)).astype(BF16))
        return e / e.sum(-1, keepdims=True)

    function, args = by_hand(softmax=softmax), [x.astype(BF16) for x in ARGS]
    assert operations(function, *args) == ["attention"]
    assert_same(run(xdnn.accelerate(function), *args), run(function, *args), 2e-2)


@pytest.mark.parametrize("has_rule", [False, True])
def test_softmax_with_and_without_its_derivative_rule(has_rule):
    with jax.softmax_custom_jvp(has_rule):
        assert operations(with_gradients(SPELLINGS["where="]), *ARGS) == ATTENTION
        assert operations(with_gradients(SPELLINGS["equinox"]), *ARGS) == ATTENTION
        assert operations(SPELLINGS["maximum twice"], *ARGS) == ["attention"]
        check(lambda x: jax.nn.softmax(2 * x, where=spelled.PADDING), BIAS, expected=SOFTMAX)


def test_a_namesake_of_softmax_keeps_its_own_rule():
    @jax.custom_jvp
    def _softmax(x):
        return spelled.softmax_by_hand(x)

    @_softmax.defjvp
    def _softmax_jvp(primals, tangents):
        return _softmax(*primals), tangents[0]

    found = operations(with_gradients(by_hand(softmax=_softmax)), *ARGS)
    assert not {*ATTENTION, "softmax_backward"} & set(found)


def with_its_weights(q, k, v, bias):
    weights = jax.nn.softmax(q @ k.mT)
    return weights @ v + weights


@pytest.mark.parametrize(
    "function",
    [
        with_its_weights,
        by_hand(lambda s, b: jnp.tanh(s / 3) * 3),
        by_hand(lambda s, b: s * b),
        by_hand(lambda s, b: jnp.where(causal(), s + b, -1.0) + b),
        by_hand(lambda s, b: jnp.where(causal(), s, b)),
        by_hand(lambda s, b: jnp.where(causal(), jnp.where(spelled.SCATTERED, s, -1.0), -2.0)),
        by_hand(lambda s, b: lax.stop_gradient(s) + b),
        by_hand(softmax=lambda s: jax.nn.softmax(s) * BIAS),
        by_hand(softmax=lambda s: jax.nn.softmax(s).mT),
        by_hand(softmax=lambda s: jax.nn.softmax(s) * 2),
    ],
)
def test_near_misses_keep_their_products(function):
    found = operations(with_gradients(function), *ARGS)
    assert [name for name in found if name != "matmul"] == SOFTMAX


@pytest.mark.parametrize(
    "function",
    [
        jax.nn.softmax,
        lambda x: spelled.softmax_by_hand(x.T / -3),
        lambda x: jax.nn.softmax(x.swapaxes(1, 2), 1),
    ],
)
def test_softmax(function):
    check(function, BIAS, expected=SOFTMAX)


@pytest.mark.parametrize(
    "function",
    [
        functools.partial(jax.nn.softmax, axis=1),
        jax.nn.log_softmax,
        lambda x: jnp.exp(x) / jnp.exp(x).sum(-1, keepdims=True),
        lambda x: (e := jnp.exp(x - x.max(1, keepdims=True))) / e.sum(2, keepdims=True),
        lambda x: (e := jnp.exp(x - x.max(2, keepdims=True))) / e.sum(2)[:, None],
        lambda x: (e := jnp.exp(x - x.max(2, keepdims=True))) / (1 + e.sum(2, keepdims=True)),
        lambda x: (e := jnp.exp(x - x.max(2, keepdims=True))) / e.sum(2, keepdims=True) + e,
    ],
)
def test_what_is_no_softmax_over_the_last_axis_stays(function):
    assert not operations(with_gradients(function), BIAS)


@pytest.mark.parametrize("layer", [SPELLINGS["jax.nn"], with_its_weights])
def test_the_search_grows_in_step_with_the_layers(layer, monkeypatch):
    def work(layers):
        def function(q, *others):
            return functools.reduce(lambda q, _: jnp.sin(layer(q, *others)), range(layers), q)

        with monkeypatch.context() as patch:
            patch.setattr(dimensions, "of_values", checks := mock.Mock(wraps=dimensions.of_values))
            patch.setattr(jax, "vjp", traces := mock.Mock(wraps=jax.vjp))
            xdnn.accelerate(with_gradients(function)).trace(*ARGS)
        return checks.call_count / layers, traces.call_count

    few, many = work(2), work(4)
    assert many[0] <= few[0] < 20
    assert many[1] <= few[1]
