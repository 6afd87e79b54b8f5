"""`jax.export`: portable under "auto", ours under "native", and with symbolic sizes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax

import jax_xpu_dnn as xdnn

NWC = ("NHC", "HIO", "NHC")
OUR_TARGETS = [
    export.DisabledSafetyCheck.custom_call(f"jax_xpu_dnn_{name}")
    for name in (
        "convolution",
        "convolution_backward_data",
        "convolution_backward_weights",
        "matmul",
    )
]


def arrays(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) / 2 for shape in shapes]


PARAMETERS = arrays((3, 2, 8), (8,), (4, 6, 8), (3, 6, 4), (4, 5))


def ours(x, grouped, bias, up, down, dense):
    x = xdnn.convolution(x, grouped, bias, padding="same", groups=2, post_ops="tanh")
    x = xdnn.deconvolution(x, up, stride=2, padding="same")
    x = xdnn.conv_general_dilated(x, down, (2,), "SAME", dimension_numbers=NWC)
    return xdnn.matmul(x, dense, post_ops=[xdnn.Sum(x[..., :1]), "relu"])


def stock(x, grouped, bias, up, down, dense):
    x = jnp.tanh(lax.conv_general_dilated(x, grouped, (1,), "SAME", None, None, NWC, 2) + bias)
    x = lax.conv_transpose(x, up, (2,), "SAME", transpose_kernel=True)
    x = lax.conv_general_dilated(x, down, (2,), "SAME", dimension_numbers=NWC)
    return jax.nn.relu(x @ dense + x[..., :1])


@functools.cache
def training_step(model):
    return jax.jit(lambda x: jax.value_and_grad(lambda a: model(*a).sum())([x, *PARAMETERS]))


def exported(function, sizes, **options):
    spec = jax.ShapeDtypeStruct(export.symbolic_shape(sizes), np.float32)
    return export.export(function, **options)(spec)


def assert_runs_like_stock(program, shape):
    (x,) = arrays(shape)
    results = jax.jit(program.call)(x), training_step(stock)(x)
    for actual, expected in zip(*map(jax.tree.leaves, results), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("sizes", ["16, 32, 4", "batch, length, 4"])
def test_auto_exports_portable_stablehlo(sizes):
    with xdnn.use_backend("auto"):
        program = exported(training_step(ours), sizes, platforms=["cpu", "cuda", "tpu"])
    assert "custom_call @jax_xpu_dnn" not in program.mlir_module()
    assert_runs_like_stock(program, (16, 32, 4))


def test_native_exports_our_calls_with_a_symbolic_batch():
    with xdnn.use_backend("native"):
        program = exported(training_step(ours), "batch, 7, 4", disabled_checks=OUR_TARGETS)
    assert program.mlir_module().count("custom_call @jax_xpu_dnn") == 12
    for batch in (1, 3):
        assert_runs_like_stock(program, (batch, 7, 4))


def test_native_refuses_symbolic_padding():
    layer = jax.jit(
        lambda x: xdnn.convolution(x, np.ones((3, 4, 4), "f"), stride=2, padding="same")
    )
    with xdnn.use_backend("native"), pytest.raises(ValueError, match="symbolic size"):
        exported(layer, "batch, length, 4", disabled_checks=OUR_TARGETS)


def test_dropout_quantization_and_vmap_with_symbolic_sizes():
    w = xdnn.Quantized(np.arange(-24, 24, dtype=np.int8).reshape(3, 4, 4), 0.5, 3)

    @jax.jit
    def model(x):
        x = xdnn.convolution(xdnn.Quantized(x.astype(np.int8), 0.25, 1), w, stride=2, padding=1)
        x = jax.vmap(lambda row: xdnn.inner_product(row, np.eye(4, dtype=np.float32)))(x)
        return xdnn.matmul(x, x, transpose_b=True, post_ops=xdnn.Dropout(jax.random.key(0), 0.5))

    x = arrays((3, 5, 4))[0] * 20
    with xdnn.use_backend("auto"):
        program = exported(model, "batch, length, 4")
    with xdnn.use_backend("native"):
        np.testing.assert_allclose(program.call(x), model(x), rtol=1e-6)
