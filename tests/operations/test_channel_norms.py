"""`batch_norm` and `group_norm`: arguments, derivatives and transformations.

`tests/cpu/test_channel_kernels.py` has the sizes and values that try the kernels.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_xpu_dnn as xdnn
from tests import oracle
from tests.harness import BF16, F32, F64, Backend, assert_close, custom_calls, random, randoms
from tests.operations.test_norm_functions import TRANSFORMATIONS, in_float64

pytestmark = pytest.mark.blocks


def expected(x, scale=1, bias=0, residual=0, group_size=None, **options):
    """y, mean and variance of a batch norm, or with a `group_size` of a group norm."""
    geometry = {"group_size": group_size or 1, "example_axes": int(bool(group_size))}
    return oracle.channel_norm(x, scale, bias, residual, 0 * x, **geometry, **options)[0]


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_values_and_types(backend, dtype):
    x, residual, scale, bias = randoms((3, 5, 12), (3, 5, 12), (12,), (3, 1), dtype=dtype)

    def norms(x, residual):
        return (
            xdnn.batch_norm(x, scale, 2, residual=residual, post_ops="relu"),
            xdnn.group_norm(x, scale, bias, groups=4, epsilon=0.5, out_dtype="float32"),
            xdnn.group_norm(x[:, 0], groups=np.int64(1), post_ops=None),
        )

    wanted = (
        expected(x, scale, 2, residual, activation=["relu"]),
        expected(x, scale, bias, group_size=3, epsilon=0.5)[0],
        expected(x[:, 0], group_size=12)[0],
    )
    backend.check(norms, (x, residual), wanted)
    types = [y.dtype for y in jax.tree.leaves(jax.eval_shape(norms, x, residual))]
    assert types == [dtype, F32, F32, F32, dtype]


@pytest.mark.parametrize("shape", [(2, 9, 5), (2, 300, 520)], ids=str)
def test_any_post_ops(backend, shape):
    x, other = randoms(shape, (2, 1, shape[-1]))
    y = expected(x)[0]

    def norms(x, alpha):
        chains = (
            ["silu", xdnn.Binary("mul", other), "tanh"],
            xdnn.Eltwise("leaky_relu", alpha),
            xdnn.Eltwise("clip", beta=0.5),
            xdnn.Eltwise("clip", 1, 0),
        )
        return [xdnn.batch_norm(x, post_ops=chain)[0] for chain in chains]

    wanted = np.tanh(oracle.eltwise("silu", y) * other), np.maximum(y, y / 4), np.minimum(y, 0.5)
    backend.check(norms, (x, np.float32(0.25)), [*wanted, 0 * y])


def block(groups, post_ops, ours, x, residual, scale, bias):
    """A loss that uses all results of a norm."""
    options = {"residual": residual, "post_ops": post_ops}
    if ours and groups:
        y, statistics = xdnn.group_norm(x, scale, bias, groups=groups, **options), []
    elif ours:
        y, *statistics = xdnn.batch_norm(x, scale, bias, **options)
    else:
        v = x.reshape(len(x), -1, groups, x.shape[-1] // groups) if groups else x
        axes = (1, 3) if groups else tuple(range(x.ndim - 1))
        mean, variance = v.mean(axes, keepdims=True), v.var(axes, keepdims=True)
        y = ((v - mean) / jnp.sqrt(variance + 1e-5)).reshape(x.shape) * scale + bias + residual
        y = functools.reduce(lambda y, name: getattr(jax.nn, name)(y), post_ops, y)
        statistics = [] if groups else [mean, variance]
    return sum((jnp.sin(each) * jnp.arange(6)).sum() for each in [y, *statistics])


@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
def test_derivatives(native, transformation):
    args = randoms((3, 2, 4, 6), (3, 2, 4, 6), (6,), (6,))

    def transformed(is_ours, *args):
        def loss(*args):
            return block(0, ["relu"], is_ours, *args) + block(2, ["silu", "tanh"], is_ours, *args)

        return TRANSFORMATIONS[transformation](loss)(*args)

    wanted = in_float64(functools.partial(transformed, False), *args)
    native.check(functools.partial(transformed, True), args, wanted)


@pytest.mark.parametrize("mapped", range(4))
def test_gradient_of_vmap_over_each_input(backend, mapped):
    shapes = [(3, 4, 6), (3, 4, 6), (6,), (1,)]
    shapes[mapped] += (2,)
    args, axes = randoms(*shapes), [-1 if index == mapped else None for index in range(4)]

    def gradient(is_ours):
        each = jax.vmap(functools.partial(block, mapped % 2 * 3, ["relu"], is_ours), axes)
        return jax.grad(lambda *args: (each(*args) * jnp.arange(1, 3)).sum(), (0, 1, 2, 3))

    backend.check(gradient(True), args, in_float64(gradient(False), *args))


def test_empty_arrays(backend):
    def gradients(x, scale):
        y, pull_back, mean = jax.vjp(lambda *a: xdnn.batch_norm(*a)[:2], x, scale, has_aux=True)
        return mean, *pull_back(y), xdnn.group_norm(x, groups=2)

    x = np.zeros((3, 0, 4), F32)
    backend.check(gradients, (x, random((4,))), [np.full(4, np.nan), x, np.zeros(4), x])


@pytest.mark.parametrize("name", ["batch_norm", "group_norm"])
def test_training_runs_two_kernels_and_explain_lists_them(native, name):
    def loss(x, scale, residual):
        groups = {"groups": 4} if name == "group_norm" else {}
        results = getattr(xdnn, name)(x, scale, residual=residual, post_ops="silu", **groups)
        return jnp.sin(jax.tree.leaves(results)[0]).sum()

    args, gradient = randoms((2, 6, 16), (16,), (2, 6, 16)), jax.grad(loss, (0, 1, 2))
    assert len(custom_calls(native.compile(gradient, *args))) == 2
    shapes = ((2, 6, 16), (16,), (2, 6, 16))
    assert [(x.op, x.shapes, x.backend, x.steps) for x in xdnn.explain(gradient)(*args)] == [
        (name, shapes, native.name, ("add", "silu")),
        (f"{name}_backward", shapes, native.name, ("silu_gradient",)),
    ]


@pytest.mark.parametrize("post_op", ["relu", "silu"])
@pytest.mark.parametrize("before", [lambda x: x, jnp.tanh], ids=["direct", "after tanh"])
def test_the_backward_kernel_adds_the_gradient_of_a_connection_around_it(native, before, post_op):
    x, dy, other = randoms(*[(2, 37, 24)] * 3)

    def gradient(x, dy, other):
        pull_back = jax.vjp(lambda x: xdnn.group_norm(x, groups=4, post_ops=post_op), x)[1]
        return before(pull_back(dy)[0]) + other

    geometry = {"group_size": 6, "example_axes": 1, "activation": [post_op]}
    dx = oracle.channel_norm(x, 1, 0, 0, dy, **geometry)[1][0]
    native.check(xdnn.accelerate(gradient), (x, dy, other), before(dx) + other)
    assert xdnn.explain(gradient)(x, dy, other)[-1].steps[-1] == "add"


def test_float64_runs_in_xla_and_a_named_backend_refuses_it(x64):
    x = random((4, 8), F64)
    for actual, wanted in zip(xdnn.batch_norm(x), expected(x), strict=True):
        assert_close(actual, wanted)
    with pytest.raises(ValueError, match="cannot run batch_norm: its kernels have no float64"):
        Backend("native").compile(xdnn.batch_norm, x)


def test_an_export_with_a_symbolic_batch_is_portable():
    def norms(x):
        return xdnn.batch_norm(x, post_ops="relu")[0] + xdnn.group_norm(x, groups=2)

    x, shape = random((3, 5, 4)), jax.export.symbolic_shape("batch, 5, 4")
    exported = jax.export.export(jax.jit(norms))(jax.ShapeDtypeStruct(shape, F32))
    wanted = expected(x, activation=["relu"])[0] + expected(x, group_size=2)[0]
    assert_close(exported.call(x), wanted)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"x": np.ones((2, 4), np.int32)}, TypeError, "the type of x must be one of"),
        ({"x": np.ones(4)}, ValueError, r"x has shape \(4,\): it must be \[examples"),
        ({"x": np.ones((2, 0))}, ValueError, "each group must have a channel"),
        ({"groups": 3}, ValueError, "groups=3 must divide the 4 channels"),
        ({"groups": 0}, ValueError, "groups must be at least 1, not 0"),
        ({"groups": None}, TypeError, "groups must hold static integers"),
        ({"scale": np.ones(2)}, ValueError, r"scale has shape \(2,\).*channels\], \(2, 4\)"),
        ({"bias": np.ones((1, 2, 4))}, ValueError, r"bias has shape \(1, 2, 4\)"),
        ({"residual": np.ones(4)}, ValueError, r"residual has shape \(4,\)"),
        ({"epsilon": -1.0}, ValueError, "epsilon must be finite and at least 0"),
        ({"post_ops": xdnn.Eltwise("relu", 1.0)}, ValueError, "takes no alpha"),
        ({"out_dtype": jnp.int8}, TypeError, "out_dtype must be one of"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        xdnn.group_norm(**{"x": np.ones((2, 4)), "groups": 2} | options)
