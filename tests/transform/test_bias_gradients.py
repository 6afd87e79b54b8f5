"""A layer's weight gradient sums its bias gradient too, on either side of `grad`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_xpu_dnn as xdnn
from tests.harness import BF16, F32, Backend, assert_close, custom_calls, randoms
from tests.transform.checks import CHANNELS_LAST, assert_same, check, conv, conv_first

pytestmark = pytest.mark.cpu_kernels


def _groups(count):
    return functools.partial(conv, feature_group_count=count)


def _transposed(x, w):
    return lax.conv_transpose(x, w, (2, 2), "SAME", dimension_numbers=CHANNELS_LAST)


# The product, and the shapes of x, the weights and the bias.
LAYERS = {
    "dense": (jnp.matmul, (3, 700, 37), (37, 70), (70,)),
    "weights_transposed": (lambda x, w: x @ w.T, (1100, 50), (75, 50), (75,)),
    "heads": (functools.partial(jnp.tensordot, axes=1), (2, 33, 40), (40, 3, 17), (3, 17)),
    "rows_apart": (functools.partial(jnp.einsum, "bkt,kn->btn"), (9, 40, 5), (40, 70), (70,)),
    "few_inputs": (jnp.matmul, (90, 3), (3, 70), (70,)),
    "pointwise": (conv, (2, 9, 9, 20), (1, 1, 20, 33), (33,)),
    "3x3": (conv, (2, 30, 31, 50), (3, 3, 50, 19), (19,)),
    "depthwise": (_groups(70), (2, 40, 9, 70), (3, 3, 1, 70), (70,)),
    "grouped": (_groups(3), (2, 9, 9, 18), (3, 3, 6, 15), (15,)),
    "deconvolution": (_transposed, (2, 5, 6, 9), (3, 3, 9, 11), (11,)),
    "channels_first": (conv_first, (2, 9, 8, 7), (11, 9, 3, 3), (11, 1, 1)),
}


def _gradients(function):
    return lambda x, w, b, dy: jax.vjp(functools.partial(function, x), w, b)[1](dy)


def _dense(x, w, b):
    return x @ w + b


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_one_call_gives_both_gradients(name, dtype):
    product, *shapes = LAYERS[name]

    def layer(x, w, b):
        return product(x, w.astype(x.dtype)) + b.astype(x.dtype)

    x, w, b = randoms(*shapes)
    (dy,) = randoms(jax.eval_shape(layer, x, w, b).shape)
    x, dy = x.astype(dtype), (dy + 3).astype(dtype)
    with jax.enable_x64():
        expected = jax.jit(_gradients(layer))(*(a.astype(np.float64) for a in (x, w, b, dy)))
    native = Backend("native")
    inside, outside = xdnn.accelerate(_gradients(layer)), _gradients(xdnn.accelerate(layer))
    for function in inside, outside:
        (call,) = custom_calls(native.compile(function, x, w, b, dy))
        assert "bias_gradient_of" in call
    native.check(inside, (x, w, b, dy), expected, dtype=F32)
    # Outside, the bias gradient is rounded to the type that the bias was cast to.
    for dw, db in native.results(outside, x, w, b, dy).values():
        assert_close(dw, expected[0])
        assert_close(db.astype(dtype), expected[1])


def test_long_sums_with_a_nan():
    x, w, b, dy = randoms((1 << 17, 20), (20, 33), (33,), (1 << 17, 33))
    dy[:] = 1.0071106
    dy[77, 5], dy[78, 6] = np.nan, np.inf
    db = xdnn.accelerate(_gradients(_dense))(x, w, b, dy)[1]
    np.testing.assert_allclose(db, dy.sum(0, np.float64), 1e-6)


@pytest.mark.parametrize(
    "near_miss",
    [
        lambda x, dy: (x.T @ dy, dy.sum(1)),
        lambda x, dy: (x.T @ dy, dy.sum()),
        lambda x, dy: (x.T @ dy, dy.T.sum(0)),
        lambda x, dy: ((x - dy.sum(0)).T @ dy, x[0]),
    ],
    ids=["rows", "all", "transposed", "needed_by_the_product"],
)
def test_other_sums_stay(near_miss):
    args = randoms((40, 40), (40, 40))
    program = Backend("native").compile(xdnn.accelerate(near_miss), *args)
    assert "bias_gradient_of" not in program.as_text()
    assert_same(program(*args), near_miss(*args))


@pytest.mark.parametrize("backend", ["native", "xla"])
def test_the_gradients_can_be_differentiated_and_mapped(backend):
    def stock_or_ours(transform):
        def both(x, w, b, dy):
            dw, db = transform(_dense)(x, w, b, dy)
            return jnp.sin(dw) * db

        return both

    args = randoms((2, 9, 20), (20, 7), (7,), (2, 9, 7))
    stock = stock_or_ours(_gradients)
    with xdnn.use_backend(backend):
        check(stock, *args)
        ours = stock_or_ours(lambda f: _gradients(xdnn.accelerate(f)))
        for axes in (0, None, None, None), (None, None, None, 1), (1, None, None, 1):
            mapped = (jax.jit(jax.vmap(f, axes))(*_with_axis(args, axes)) for f in (ours, stock))
            assert_same(*mapped)


def _with_axis(args, axes):
    pairs = zip(args, axes, strict=True)
    return [x if axis is None else np.stack([x, x + 1, -x], axis) for x, axis in pairs]


def test_an_exported_program_has_plain_calls():
    args = randoms((40, 20), (20, 33), (33,), (40, 33))
    with xdnn.use_backend("native"):
        function = jax.jit(xdnn.accelerate(_gradients(_dense)))
        checks = [jax.export.DisabledSafetyCheck.custom_call(name) for name in xdnn.FFI_TARGETS]
        exported = jax.export.export(function, disabled_checks=checks)(*args)
    assert "bias_gradient_of" not in exported.mlir_module()
    assert_same(exported.call(*args), _gradients(_dense)(*args))
