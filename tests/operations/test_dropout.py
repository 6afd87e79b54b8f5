"""Dropout's mask is Philox4x32-10 on an element's row-major index, wherever it is computed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_xpu_dnn as xdnn
from jax_xpu_dnn.core import philox
from tests import oracle
from tests.harness import random, randoms, through_epilogue, with_gradients

# Counter, key and result, from Random123's known-answer tests.
KNOWN_ANSWERS = [
    ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]


def expected_mask(key, rate, shape):
    index = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    return oracle.keep(jax.random.bits(key, (2,), jnp.uint32), rate, index)


@pytest.mark.parametrize(("counter", "key", "answer"), KNOWN_ANSWERS)
def test_known_answers(counter, key, answer):
    assert list(oracle.philox(counter, key)) == answer
    words = jax.jit(philox.philox)(list(np.uint32(counter)), list(np.uint32(key)))
    assert list(map(int, words)) == answer


@pytest.mark.parametrize("shape", [(), (0, 3), (7,), (3, 5, 11), (2, 3, 8)], ids=str)
def test_dropout_mask(shape):
    key = jax.random.key(3)
    mask = jax.jit(xdnn.dropout_mask, static_argnums=2)(key, 0.3, shape)
    np.testing.assert_array_equal(mask, expected_mask(key, 0.3, shape), strict=True)


@pytest.mark.parametrize("strides", [(2**33 + 3, 1), (1, 2**32 - 4), (2**34, 1)], ids=str)
@pytest.mark.parametrize("offset", [2**32 - 4, 2**35 + 8])
def test_indices_past_32_bits(strides, offset):
    words, halves = list(np.uint32([7, 9])), list(np.uint32(divmod(offset, 2**32)[::-1]))
    mask = jax.jit(philox.keep_mask, static_argnums=(0, 1))(
        (8, 12), strides, np.float32(0.5), words, halves
    )
    index = offset + np.arange(8)[:, None] * strides[0] + np.arange(12) * strides[1]
    np.testing.assert_array_equal(mask, oracle.keep(words, 0.5, index))


def test_traced_rates_from_0_to_1(backend):
    key, v = jax.random.PRNGKey(4), random((1001,))
    rates = np.float32([0, 1e-12, 0.1, 0.5, 0.99, 1])
    expected = [v * expected_mask(key, rate, v.shape) / (1 - rate or 1) for rate in rates]
    assert (expected[0] == v).all() and not expected[-1].any()

    def each_rate(v, rates):
        return jax.lax.map(lambda rate: through_epilogue(v, xdnn.Dropout(key, rate)), rates)

    backend.check(each_rate, (v, rates), np.stack(expected))


def test_a_dropped_nan_is_zero(backend):
    key, v = jax.random.key(0), np.full(64, np.nan, np.float32)
    expected = np.where(expected_mask(key, 0.5, v.shape), np.nan, 0)
    backend.check(lambda v: through_epilogue(v, xdnn.Dropout(key, 0.5)), [v], expected)


@pytest.mark.parametrize("layout", ["channels_last", "channels_first"])
def test_values_and_gradients_use_the_mask_of_the_callers_layout(backend, layout):
    key = jax.random.key(2)
    last = layout == "channels_last"
    x, w = randoms(*([(2, 7, 3), (1, 3, 5)] if last else [(2, 3, 7), (5, 3, 1)]))
    keep = expected_mask(key, 0.25, (2, 7, 5) if last else (2, 5, 7))

    def ours(x, w, rate):
        return xdnn.convolution(x, w, layout=layout, post_ops=["tanh", xdnn.Dropout(key, rate)])

    def stock(x, w, rate):
        v = jnp.einsum("nsc,kco->nso" if last else "ncs,ock->nos", x, w)
        return jnp.tanh(v) * keep / (1 - rate)

    backend.check_like(with_gradients(ours), with_gradients(stock), (x, w, np.float32(0.25)))


def test_rate_1_has_zero_gradients(backend):
    layer = with_gradients(lambda v: through_epilogue(v, xdnn.Dropout(jax.random.key(0), 1)))
    backend.check(layer, [random((9,))], [np.zeros(9)] * 2)


@pytest.mark.parametrize("axes", [(0, None, None), (None, 0, None), (None, None, 0)], ids=str)
def test_vmap_numbers_each_example_from_zero(backend, axes):
    stacks = random((3, 5, 7)), jax.random.split(jax.random.key(1), 3), np.float32([0.2, 0.5, 0.7])

    def layer(a, key, rate):
        return xdnn.matmul(a, jnp.eye(7), post_ops=xdnn.Dropout(key, rate))

    def example(i):
        a, key, rate = (x[0 if axis is None else i] for x, axis in zip(stacks, axes, strict=True))
        return a * expected_mask(key, rate, a.shape) / (1 - rate)

    args = [x[0] if axis is None else x for x, axis in zip(stacks, axes, strict=True)]
    backend.check(jax.vmap(layer, axes), args, np.stack([example(i) for i in range(3)]))
