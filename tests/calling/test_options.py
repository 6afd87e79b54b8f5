"""The options and methods of `jax.jit`. `test_shardings.py` has those for devices."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_xpu_dnn as xdnn
from tests.harness import custom_calls
from tests.transform.checks import assert_same, random

X, W = random((3, 3), (3, 3))


def layer(x, w, scale=1):
    """A dense layer."""
    return {"y": x @ w * (scale if isinstance(scale, int) else -1)}


def test_it_looks_like_its_function():
    ours = xdnn.accelerate(layer)
    assert (ours.__name__, ours.__doc__) == ("layer", "A dense layer.")
    assert inspect.signature(ours) == inspect.signature(layer)
    for each in ours, xdnn.accelerate(functools.partial(layer, scale=2)):
        lowered = each.lower(X, W)
        assert "module @jit_layer" in lowered.as_text()
        assert lowered.compile().as_text().startswith("HloModule jit_layer")


@pytest.mark.parametrize(
    "options",
    [
        {"static_argnums": 2},
        {"static_argnums": [np.int64(2)]},
        {"static_argnames": "scale"},
        {"static_argnames": iter(["scale"])},
    ],
)
def test_declared_static_arguments(options):
    ours = xdnn.accelerate(**options)(layer)
    assert_same([ours(X, W, 2), ours(X, W, scale=3)], [layer(X, W, 2), layer(X, W, 3)])
    assert_same(ours.lower(X, W, 2).compile()(X, W), layer(X, W, 2))


def test_a_negative_position_counts_from_the_end():
    assert_same(xdnn.accelerate(layer, static_argnums=-1)(X, W, 2), layer(X, W, 2))


@pytest.mark.parametrize("options", [{"donate_argnums": 1}, {"donate_argnames": ("state",)}])
@pytest.mark.parametrize("extra", [{}, {"label": "static"}])
@pytest.mark.parametrize("by_keyword", [False, True])
def test_donation(options, extra, by_keyword):
    x, w = X + 0, W + 0
    ours = xdnn.accelerate(lambda x, state: x @ state["w"], **options)
    state = {"w": w} | extra
    assert_same(ours(x, state=state) if by_keyword else ours(x, state), X @ W)
    assert (x.is_deleted(), w.is_deleted()) == (False, True)


def test_positions_do_not_count_a_model_that_is_the_function():
    x, w = X + 0, W + 0
    model = jax.tree_util.Partial(lambda w, x, n: (x @ w) * isinstance(n, int), w)
    assert_same(xdnn.accelerate(model, donate_argnums=0, static_argnums=1)(x, 5), X @ W)
    assert (x.is_deleted(), w.is_deleted()) == (True, False)


def test_the_other_options_reach_jit():
    def first(x, unused):
        return x @ x

    assert "%arg1" not in xdnn.accelerate(first).lower(X, W).as_text()
    assert "%arg1" in xdnn.accelerate(first, keep_unused=True).lower(X, W).as_text()
    for inline in False, True:
        ours, stock = (
            jax.make_jaxpr(wrap(jnp.sin, inline=inline))(X) for wrap in (xdnn.accelerate, jax.jit)
        )
        assert ours.eqns[0].primitive is stock.eqns[0].primitive
        assert ours.eqns[0].params.get("inline") == stock.eqns[0].params.get("inline")
    with pytest.raises(jax.errors.JaxRuntimeError, match="no_such_option"):
        xdnn.accelerate(first, compiler_options={"no_such_option": 1})(X, W)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"donate": 0}, TypeError, "unexpected keyword argument 'donate'"),
        ({"static_argnames": "missing"}, ValueError, "missing"),
        ({"donate_argnums": 7}, ValueError, "donate_argnums"),
        ({"static_argnums": 0, "donate_argnums": 0}, ValueError, "cannot intersect"),
    ],
)
def test_bad_options_raise_at_once(options, error, message):
    with pytest.raises(error, match=message):
        xdnn.accelerate(layer, **options)


def test_bad_arguments_for_the_options():
    with pytest.raises(
        TypeError, match=r"argument scale holds \[1\], which is static but not hash"
    ):
        xdnn.accelerate(layer, static_argnums=2)(X, W, [1])
    with pytest.raises(ValueError, match=r"in_shardings has 1 entries.* the 2 positional"):
        xdnn.accelerate(layer, in_shardings=[None])(X, W)


def test_with_arrays_alone_the_stages_are_those_of_jax():
    ours, stock = xdnn.accelerate(layer), jax.jit(layer)
    types = jax.ShapeDtypeStruct(X.shape, X.dtype), W
    assert ours.eval_shape(*types) == stock.eval_shape(*types)
    traced = ours.trace(*types)
    compiled = traced.lower().compile()
    assert (type(traced), type(compiled)) == (jax.stages.Traced, jax.stages.Compiled)
    assert compiled.args_info == stock.lower(*types).args_info
    assert len(custom_calls(compiled)) == 1
    assert_same(compiled(X, W), layer(X, W))


def test_stages_with_static_leaves():
    def function(x, settings, *, mode):
        return x[: settings["rows"]] @ W * settings["rate"], mode

    ours = xdnn.accelerate(function, static_argnames="mode")
    shape, mode = ours.eval_shape(X, {"rows": 2, "rate": 1.0}, mode="a")
    assert (shape.shape, mode) == ((2, 3), "a")
    compiled = ours.lower(X, {"rows": 2, "rate": 1.0}, mode="a").compile()
    assert len(custom_calls(compiled)) == 1
    y, mode = compiled(X, {"rows": 2, "rate": 3.0})
    assert_same(y, X[:2] @ W * 3)
    assert mode == "a"
    with pytest.raises(TypeError, match=r"settings\['rows'\] is static.* 2, but it is now 1"):
        compiled(X, {"rows": 1, "rate": 3.0})
    with pytest.raises(TypeError, match="pytree structure that was lowered for"):
        compiled(X, {"rows": 2})


def test_a_call_after_compiling_does_not_compile_again(caplog):
    ours = xdnn.accelerate(lambda pair: pair[0] @ pair[1])
    ours.lower((X, W)).compile()
    expected = X @ W
    with jax.log_compiles():
        assert_same(ours((X, W)), expected)
    assert "XLA compilation" not in caplog.text


def test_the_stages_leave_the_compiled_programs_alone(caplog):
    ours = xdnn.accelerate(lambda pair: pair[0] @ pair[1])
    expected = ours((X, W))
    ours.eval_shape((jax.typeof(X), W))
    with jax.log_compiles():
        assert_same(ours((X, W)), expected)
    assert "XLA compilation" not in caplog.text


def test_export_refuses_what_it_could_not_call():
    with pytest.raises(TypeError, match=r"export jax\.jit\(accelerate\(fn\)\) instead"):
        jax.export.export(xdnn.accelerate(jax.tree_util.Partial(layer, X)))(W)


def test_export_takes_it_as_it_takes_jit():
    with xdnn.use_backend("auto"):
        exported = jax.export.export(xdnn.accelerate(layer))(X, W)
    assert exported.fun_name == "layer"
    assert_same(exported.call(X, W), layer(X, W))


def test_jit_around_it_has_its_own_methods():
    lowered = jax.jit(xdnn.accelerate(lambda x: jnp.sin(x @ x)), donate_argnums=0).lower(X)
    assert lowered.args_info[0][0].donated
