"""The names of primitives, their parameters, and what becomes of a parameter that is new."""

import gc
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive, jaxprs_in_params, primitives

import jax_xpu_dnn as xdnn
from jax_xpu_dnn import compat
from jax_xpu_dnn.transform import nested, rewrite
from jax_xpu_dnn.transform.context import Context
from jax_xpu_dnn.transform.graph.graph import Graph, aval
from jax_xpu_dnn.transform.passes import contractions
from jax_xpu_dnn.transform.patterns import activations
from tests.transform.checks import (
    assert_same,
    check,
    check_values,
    conv_first,
    equations,
    fused_steps,
    has_stock_contraction,
    random,
)

A, B = random((6, 5), (5, 4))
X, W = random((2, 3, 6, 6), (3, 3, 3, 3))
PRODUCT = (((1,), (0,)), ((), ()))

needs_reduction_order = pytest.mark.skipif(
    "reduction_order" not in inspect.signature(lax.dot_general).parameters,
    reason="this version of JAX has no reduction_order",
)


def test_every_listed_name_is_that_of_a_primitive():
    listed = {*compat.equations._KNOWN_PARAMETERS, *compat.ELEMENTWISE, *compat.REDUCTIONS}
    listed |= {*compat.CALLS, *compat.CUSTOM_RULES, *compat.PER_AXIS_PARAMETERS}
    since_the_oldest = {"fma", "fmuladd", "log2", "one_minus_square"}
    existing = {each.name for each in gc.get_objects() if issubclass(type(each), Primitive)}
    missing = listed - since_the_oldest - existing
    assert not missing, f"JAX has renamed or removed {missing}, which the passes look for"


def in_closed_call(a, b):
    jaxpr = jax.make_jaxpr(lambda a, b: jnp.tanh(a @ b))(a, b)
    call = primitives.closed_call_p
    return call.bind(a, b, **call.get_bind_params({"call_jaxpr": jaxpr}))[0]


def test_a_closed_call_is_entered(native):
    assert not any(map(has_stock_contraction, check(in_closed_call, A, B)))


def test_the_gradient_of_a_checkpoint_in_a_loop_is_entered(native):
    """JAX itself puts the forward half of such a body into a closed call."""

    def loop(a, b):
        body = jax.checkpoint(lambda carry, _: (jnp.tanh(carry @ b) @ b.T, None))
        return lax.scan(body, a, length=2)[0]

    assert not any(map(has_stock_contraction, check(loop, A, B)))


def test_patterns_traced_under_a_mesh_serve_under_another(native):
    """JAX traces a pattern's derivative rule only when the pattern first matches."""
    activations._patterns.cache_clear()
    with jax.set_mesh(jax.make_mesh((1,), ("batch",))):
        assert fused_steps(lambda a, b: jnp.tanh(a @ b), A, B) == [["tanh"]]
    with jax.set_mesh(jax.make_mesh((1,), ("batch",), (jax.sharding.AxisType.Auto,))):
        assert fused_steps(lambda a, b: jax.nn.relu(a @ b), A, B) == [["relu"]]


def ordered_product(a, b, dot_general=lax.dot_general):
    return dot_general(a, b, PRODUCT, reduction_order="unordered") + 1


@needs_reduction_order
@pytest.mark.parametrize("dot_general", [lax.dot_general, xdnn.dot_general])
def test_a_product_with_a_reduction_order_is_left_to_lax(dot_general):
    def function(a, b):
        return ordered_product(a, b, dot_general)

    with xdnn.use_backend("auto"):
        assert_same(xdnn.accelerate(function)(A, B), jax.jit(ordered_product)(A, B))
        (record,) = xdnn.explain(function)(A, B)
    assert record.backend == "xla" and "reduction_order=unordered" in record.reason
    with xdnn.use_backend("native"), pytest.raises(ValueError, match=r"native.*reduction_order="):
        xdnn.accelerate(function)(A, B)


@needs_reduction_order
def test_a_sum_keeps_its_reduction_order_and_its_axes(native):
    def total(x, w):
        return lax.reduce_sum(conv_first(x, w), (1, 2), reduction_order="linear")

    (eqn,) = (e for e in equations(xdnn.accelerate(total), X, W) if "reduction_order" in e.params)
    assert (eqn.invars[0].aval.shape, eqn.params["axes"]) == (X.shape, (1, 2))


def test_a_product_that_converts_its_factor_is_not_fused(native):
    def scaled(a, b, scale):
        return lax.mul(a @ b, scale, out_dtype=np.float32)

    scale = np.full((6, 4), 3, np.int32)
    assert fused_steps(scaled, A, B, scale) == [[]]
    check_values(scaled, A, B, scale)


def network(x, w):
    """It has an operation for each pattern of each pass."""
    y = conv_first(x, w)
    y = (y - y.mean((0, 2, 3), keepdims=True)) * w[0, 0, 0, :, None, None]
    y = jax.nn.relu(conv_first(y, w) * 2 + 1)
    y = lax.reduce_window(y, -np.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")
    y = jnp.concatenate([y, jax.nn.gelu(conv_first(y, w))], 1).astype(jnp.bfloat16)
    y = jnp.pad(y, ((0, 0), (0, 0), (1, 1), (0, 0)))[:, :, 1:]
    return jnp.tanh(y @ w[0, 0].astype(y.dtype)).transpose(1, 0, 2, 3).astype(x.dtype).sum()


def test_every_parameter_that_this_version_sets_is_known():
    found = equations(jax.value_and_grad(network, (0, 1)), X, W) + equations(network, X, W)
    unknown = {e.primitive.name: u for e in found if (u := compat.unknown_parameters(e))}
    assert not unknown, "the passes leave these alone until `compat/equations.py` lists them"


def _with_option(graph, name, value):
    """As a later JAX may write it: each equation of one primitive has one more parameter."""
    eqns = [
        eqn.replace(params=eqn.params | {"novel": value(index)})
        if eqn.primitive.name == name
        else eqn
        for index, eqn in enumerate(graph.eqns)
    ]
    return Graph(graph.inputs, graph.constants, eqns, graph.outputs)


def _replaced(graph):
    return contractions.replace(graph, Context("cpu"))


def _with_the_option(graph):
    """For each value of the option, the shapes and parameters of the equation that has it."""
    return {
        eqn.params["novel"]: ([aval(x).shape for x in eqn.invars], eqn.params)
        for eqn in graph.eqns
        if "novel" in eqn.params
    }


@pytest.fixture(scope="module")
def training_step():
    return Graph.of(jax.make_jaxpr(jax.value_and_grad(network, (0, 1)))(X, W))


@pytest.mark.parametrize(
    "name",
    """conv_general_dilated dot_general reduce_sum reduce_window_max select_and_scatter_add add sub
    mul tanh integer_pow convert_element_type custom_jvp_call broadcast_in_dim transpose rev
    reshape concatenate pad slice""".split(),  # noqa: SIM905
)
def test_an_equation_with_an_unknown_parameter_reaches_lax_unchanged(
    training_step, name, monkeypatch
):
    graph = _with_option(training_step, name, lambda index: index)
    # Unlike "auto", this backend has every contraction replaced, however small.
    context = Context("cpu", backend="xla")
    expected = _with_the_option(graph)
    # That pass hands every parameter back to JAX, which knows this one no more than we do.
    passes = [each for each in rewrite.PASSES if each is not rewrite._rewrite_nested_programs]
    monkeypatch.setattr(rewrite, "PASSES", passes)
    assert expected and _with_the_option(rewrite.run_passes(graph, context)) == expected


@pytest.mark.parametrize("name", compat.CONTRACTIONS)
def test_an_unknown_parameter_is_a_reason_only_if_it_is_set(training_step, name, native):
    unset = _replaced(_with_option(training_step, name, lambda _: None))
    assert name not in {eqn.primitive.name for eqn in unset.eqns}
    with pytest.raises(ValueError, match="cannot run this operation: it has novel='on'"):
        _replaced(_with_option(training_step, name, lambda _: "on"))


def test_a_call_that_would_lose_an_unknown_parameter_is_kept():
    mesh = jax.make_mesh((1,), ("batch",), (jax.sharding.AxisType.Auto,))
    mapped = jax.shard_map(
        jax.jit(lambda a: a @ a.T), mesh=mesh, in_specs=jax.P(), out_specs=jax.P()
    )
    (shard_map,) = jax.make_jaxpr(mapped)(A).eqns
    (jit,) = next(jaxprs_in_params(shard_map.params)).eqns
    assert compat.is_plain_jit(jit) and not nested.why_not_entered(shard_map)
    jit, shard_map = (eqn.replace(params=eqn.params | {"novel": 1}) for eqn in (jit, shard_map))
    assert not compat.is_plain_jit(jit) and nested.why_not_entered(shard_map)
