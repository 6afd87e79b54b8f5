"""`freeze` takes any kind of model, keeps its own copy, and is called like a jitted function."""

import concurrent.futures
import copy
import gc
import pickle
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen

import jax_xpu_dnn as xdnn
from jax_xpu_dnn.freezing import cache
from tests.freezing.frozen_checks import assert_identical, check, primitives_in, stored_arrays
from tests.transform.checks import assert_same, random

pytestmark = pytest.mark.usefixtures("native")


def dense(weights, x):
    return jax.nn.relu(x @ weights["w"].T + weights["b"])


@pytest.fixture
def layer():
    w, b, x = random((40, 24), (40,), (5, 24))
    return {"w": w, "b": b}, x


class Block(linen.Module):
    @linen.compact
    def __call__(self, x, train=False):
        x = linen.BatchNorm(use_running_average=not train)(linen.Conv(8, (3, 3))(x))
        return linen.relu(x)


@pytest.fixture
def stateful(nnx):
    class Stateful(nnx.Module):
        def __init__(self):
            self.linear, self.norm = (
                nnx.Linear(6, 8, rngs=nnx.Rngs(0)),
                nnx.BatchNorm(8, rngs=nnx.Rngs(0)),
            )

        def __call__(self, x):
            return self.norm(self.linear(x))

    return Stateful()


def test_linen_variables_with_a_static_flag():
    (x,) = random((2, 6, 6, 3))
    types = jax.eval_shape(Block().init, jax.random.key(0), x)
    variables = jax.tree.map(lambda leaf: abs(random(leaf.shape)[0]) + 0.5, types)
    frozen = xdnn.freeze(Block().apply, variables)
    assert_same(frozen(x, train=False), jax.jit(Block().apply)(variables, x))
    assert [record.steps for record in xdnn.explain(frozen)(x)] == [("add", "relu")]


def test_an_nnx_model_is_copied_with_its_mode(stateful):
    model, (x,) = stateful, random((4, 6))
    training = xdnn.freeze(lambda model, x: model(x), model)
    model.eval()
    frozen, expected = xdnn.freeze(lambda model, x: model(x), model), model(x)
    model.linear.kernel[...] = jnp.zeros((6, 8))
    model.train()
    assert_same(frozen(x), expected)
    with pytest.raises(ValueError, match="fn changes its weights"):
        training(x)
    assert not model.norm.mean[...].any()


def call(model, x):
    return model(x)


@pytest.mark.parametrize("name", ["jit", "remat"])
def test_an_nnx_transformation_may_write_the_same_weights_back(name, stateful, nnx):
    transform = getattr(nnx, name)
    model, (x,) = stateful, random((4, 6))
    with pytest.raises(ValueError, match="fn changes its weights"):
        xdnn.freeze(transform(call), model)(x)
    model.eval()
    assert_same(xdnn.freeze(transform(call), model)(x), model(x))


@pytest.mark.slow
def test_stacked_nnx_layers_under_checkpoints(
    nnx,
):
    def fn(layers, x):
        return nnx.scan(nnx.remat(call), in_axes=(0, nnx.Carry), out_axes=nnx.Carry)(layers, x)

    layers, (kernel, bias, x) = nnx.Linear(6, 6, rngs=nnx.Rngs(0)), random((2, 6, 6), (2, 6), (6,))
    layers.kernel, layers.bias = nnx.Param(kernel), nnx.Param(bias)
    assert_same(xdnn.freeze(fn, layers)(x), (x @ kernel[0] + bias[0]) @ kernel[1] + bias[1])


@pytest.mark.slow
def test_a_model_may_draw_a_random_key_only_if_it_does_not_use_it(
    nnx,
):
    (x,) = random((2, 3, 6))
    recurrent = nnx.RNN(nnx.SimpleCell(6, 8, rngs=nnx.Rngs(0)))
    assert_same(xdnn.freeze(call, recurrent)(x), recurrent(x))
    with pytest.raises(ValueError, match="fn changes its weights"):
        xdnn.freeze(call, nnx.Dropout(0.5, rngs=nnx.Rngs(0)))(x)


@pytest.mark.slow
def test_an_equinox_model():
    model, (x,) = eqx.nn.MLP(6, 3, 16, 1, key=jax.random.key(0)), random((4, 6))
    frozen = xdnn.freeze(lambda model, x: jax.vmap(model)(x), model)
    assert_same(frozen(x), jax.jit(jax.vmap(model))(x))


def test_a_function_that_stores_into_its_weights_is_refused(layer):
    def counting(weights, x):
        weights["b"] = weights["b"] + 1
        return dense(weights, x)

    with pytest.raises(ValueError, match="fn changes its weights"):
        xdnn.freeze(counting, layer[0])(layer[1])


def test_the_callers_arrays_may_change_or_go(layer):
    weights, x = layer
    expected = dense(weights, x)
    given = {"w": np.array(weights["w"]), "b": weights["b"] + 0}
    frozen = xdnn.freeze(dense, given)
    assert_identical(given, weights)
    given["w"][...] = 0
    jax.jit(lambda b: b * 0, donate_argnums=0)(given["b"]).block_until_ready()
    assert given["b"].is_deleted()
    assert_same(frozen(x), expected)


def test_a_weight_that_is_returned_may_be_donated(layer):
    frozen = xdnn.freeze(lambda weights: weights["b"], layer[0])
    jax.jit(lambda b: b * 0, donate_argnums=0)(frozen()).block_until_ready()
    assert_identical(frozen(), layer[0]["b"])


def test_casts_and_moves_run_once_and_all_shapes_share_them(layer):
    def fn(weights, x):
        w = jax.nn.softplus(weights["w"]).astype(jnp.bfloat16)[::-1].T
        return jnp.dot(x, w, preferred_element_type=np.float32)

    # For very few rows, a processor without instructions for bf16 reads such weights unpacked.
    weights, (x,) = layer[0], random((30, 24), dtype=jnp.bfloat16)
    frozen = check(fn, weights, x)
    assert primitives_in(frozen, x) == {"jit", "jax_xpu_dnn_matmul"}
    (one,), (other,) = (stored_arrays(frozen, x[:rows]) for rows in (30, 20))
    assert one is other
    assert_same(frozen(x[:20]), fn(weights, x[:20]))


@pytest.mark.cpu_kernels("only they take packed weights")
def test_both_halves_of_a_gate_are_packed_once_for_all_shapes():
    def fn(weights, x):
        return jax.nn.glu(x @ weights[0] + weights[1])

    *weights, few, many = random((48, 80), (80,), (2, 48), (900, 48))
    frozen = check(fn, weights, few)
    assert_same(frozen(many), fn(weights, many), 2e-5)
    assert ("add", "sigmoid", "mul") in [record.steps for record in xdnn.explain(frozen)(many)]
    first, second = (
        {id(array) for array in stored_arrays(frozen, x) if array.dtype == np.uint32}
        for x in (few, many)
    )
    assert len(first) == 2 and first == second


def test_broadcasts_and_masks_are_not_stored():
    def fn(b, x):
        return jnp.where(jnp.tri(64, dtype=bool), x, jnp.broadcast_to(2 * b, x.shape) + 1)

    b, x = random((64,), (64, 64))
    assert [array.shape for array in stored_arrays(check(fn, b, x), x)] == [(64,)]


def test_equal_expressions_under_other_settings_are_not_shared():
    def fn(key):
        with jax.threefry_partitionable(False):
            first = jax.random.bits(key, (4,))
        return first, jax.random.bits(key, (4,))

    key = jax.random.key(0)
    assert_identical(xdnn.freeze(fn, key)(), jax.jit(fn)(key))


def test_under_jit_vmap_and_grad(layer):
    weights, x = layer
    frozen, xs = xdnn.freeze(dense, weights), jnp.stack([x, 2 * x], 1)
    assert_same(jax.jit(frozen)(x), dense(weights, x))  # The first call is a traced one.
    assert_same(jax.vmap(frozen, 1)(xs), jax.vmap(dense, (None, 1))(weights, xs))
    expected = jax.jit(jax.grad(lambda x: dense(weights, x).sum()))(x)
    assert_same(jax.jit(jax.grad(lambda x: frozen(x).sum()))(x), expected)


def test_numbers_are_traced_unless_their_value_is_needed(layer):
    traces = []

    def fn(weights, x, gain, count):
        traces.append(count)
        return {"y": gain * dense(weights, x)[:count], "name": "first"}

    frozen = xdnn.freeze(fn, layer[0])
    frozen(layer[1], 1.0, 2)
    before = len(traces)
    result = frozen(layer[1], 3.0, 2)
    assert len(traces) == before and result["name"] == "first"
    assert_same(result["y"], 3 * dense(*layer)[:2])


def test_state_in_other_arguments_is_updated_and_donated(
    nnx,
):
    def step(w, counter, cache):
        counter[...] += 1
        return cache + w

    w, cache = random((4,), (4,))
    counter, expected = nnx.Variable(jnp.zeros(())), cache + w
    assert_same(xdnn.freeze(step, w, donate_argnums=1)(counter, cache), expected)
    assert counter[...] == 1 and cache.is_deleted()


def test_each_backend_gets_its_own_program(layer):
    frozen = check(dense, *layer)
    with xdnn.use_backend("xla"):
        assert [record.backend for record in xdnn.explain(frozen)(layer[1])] == ["xla"]
    with jax.disable_jit():
        assert_same(frozen(layer[1]), dense(*layer))


def test_threads_may_make_the_first_call_together(layer):
    frozen = xdnn.freeze(dense, layer[0])
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for result in pool.map(frozen, [layer[1]] * 4):
            assert_same(result, dense(*layer))


def test_the_weights_go_with_the_function(layer):
    frozen = check(lambda weights, x: x @ (2 * weights["w"].T), *layer)
    arrays = [*frozen._model.arrays, *next(iter(frozen._servers.values())).server.prepared]
    references = list(map(weakref.ref, arrays))
    del frozen, arrays
    gc.collect(), gc.collect()
    assert not any(reference() is not None for reference in references)


def test_it_may_be_copied_but_not_pickled(layer):
    frozen = xdnn.freeze(dense, layer[0])
    assert copy.deepcopy({"model": frozen}) == {"model": frozen}
    with pytest.raises(TypeError, match="use its save method"):
        pickle.dumps(frozen)


def test_the_oldest_program_makes_room(layer, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_KEPT", 1)
    frozen = xdnn.freeze(lambda weights, x: x + weights["b"][0], layer[0])
    for rows in 1, 2, 1:
        assert_same(frozen(layer[1][:rows]), layer[1][:rows] + layer[0]["b"][0])
    assert len(frozen._servers) == len(frozen._shortcuts) == 1


def test_bad_arguments(layer):
    class Holder:
        array = None

    holder = Holder()
    holder.array = np.ones(3)
    with pytest.raises(TypeError, match="fn must be callable"):
        xdnn.freeze(layer[0], dense)
    with pytest.raises(TypeError, match="Holder, whose values freeze cannot copy"):
        xdnn.freeze(dense, holder)
    with pytest.raises(TypeError, match="weights holds a traced array"):
        jax.eval_shape(lambda weights: xdnn.freeze(dense, weights)(layer[1]), layer[0])
    with pytest.raises(TypeError, match="closes over a traced array"):
        jax.eval_shape(lambda x: xdnn.freeze(lambda w: dense(w, x), layer[0])(), layer[1])
