"""The layers against Flax's own: parameters, initial values, results and gradients."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, serialization

import jax_xpu_dnn as xdnn

RANDOM_BIAS = {"bias_init": nn.initializers.normal(1.0)}
MASK = np.tril(np.ones((3, 3), np.float32))[:, :, None, None] * np.ones((4, 6), np.float32)
BF16 = {"dtype": jnp.bfloat16}

# The linen class, the input's shape, and the constructor's arguments. All have 6 output features.
CASES = {
    "same": ("Conv", (2, 7, 6, 4), {"kernel_size": (3, 2), "strides": 2}),
    "groups": ("Conv", (9, 4), {"kernel_size": 3, "feature_group_count": 2, "padding": 2}),
    "circular": ("Conv", (2, 3, 5, 4), {"kernel_size": 4, "padding": "CIRCULAR"}),
    "reflect": ("Conv", (1, 5, 5, 4), {"kernel_size": (3, 3), "padding": "REFLECT", "mask": MASK}),
    "causal": ("Conv", (2, 9, 4), {"kernel_size": 3, "padding": "CAUSAL", "kernel_dilation": 2}),
    "holes": (
        "Conv",
        (2, 2, 5, 4),
        {"kernel_size": 3, "strides": 2, "input_dilation": 3, "padding": [(2, 1)]},
    ),
    "bf16": ("Conv", (2, 3, 4, 3, 4), {"kernel_size": (2, 2, 2), "use_bias": False, **BF16}),
    "up": ("ConvTranspose", (2, 4, 3, 4), {"kernel_size": (3, 3), "strides": 2, "mask": MASK}),
    "up_transposed": (
        "ConvTranspose",
        (4, 3, 4),
        {"kernel_size": (4, 3), "strides": (2, 2), "transpose_kernel": True},
    ),
    "up_valid": (
        "ConvTranspose",
        (2, 3, 5, 4),
        {"kernel_size": 2, "strides": 3, "padding": "VALID", "param_dtype": jnp.bfloat16},
    ),
    "up_circular": (
        "ConvTranspose",
        (2, 3, 4, 4),
        {"kernel_size": (3, 4), "strides": 2, "padding": "CIRCULAR", "kernel_dilation": (1, 2)},
    ),
    "up_wide_result": (
        "ConvTranspose",
        (2, 5, 4),
        {"kernel_size": 3, "padding": 1, "preferred_element_type": jnp.float32, **BF16},
    ),
    "dense": ("Dense", (2, 3, 4), {}),
    "dense_vector": ("Dense", (4,), {"param_dtype": jnp.bfloat16, **BF16}),
}


@pytest.fixture(autouse=True)
def native_backend():
    with xdnn.use_backend("native"):
        yield


def random(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def numpy_init(key, shape, dtype):
    """An initializer that costs no compilation."""
    return jnp.asarray(random(shape, len(shape)), dtype)


CHEAP = {"kernel_init": numpy_init, "bias_init": numpy_init}


def assert_close(actual, expected, tolerance=1e-5):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (e.shape, e.dtype)
        a, e = np.asarray(a, np.float64), np.asarray(e, np.float64)
        np.testing.assert_allclose(a, e, atol=tolerance * np.abs(e).max(), rtol=0)


def tolerance_of(options):
    return 3e-2 if jnp.bfloat16 in (options.get("dtype"), options.get("param_dtype")) else 1e-5


def custom_calls(function, *args):
    return jax.jit(function).lower(*args).as_text().count("custom_call @jax_xpu_dnn_")


def nnx_layer(library, name, *args, **options):
    return getattr(library, {"Dense": "Linear"}.get(name, name))(*args, rngs=nnx.Rngs(0), **options)


@pytest.mark.parametrize("case", CASES)
def test_linen_results_and_gradients(case):
    name, shape, options = CASES[case]
    stock, ours = (getattr(library, name)(6, **CHEAP, **options) for library in (nn, xdnn.linen))
    x = random(shape)
    variables = jax.jit(stock.init)(jax.random.key(0), x)

    def run(layer):
        y, pullback = jax.vjp(layer.apply, variables, x)
        return y, pullback(jnp.asarray(random(y.shape, 1), y.dtype))

    if "preferred_element_type" in options:  # lax cannot differentiate mixed types.
        assert_close(*jax.jit(lambda: (ours.apply(variables, x), stock.apply(variables, x)))())
    else:
        assert_close(*jax.jit(lambda: (run(ours), run(stock)))(), tolerance_of(options))


@pytest.mark.parametrize("case", CASES)
def test_nnx_results_with_fused_post_ops(case):
    name, shape, options = CASES[case]
    stock, ours = (nnx_layer(lib, name, 4, 6, **CHEAP, **options) for lib in (nnx, xdnn.nnx))
    x = random(shape)
    residual = random((*jax.eval_shape(lambda: stock(x)).shape[:-1], 1), 2)

    def fused(x):
        return ours(x, post_ops=[xdnn.Sum(residual), "relu"])

    def both(x):
        y = stock(x)
        return fused(x), jax.nn.relu(y + residual).astype(y.dtype)

    assert_close(*jax.jit(both)(x), tolerance_of(options))
    program = jax.jit(fused).lower(x).as_text()
    assert program.count("custom_call @jax_xpu_dnn_") == 1
    assert f'steps = "{"add," * ours.use_bias}sum,relu"' in program


def test_a_linen_model_has_flax_paths_and_initial_values():
    class Model(nn.Module):
        library: object

        @nn.compact
        def __call__(self, x):
            x = self.library.Conv(3, 2, **RANDOM_BIAS)(x)
            x = self.library.ConvTranspose(2, 3, transpose_kernel=True, **RANDOM_BIAS)(x)
            return self.library.Dense(2, **RANDOM_BIAS)(x)

    key, x = jax.random.key(3, impl="rbg"), random((1, 4, 2))
    stock, ours = jax.jit(lambda: [Model(lib).init(key, x) for lib in (nn, xdnn.linen)])()
    assert_close(ours, stock, 0)
    assert_close(serialization.from_bytes(ours, serialization.to_bytes(stock)), stock, 0)


@pytest.mark.parametrize("name", ["Conv", "ConvTranspose", "Dense"])
def test_nnx_state_and_initial_values(name):
    sizes = (4, 6) if name == "Dense" else (4, 6, 1)
    stock, ours = (nnx_layer(lib, name, *sizes, **RANDOM_BIAS) for lib in (nnx, xdnn.nnx))
    assert_close(nnx.state(ours), nnx.state(stock), 0)
    assert nnx.graphdef(ours) == nnx.graphdef(nnx_layer(xdnn.nnx, name, *sizes, **RANDOM_BIAS))


def test_nnx_gradients_reach_the_parameters():
    x = random((2, 5, 4))
    stock, ours = (nnx_layer(lib, "Conv", 4, 6, 3, **CHEAP) for lib in (nnx, xdnn.nnx))
    expected = nnx.jit(nnx.grad(lambda layer: jnp.tanh(layer(x) / 4).sum()))(stock)
    post_ops = [xdnn.Binary("div", 4.0), "tanh"]
    assert_close(nnx.jit(nnx.grad(lambda layer: layer(x, post_ops=post_ops).sum()))(ours), expected)


@pytest.mark.parametrize("transpose_kernel", [False, True])
def test_circular_transposed_padding(transpose_kernel):
    """Kernels shorter than the stride, and longer than the whole result."""
    x = random((1, 2, 1))
    options = {"padding": "CIRCULAR", "transpose_kernel": transpose_kernel, **CHEAP}
    layers = [
        [lib.ConvTranspose(2, kernel, stride, **options) for lib in (xdnn.linen, nn)]
        for kernel, stride in [(1, 1), (2, 1), (2, 3), (3, 3), (4, 3), (5, 2), (6, 1), (9, 2)]
    ]
    key = jax.random.key(0)
    run = jax.jit(lambda: [[m.init_with_output(key, x)[0] for m in pair] for pair in layers])
    for ours, stock in run():
        assert_close(ours, stock)


@pytest.mark.parametrize("transpose_kernel", [False, True])
def test_transposed_groups_are_separate_layers(transpose_kernel):
    options = {"kernel_size": 3, "strides": 2, "transpose_kernel": transpose_kernel}
    grouped = {"feature_group_count": 2, **options, **CHEAP}
    x, ours = random((2, 5, 4)), nnx_layer(xdnn.nnx, "ConvTranspose", 4, 6, **grouped)
    params = {"kernel": ours.kernel[...], "bias": ours.bias[...]}

    @jax.jit
    def run(x):
        parts = zip(*(jnp.split(a, 2, -1) for a in (x, *params.values())), strict=True)
        separate = [
            nn.ConvTranspose(3, **options).apply({"params": {"kernel": w, "bias": b}}, x)
            for x, w, b in parts
        ]
        linen = xdnn.linen.ConvTranspose(6, **grouped).apply({"params": params}, x)
        return (ours(x), linen), (jnp.concatenate(separate, -1),) * 2

    assert_close(*run(x))


@pytest.mark.parametrize("hook", [None, lambda *a, **k: 2 * jax.lax.conv_general_dilated(*a, **k)])
def test_dropout_numbers_the_result_that_the_caller_sees(hook):
    options = {"conv_general_dilated": hook, **CHEAP}
    stock, ours = (lib.Conv(6, 3, **options) for lib in (nn, xdnn.linen))
    x, key = random((2, 3, 5, 4)), jax.random.key(1)

    def run(x):
        y, variables = stock.init_with_output(key, x)
        kept = xdnn.dropout_mask(key, 0.5, y.shape)
        return ours.apply(variables, x, post_ops=xdnn.Dropout(key, 0.5)), jnp.where(kept, 2 * y, 0)

    assert_close(*jax.jit(run)(x))
    assert custom_calls(run, x) == (hook is None)


def test_a_hook_class_keeps_its_variables():
    class Scaled(nn.Module):
        @nn.compact
        def __call__(self, *args, **kwargs):
            return self.param("gain", numpy_init, (), jnp.float32) * jax.lax.dot_general(
                *args, **kwargs
            )

    layers = [lib.Dense(6, dot_general_cls=Scaled, **CHEAP) for lib in (xdnn.linen, nn)]
    key = jax.random.key(0)
    assert_close(*jax.jit(lambda x: [m.init_with_output(key, x) for m in layers])(random((2, 4))))


def test_types_without_kernels_fall_back_under_auto():
    x = (random((2, 4)) * 1j).astype(np.complex64)
    stock, ours = (nnx_layer(lib, "Dense", 4, 6, **CHEAP) for lib in (nnx, xdnn.nnx))
    with pytest.raises(ValueError, match="no complex64 operands"):
        ours(x)
    with xdnn.use_backend("auto"):
        np.testing.assert_allclose(ours(x), stock(x), rtol=1e-6)
        with pytest.raises(TypeError, match=r"post_ops.*complex64"):
            ours(x, post_ops="relu")


@pytest.mark.parametrize(
    ("name", "options", "post_ops", "message"),
    [
        ("ConvTranspose", {"feature_group_count": 3}, (), "feature_group_count=3 must divide"),
        ("ConvTranspose", {"mask": MASK}, (), r"mask has shape \(3, 3, 4, 6\)"),
        ("ConvTranspose", {"padding": "REFLECT"}, (), "padding='REFLECT' is unknown"),
        ("Conv", {"kernel_size": (3, 3, 3)}, (), "needs 3 spatial axes"),
        ("Conv", {}, "rleu", "'rleu' is unknown"),
        ("Conv", {}, xdnn.Sum(np.ones((3, 1, 6))), "does not broadcast"),
    ],
)
def test_bad_arguments(name, options, post_ops, message):
    layer = getattr(xdnn.linen, name)(6, **({"kernel_size": 3} | options))
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: layer.init(jax.random.key(0), random((2, 5, 4)), post_ops=post_ops))
