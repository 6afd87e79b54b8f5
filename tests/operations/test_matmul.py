"""`matmul` and `inner_product`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import jax_xpu_dnn as xdnn
from tests import oracle
from tests.harness import BF16, F16, F32, F64, I8, I32, U8, random, randoms, with_gradients

SIZES = st.integers(1, 40)


@pytest.mark.parametrize("dtype", [F32, BF16, F16, F64, I8], ids=str)
@given(
    batch=mutually_broadcastable_shapes(num_shapes=2, max_dims=4, max_side=3),
    sizes=st.tuples(SIZES, SIZES, SIZES),
    transposes=st.tuples(st.booleans(), st.booleans()),
    data=st.data(),
)
def test_broadcasting_transposes_and_bias(native, dtype, batch, sizes, transposes, data):
    (a_batch, b_batch), (rows, depth, columns) = batch.input_shapes, sizes
    a, b = randoms((*a_batch, rows, depth), (*b_batch, depth, columns), dtype=dtype)
    expected = oracle.real(a) @ oracle.real(b)
    bias = random([data.draw(st.sampled_from([n, 1])) for n in expected.shape], dtype)
    stored = [x.swapaxes(-1, -2) if flag else x for x, flag in zip((a, b), transposes, strict=True)]
    product = functools.partial(xdnn.matmul, transpose_a=transposes[0], transpose_b=transposes[1])
    with jax.enable_x64(dtype == F64):
        native.check(
            product,
            (*stored, bias),
            expected + oracle.real(bias),
            dtype=F32 if dtype == I8 else dtype,
        )


@pytest.mark.parametrize(
    "shapes",
    [
        [(7,), (7,), ()],
        [(7,), (7, 5), (5,)],
        [(4, 7), (7,), (4,)],
        [(7,), (2, 3, 7, 5), (3, 1)],
        [(2, 3, 4, 7), (7,), (1,)],
        [(3, 4, 7), (7, 5), (5,)],
        [(4, 7), (3, 7, 5), (4, 1)],
        [(2, 1, 3, 1, 2, 1, 4, 7), (1, 2, 1, 3, 1, 2, 7, 5), (3, 1, 1, 2, 1, 5)],
        [(2, 1, 2, 1, 2, 1, 2, 3, 4), (2, 1, 2, 1, 2, 2, 4, 5), ()],
    ],
    ids=str,
)
def test_vectors_and_many_batch_axes_with_gradients(backend, shapes):
    stock = with_gradients(lambda a, b, bias: a @ b + bias)
    backend.check_like(with_gradients(xdnn.matmul), stock, randoms(*shapes))


def test_a_transpose_leaves_a_vector_as_it_is(backend):
    a, b = randoms((7,), (5, 7))
    backend.check(functools.partial(xdnn.matmul, transpose_a=True, transpose_b=True), (a, b), b @ a)


@pytest.mark.parametrize("a_type", [I8, U8], ids=str)
def test_plain_integers_give_int32(backend, a_type):
    a, b = random((2, 9, 37), a_type), random((37, 18), I8)
    backend.check(xdnn.matmul, (a, b), oracle.real(a) @ oracle.real(b), dtype=I32)


@pytest.mark.parametrize("spatial", [(), (5,), (3, 4), (2, 3, 2)], ids=str)
@pytest.mark.parametrize("layout", ["channels_last", "channels_first"])
def test_inner_product_with_gradients(backend, layout, spatial):
    last = layout == "channels_last"
    features = (*spatial, 6) if last else (6, *spatial)
    args = randoms((3, *features), (*features, 7) if last else (7, *features), (7,))

    def stock(x, w, bias):
        return jnp.tanh(
            jnp.tensordot(x, w if last else jnp.moveaxis(w, 0, -1), len(features)) + bias
        )

    ours = functools.partial(xdnn.inner_product, layout=layout, post_ops="tanh")
    backend.check_like(with_gradients(ours), with_gradients(stock), args)


@pytest.mark.parametrize("layout", ["channels_last", "channels_first"])
def test_quantized_inner_product(backend, layout):
    x = xdnn.Quantized(random((3, 4, 5, 6), U8), np.full((3, 1, 1, 1), 0.5), 100)
    w = xdnn.Quantized(random((7, 4, 5, 6), I8), random((7, 1, 1, 1)), random((7, 1, 1, 1), I8))
    expected = np.einsum("nabc,oabc->no", oracle.dequantize(x), oracle.dequantize(w))
    if layout == "channels_last":
        w = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), w)
    backend.check(functools.partial(xdnn.inner_product, layout=layout), (x, w), expected, dtype=F32)


@pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=str)
@pytest.mark.parametrize("shape", [(1,), (5, 3), (3, 700, 19), (37, 1030)], ids=str)
def test_a_product_with_one_number(isa, shape, dtype):
    def function(x, factor, row):
        return jax.nn.relu(jax.lax.dot_general(x, factor, (((), ()), ((), ()))) - row)

    x, factor, row = args = randoms(shape, (), shape[-1:], dtype=dtype)
    expected = np.maximum(oracle.real(x) * oracle.real(factor) - oracle.real(row), 0)
    isa.check(xdnn.accelerate(function), args, expected, dtype=dtype)


def test_short_integer_sums(backend):
    depths = (1, 3, 8, 16, 17, 31, 32, 48, 63, 64, 65, 100)
    pairs = [randoms((50, depth), (depth, 36), dtype=I8) for depth in depths]
    expected = [oracle.real(a) @ oracle.real(b) for a, b in pairs]
    backend.check(lambda pairs: [xdnn.matmul(*pair) for pair in pairs], (pairs,), expected)
