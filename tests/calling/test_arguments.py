"""Which arguments of an accelerated function are traced, and which are static."""

import dataclasses
import enum
import warnings

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import jax_xpu_dnn as xdnn
from jax_xpu_dnn.transform.calling import contents
from tests.transform.checks import assert_same, conv, random

X, W = random((2, 5, 5, 3), (3, 3, 3, 3))


def test_what_is_not_an_array_is_static():
    def layer(x, options, *, activation, flip):
        y = activation(conv(x, options["w"], options["stride"]))
        return {"y": -y if flip else y, "label": options["label"], "size": y.size}

    options = {"w": np.asarray(W), "stride": 2, "label": "stem"}
    result = xdnn.accelerate(layer)(X, options, activation=jnp.sin, flip=True)
    assert (result["label"], result["size"], type(result["size"])) == ("stem", 54, int)
    assert_same(result["y"], -jnp.sin(conv(X, W, 2)))


def compilations(caplog, name):
    return sum(f"Compiling jit({name})" in message for message in caplog.messages)


def test_each_signature_is_traced_once():
    traced = []

    def scaled(x, factor):
        traced.append(type(factor) if isinstance(factor, bool) else factor.dtype)
        return x * factor

    for _ in range(2):
        for factor in (1, 2, 1.0, -0.0, True, False):
            assert_same(xdnn.accelerate(scaled)(X, factor), X * factor)
        with xdnn.use_backend("xla"):
            xdnn.accelerate(scaled)(X, 2)
    assert traced == [np.int32, np.float32, bool, bool, np.int32]


@pytest.mark.parametrize(
    "other", [(X, X), [X], [X, None], [X, [X]], {0: X, 1: X}, [X, "text"], None]
)
def test_another_structure_is_never_taken_for_the_first(other):
    for trees in ([X, X], other), (other, [X, X]):
        ours = xdnn.accelerate(lambda tree: str(jax.tree.structure(tree)))
        assert [*map(ours, trees * 2)] == [str(jax.tree.structure(tree)) for tree in trees * 2]


def test_static_numbers_that_are_equal_stay_apart():
    show = xdnn.accelerate(repr, static_argnums=0)
    values = (1, 1.0, True, 0.0, -0.0)
    assert [*map(show, values)] == [*map(repr, values)]


def test_a_train_state_and_a_learning_rate_compile_once(caplog):
    model = nn.Dense(2)
    params = model.init(jax.random.key(0), X)

    def train_step(state, x, rate):
        gradients = jax.grad(lambda p: jnp.sin(state.apply_fn(p, x)).sum())(state.params)
        return state.apply_gradients(grads=jax.tree.map(lambda g: rate * g, gradients))

    def train(step):
        state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.sgd(1.0))
        for index in range(12):
            state = step(state, X, 0.01 / (1 + index))
        return state.step, state.params

    expected = train(jax.jit(train_step))
    with jax.log_compiles():
        assert_same(train(xdnn.accelerate(train_step)), expected)
    assert compilations(caplog, "train_step") == 1


@pytest.mark.parametrize(
    "use",
    [
        lambda x, n: x.reshape(n, -1),
        lambda x, n: x[:n],
        lambda x, n: x if n > 2 else -x,
        lambda x, n: sum(x * i for i in range(n)),
        lambda x, n: x * {2: 5, 3: 7}[n],
        lambda x, n: x * {"n2": 5, "n3": 7}[f"n{n}"],
        lambda x, n: x * n.bit_length() * np.sqrt(n),
        lambda x, n: jnp.tile(x, n),
        lambda x, n: xdnn.convolution(x[None, :, None], jnp.ones((1, 1, 1)), stride=n),
        lambda x, n: jax.grad(lambda x: jax.lax.fori_loop(0, n, lambda _, v: v * v, x).sum())(x),
        lambda x, n: xdnn.accelerate(lambda x, n: x[:n])(x, n),
    ],
)
def test_a_number_whose_value_is_needed_is_static_and_the_others_are_not(use, caplog):
    def function(x, settings):
        return use(x, settings["n"]) * settings["rate"]

    x, ours = jnp.arange(6.0), xdnn.accelerate(function)
    with jax.log_compiles():
        for n, rate in (2, 0.5), (2, 0.25), (3, 0.125), (2, 2.0):
            assert_same(ours(x, {"n": n, "rate": rate}), use(x, n) * rate)
    assert compilations(caplog, "function") == 2


def test_a_number_may_be_needed_only_on_a_later_call():
    ours = xdnn.accelerate(lambda x, cut, n: x[:n] if cut else x * n)
    x = jnp.arange(4.0)
    assert_same([ours(x, False, 2), ours(x, True, 2), ours(x, False, 3)], [x * 2, x[:2], x * 3])


def test_a_number_that_one_mode_needs_is_traced_in_the_others(caplog):
    def function(x, n, debug):
        return x[:n] if debug else x * n

    ours = xdnn.accelerate(function)
    ours(X, 1, True)
    expected = [X * n for n in range(3)]
    with jax.log_compiles():
        assert_same([ours(X, n, False) for n in range(3)], expected)
    assert compilations(caplog, "function") == 1


def test_a_number_that_ends_in_a_static_field_is_static():
    def create(w, rate):
        return TrainState.create(apply_fn=None, params={"w": w}, tx=optax.sgd(rate))

    state = xdnn.accelerate(create)(W, 0.5)
    assert_same(state.apply_gradients(grads={"w": W}).params["w"], W / 2)
    with pytest.raises(TypeError, match="returned a traced array inside a static field"):
        xdnn.accelerate(create)(W, jnp.float32(0.5))


def test_a_static_field_may_hold_a_value_of_an_outer_trace():
    def outer(scale):
        return xdnn.accelerate(lambda: jax.tree_util.Partial(lambda x: x * scale))()(X)

    assert_same(jax.jit(outer)(2.0), X * 2)


def test_a_number_that_a_callback_closes_over_is_static():
    def function(x, scale):
        return jax.pure_callback(lambda x: np.asarray(x) * scale, jax.typeof(x), x)

    assert_same([xdnn.accelerate(function)(X, scale) for scale in (2.0, 4.0)], [X * 2, X * 4])


def test_a_call_with_an_array_does_not_decide_for_one_with_a_number():
    ours = xdnn.accelerate(lambda x, n: x[:n] if x.ndim > 1 else x * n)
    assert_same([ours(X[0, 0, 0], jnp.asarray(1)), ours(X, 1)], [X[0, 0, 0], X[:1]])


def test_many_needed_numbers_take_few_traces(caplog):
    traces = []

    def function(table, rate):
        traces.append(None)
        return np.array(table).sum() * jnp.asarray(rate)

    ours = xdnn.accelerate(function)
    with jax.log_compiles():
        assert [ours([1.0] * 500, rate) for rate in (1.0, 2.0)] == [500, 1000]
    assert len(traces) < 40
    assert compilations(caplog, "function") == 1


def test_an_int_too_large_for_jax_is_static():
    ours = xdnn.accelerate(lambda x, n: x * (n % 7))
    for n in 3, 2**40, 2**70:
        assert_same(ours(X, n), X * (n % 7))


def test_an_error_of_the_function_reaches_the_caller_as_it_is():
    def function(x, n):
        raise KeyError(n)

    with pytest.raises(KeyError, match=r"^3") as caught:
        xdnn.accelerate(function)(X, 3)
    assert caught.value.__context__ is None
    with pytest.raises(
        jax.errors.TracerBoolConversionError, match=r"<lambda> at [^\n]*argument flag"
    ):
        xdnn.accelerate(lambda x, flag: x if flag else -x)(X, jnp.ones(()))


def test_booleans_enums_and_the_numbers_of_equinox_modules_stay_static():
    class Layer(eqx.Module):
        rate: float

    def kinds(layers, flag, level, number):
        return [isinstance(x, jax.Array) for x in (layers[0].rate, layers[1], flag, level, number)]

    level = enum.IntEnum("Level", "low").low
    assert xdnn.accelerate(kinds)([Layer(0.5), 0.5], True, level, 1) == [0, 1, 0, 0, 1]


@pytest.mark.parametrize(
    ("argument", "name"),
    [
        (lambda n: {"n": n}, r"argument settings\['n'\] is static"),
        (lambda n: {"n": 1, "label": str(n)}, r"argument settings\['label'\] is static"),
        (lambda n: {"n": 1, "model": Plain(np.float32(n))}, r"settings\['model'\] is static"),
        (lambda n: {"n": 1, f"key{n}": X}, "structure of the argument settings"),
    ],
)
def test_a_static_value_that_keeps_changing_warns_once(argument, name):
    ours = xdnn.accelerate(lambda x, settings: x[: settings["n"]])
    with pytest.warns(UserWarning, match=name) as caught:
        for n in range(20):
            ours.eval_shape(X, argument(n))
    assert [warning.filename for warning in caught] == [__file__]


def test_a_few_static_values_do_not_warn():
    ours = xdnn.accelerate(lambda x, n, train, rate: x[:n] * train * rate)
    with warnings.catch_warnings(action="error"):
        for step in range(40):
            ours.eval_shape(X, step % 5, step % 2 == 0, step / 10)


class Plain:
    def __init__(self, w):
        self.layers = [{"w": w}]

    def predict(self, x):
        return conv(x, self.layers[0]["w"])

    __call__ = predict


@pytest.mark.parametrize(
    "as_argument", [lambda model: model, lambda model: model.predict], ids=["object", "method"]
)
def test_the_arrays_of_a_plain_object_are_never_stale(as_argument):
    traces = []

    def function(model, x):
        traces.append(None)
        return model(x)

    model, ours = Plain(W), xdnn.accelerate(function)
    in_numpy = np.array(W)
    for w, factor in (W, 1), (W, 1), (-W, 1), (in_numpy, 1), (in_numpy, 1), (in_numpy, 2):
        model.layers[0]["w"] = w
        in_numpy *= factor
        assert_same(ours(as_argument(model), X), conv(X, w))
    assert len(traces) == 4


def test_an_object_without_arrays_is_static():
    @dataclasses.dataclass(frozen=True)
    class Settings:
        stride: int

    traces = []
    ours = xdnn.accelerate(lambda x, settings: traces.append(None) or conv(x, W, settings.stride))
    for stride in 1, 2, 1:
        assert_same(ours(X, Settings(stride)), conv(X, W, stride))
    assert len(traces) == 2


class Tensor:
    """Like PyTorch's: hashable by identity, with values that Python's objects do not show."""

    def __dlpack__(self): ...


def test_arrays_whose_changes_cannot_be_seen_are_refused(monkeypatch):
    ours = xdnn.accelerate(lambda x, model: x)
    for model in Tensor(), Plain(Tensor()):
        with pytest.raises(
            TypeError, match=r"argument model is or holds an array of the type \S*Tensor"
        ):
            ours(X, model)
    monkeypatch.setattr(contents, "MAX_NUMPY_BYTES", 1 << 20)
    large = Plain(np.zeros(1 << 18))
    with pytest.raises(TypeError, match=r"over 1 MB of NumPy arrays.*static_argnames"):
        ours(X, large)
    assert_same(xdnn.accelerate(lambda x, model: x, static_argnames="model")(X, large), X)


def test_an_update_of_a_plain_object_is_refused():
    def step(model):
        model.layers[0]["w"] = jnp.sin(model.layers[0]["w"])

    with pytest.raises(TypeError, match="fn stored a traced array in its argument model"):
        xdnn.accelerate(step)(Plain(W))


@dataclasses.dataclass
class Unregistered:
    value: object


@pytest.mark.parametrize(
    "hide", [Unregistered, lambda x: Unregistered({"a": [x]}), lambda x: lambda: x]
)
def test_a_traced_array_in_a_result_that_is_no_pytree_is_refused(hide):
    with pytest.raises(
        TypeError, match=r"returned a traced array inside a \S+, which is not a valid"
    ):
        xdnn.accelerate(lambda x: (x, hide(x + 1)))(X)


def test_a_result_without_arrays_may_be_any_object():
    assert xdnn.accelerate(lambda x: Unregistered(x.shape))(X) == Unregistered(X.shape)


def test_repeated_gradients_do_not_compile(caplog):
    loss = xdnn.accelerate(lambda w: jax.nn.relu(conv(X, w)).sum())
    jax.grad(loss)(W)
    with jax.log_compiles():
        jax.grad(loss)(W)
        assert "Compiling" not in caplog.text
        loss(W)
        assert "Compiling" in caplog.text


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


def test_an_equinox_model_is_traced_not_baked_in():
    first, second = (eqx.nn.MLP(3, 2, 4, 1, key=jax.random.key(seed)) for seed in range(2))
    x = X[0, 0, 0]
    for model in first, second:
        assert_same(xdnn.accelerate(model)(x), eqx.filter_jit(model)(x))
    gradient = eqx.filter_grad(lambda model: model(x).sum())
    assert_same(xdnn.accelerate(gradient)(first), eqx.filter_jit(gradient)(first))
