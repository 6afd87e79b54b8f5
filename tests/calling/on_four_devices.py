"""Run by `test_shardings.py`, since the device count is fixed at start-up."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import jax_xpu_dnn as xdnn

MESH = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
WHOLE, ROWS, COLUMNS = (NamedSharding(MESH, jax.P(*x)) for x in ([], ["data"], [None, "data"]))
X = np.arange(16, dtype=np.float32).reshape(4, 4)


def assert_placed(array, sharding, expected):
    assert array.sharding.is_equivalent_to(sharding, array.ndim)
    np.testing.assert_array_equal(array, expected)


def test_entries_leave_out_the_declared_arguments():
    ours = xdnn.accelerate(
        lambda x, n, w: {"y": x @ w * n, "x": x},
        static_argnums=1,
        in_shardings=(ROWS, WHOLE),
        out_shardings={"y": COLUMNS, "x": None},
    )
    assert ours.lower(X, 2, X).compile().input_shardings[0] == (ROWS, WHOLE)
    assert_placed(ours(X, 2, X)["y"], COLUMNS, X @ X * 2)
    assert_placed(ours(X, 2, X)["x"], ROWS, X)


def test_static_leaves_among_the_arguments_and_results():
    class Model(eqx.Module):
        activation: object
        w: jax.Array
        v: jax.Array

    def step(model, x, *, train):
        return Model(model.activation, model.activation(x @ model.w), model.v), "done", x + train

    ours = xdnn.accelerate(
        step,
        in_shardings=(Model(None, COLUMNS, ROWS), ROWS),
        out_shardings=(Model(None, WHOLE, None), None, COLUMNS),
    )
    model, label, y = ours(Model(jnp.abs, X, X), X, train=True)
    assert (model.activation, label) == (jnp.abs, "done")
    assert_placed(model.w, WHOLE, X @ X)
    assert_placed(model.v, ROWS, X)
    assert_placed(y, COLUMNS, X + 1)


@pytest.fixture
def linear(nnx):
    class Linear(nnx.Module):
        def __init__(self):
            self.w, self.v = nnx.Param(X + 0), nnx.Param(X + 1)

    return Linear


@pytest.mark.parametrize("per_leaf", [False, True])
def test_nnx_updates_keep_the_shardings_of_their_arguments(per_leaf, linear):
    def step(model, x):
        model.w[...] = x @ model.v[...]
        return x

    model = linear()
    shardings = jax.tree.structure(model).unflatten([ROWS, COLUMNS]) if per_leaf else COLUMNS
    ours = xdnn.accelerate(
        step, in_shardings=(shardings, ROWS), out_shardings=WHOLE, donate_argnums=0
    )
    for _ in range(2):
        assert_placed(ours(model, X), WHOLE, X)
        assert_placed(model.w[...], COLUMNS, X @ (X + 1))
        assert_placed(model.v[...], ROWS if per_leaf else COLUMNS, X + 1)


@pytest.mark.parametrize("nnx_arguments", [0, 1])
def test_a_new_nnx_object_gets_its_shardings(nnx_arguments, linear, nnx):
    shardings = jax.tree.structure(linear()).unflatten([ROWS, COLUMNS])
    create = xdnn.accelerate(lambda *_: jax.tree.map(jnp.sin, linear()), out_shardings=shardings)
    model = create(*[nnx.Variable(0)] * nnx_arguments)
    assert_placed(model.v[...], ROWS, jnp.sin(X + 1))
    assert_placed(model.w[...], COLUMNS, jnp.sin(X))


def _large(x):
    """It has a temporary of 16 MB, which is enough for memory to be kept."""
    w = jnp.tile(jnp.asarray(X), (1, 1 << 18)) % 2
    return (x % 2 @ w) @ w.T


@pytest.mark.parametrize(
    "function",
    [
        _large,
        lambda x: _large(jax.lax.with_sharding_constraint(x, ROWS)),
        lambda x: jax.jit(_large, out_shardings=ROWS)(x),
        lambda x: jax.shard_map(_large, mesh=MESH, in_specs=jax.P(), out_specs=jax.P())(x),
    ],
    ids=["plain", "constraint", "jit", "shard_map"],
)
def test_a_large_program_runs_where_it_does_under_jit(function):
    ours, stock = xdnn.accelerate(function), jax.jit(function)
    devices = [None, *jax.devices()[1:3]] if function is _large else [None]
    for x in (jax.device_put(X, place) for place in (*devices, ROWS)):
        expected = stock(x)
        for result in ours(x), ours(x):
            assert result.committed == expected.committed
            assert_placed(result, expected.sharding, expected)


def test_enable_keeps_the_shardings_of_jit():
    with xdnn.enable():
        ours = jax.jit(lambda x, w: x @ w, in_shardings=(ROWS, WHOLE), out_shardings=COLUMNS)
    assert_placed(ours(X, X), COLUMNS, X @ X)
    assert "/jax_xpu_dnn_matmul_partitioned" in ours.lower(X, X).compile().as_text()


def test_a_profile_counts_the_work_of_all_devices_once():
    x, w = jax.device_put((X, X), (ROWS, WHOLE))
    (row,) = (row for row in xdnn.profile(jnp.matmul, runs=1)(x, w) if row.op == "matmul")
    assert (row.backend, row.calls, row.flops) == ("native", 4, 2 * 4**3)
