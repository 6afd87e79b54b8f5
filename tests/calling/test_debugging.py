"""JAX's debugging tools give what they give under `jax.jit`."""

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import checkify
from jax.extend import source_info_util

import jax_xpu_dnn as xdnn
from tests.transform.checks import assert_same, conv

pytestmark = pytest.mark.usefixtures("native")

ONES = jnp.ones((2, 2))
IMAGE, KERNEL = jnp.ones((1, 4, 4, 2)), jnp.ones((3, 3, 2, 2))


def log_of_product(x, w):
    return jnp.log(x @ w)


def test_debug_nans_names_the_line_of_the_function():
    ours = xdnn.accelerate(log_of_product)
    with jax.debug_nans(True):
        assert_same(ours(ONES, ONES), jnp.log(2 * ONES))
        for _ in range(2):
            with pytest.raises(FloatingPointError, match=r"\(nan\) encountered in log") as caught:
                ours(ONES, -ONES)
            assert "log_of_product" in [entry.name for entry in caught.traceback]
        with pytest.raises(FloatingPointError, match="nan"):
            jax.value_and_grad(lambda w: ours(ONES, w).sum())(-ONES)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, xdnn.accelerate])
@pytest.mark.parametrize(
    ("option", "factor", "kind"), [(jax.debug_nans, -1, "nan"), (jax.debug_infs, 0, "inf")]
)
def test_our_operations_report_invalid_values(wrap, option, factor, kind):
    function = wrap(lambda x, w: xdnn.convolution(x, w, post_ops="log"))
    with option(True):
        assert jnp.isfinite(function(IMAGE, KERNEL)).all()
        for _ in range(2):
            with pytest.raises(FloatingPointError, match=rf"\({kind}\) encountered in convolution"):
                function(IMAGE, KERNEL * factor)


def test_rewritten_equations_keep_the_lines_of_the_function():
    def network(x, w):
        y = jnp.sin(jax.lax.conv(x, w, (1, 1), "SAME"))
        return jnp.sin(jax.lax.conv(y, w, (1, 1), "SAME"))

    with xdnn.use_backend("native"):
        jaxpr = xdnn.accelerate(network).trace(jnp.ones((1, 2, 3, 3)), jnp.ones((2, 2, 1, 1))).jaxpr
    sources = [source_info_util.summarize(eqn.source_info).split(":") for eqn in jaxpr.eqns]
    first = network.__code__.co_firstlineno
    assert {(x[0], int(x[1]) - first) for x in sources} == {(__file__, 1), (__file__, 2)}


def test_disable_jit_runs_the_function_itself():
    def function(x, n):
        return float(xdnn.matmul(x, x).sum()), n

    with jax.disable_jit():
        assert xdnn.accelerate(function)(ONES, 3) == (8.0, 3)


@pytest.mark.parametrize(
    ("function", "args", "errors"),
    [
        (log_of_product, (ONES, ONES), checkify.float_checks),
        (log_of_product, (ONES, -ONES), checkify.float_checks),
        (log_of_product, (ONES, -ONES), checkify.index_checks),
        (log_of_product, (ONES * jnp.inf, ONES * 0), checkify.nan_checks),
        (lambda x, w: (x @ w) / (x - 1), (ONES, ONES), checkify.div_checks),
        (lambda x, w: jnp.sqrt(conv(x, w)) > 0, (IMAGE, -KERNEL), checkify.float_checks),
        (lambda x, i: jnp.log(x[i] @ -x), (ONES, jnp.array([5])), checkify.all_checks),
    ],
)
def test_checkify_reports_the_first_error(function, args, errors):
    (ours, result), (stock, expected) = (
        checkify.checkify(wrap(function), errors)(*args) for wrap in (xdnn.accelerate, jax.jit)
    )
    assert ours.get() == stock.get()
    assert jnp.allclose(result, expected, equal_nan=True)
