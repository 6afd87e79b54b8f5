"""The attention kernels on each instruction set: their blocks, parts, masks and skipped cells."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_xpu_dnn as xdnn
from jax_xpu_dnn.api.attention import attend
from tests import attention_oracle, oracle
from tests.harness import BF16, F16, F32, random, randoms, with_gradients

pytestmark = pytest.mark.blocks

LOWEST = float(np.finfo(np.float32).min)
CAUSAL = None, 0


def arrays(queries, keys, depth=8, value_depth=None, *, heads=1, group=1, dtype=F32):
    """Query, key and value, as [heads, length, group, depth]."""
    depths = depth, depth if value_depth is None else value_depth
    shapes = (heads, queries, group, depth), *((heads, keys, 1, each) for each in depths)
    return randoms(*shapes, dtype=dtype)


def check(native, args, *, out_dtype=None, slack=None, **options):
    """Compares the output and all gradients with the oracle's."""
    options = {"length_axis": 1, "scale": 0.3} | options
    out_dtype = out_dtype or args[0].dtype

    def function(query, key, value, bias=None):
        return attend(
            query, key, value, bias=bias, out_dtype=out_dtype, recognised=False, **options
        )

    output, pullback = attention_oracle.attention(*args, **options)
    expected = output, pullback(random(output.shape, out_dtype, seed=99))
    # Products in bf16 take rounded weights.
    slack = slack or (None if out_dtype == F32 else float(jnp.finfo(out_dtype).eps))
    native.check(with_gradients(function), args, expected, slack=slack)


def flags(shape, share=0.5):
    return np.random.default_rng(shape).random(shape) < share


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize(
    ("queries", "keys", "depth", "value_depth", "heads", "group"),
    [
        (1, 1, 1, 1, 1, 1),
        (31, 33, 64, 64, 2, 1),
        (33, 31, 17, 65, 1, 2),
        (97, 129, 33, 3, 1, 1),
        (257, 70, 2, 16, 1, 1),  # Parts of the queries.
        (20, 1100, 8, 8, 1, 1),  # Parts of the keys.
        (9, 530, 3, 5, 64, 1),  # Whole heads of two chunks.
        (7, 40, 16, 16, 2, 21),  # Several members in a block.
        (1, 700, 70, 20, 2, 3),  # Keys in place.
        (2, 37, 1, 1, 1, 1),
    ],
)
def test_sizes(native, dtype, queries, keys, depth, value_depth, heads, group):
    check(native, arrays(queries, keys, depth, value_depth, heads=heads, group=group, dtype=dtype))


@pytest.mark.parametrize("sizes", [(0, 5, 4, 4), (5, 0, 4, 4), (19, 5, 0, 4), (19, 5, 4, 0)])
def test_empty_axes(native, sizes):
    check(native, arrays(*sizes))


@pytest.mark.parametrize(
    ("types", "out_dtype"), [((F16,) * 3, F16), ((BF16,) * 3, F32), ((F32, BF16, F16), BF16)]
)
@pytest.mark.parametrize("queries", [2, 40])
def test_other_types(native, types, out_dtype, queries):
    args = [x.astype(dtype) for x, dtype in zip(arrays(queries, 50, 20), types, strict=True)]
    check(native, [*args, random((1, 1, queries, 50), types[2])], out_dtype=out_dtype)


@pytest.mark.parametrize("length_axis", [0, 2, 3])
def test_any_axis_may_be_the_length_or_a_group(native, length_axis):
    def shape(batch, length):
        return (*batch[:length_axis], length, *batch[length_axis:], 5)

    args = randoms(
        shape((2, 3, 2), 11), shape((1, 3, 1), 35), shape((1, 3, 1), 35), (2, 1, 2, 11, 35)
    )
    check(native, args, length_axis=length_axis, mask=flags((1, 3, 2, 11, 35)), fill=LOWEST)


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("fill", [-np.inf, LOWEST, -1e4, -3.0])
def test_masks_with_empty_cells_and_empty_rows(native, dtype, fill):
    mask = np.tri(140, 200, dtype=bool) & flags((2, 1, 140, 200), 0.99)
    mask[0, :, 100:] = mask[1, :, :, :64] = False
    check(native, arrays(140, 200, heads=2, dtype=dtype), mask=mask, fill=fill)


@pytest.mark.parametrize("queries", [2, 150])
@pytest.mark.parametrize("window", [CAUSAL, (40, 3), (0, None), (-70, 200), (3, -4)])
def test_windows_and_lengths(native, queries, window):
    lengths = {
        "query_lengths": np.int32([[queries, queries - 1], [0, 999]]),
        "key_lengths": np.int32([[300], [65]]),
    }
    check(native, arrays(queries, 300, heads=2, group=2), window=window, fill=LOWEST, **lengths)


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (2, 1, 1, 170), (1, 2, 110, 1), (1, 1, 110, 170)])
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_bias_mask_and_dropout_broadcast(native, shape, dtype):
    args = [*arrays(110, 170, heads=2, group=2, dtype=dtype), random(shape)]
    # A gradient that is 0 in theory is a sum of many terms that cancel.
    slack = None if shape[-1] > 1 else 1e-4 if dtype == F32 else 0.2
    options = {"mask": flags(shape, 0.8), "keep": flags(shape, 0.7), "keep_scale": 1.5}
    check(native, args, fill=-2.0, window=(None, 30), slack=slack, **options)


@pytest.mark.parametrize("low", [-np.inf, LOWEST, -1e4])
@pytest.mark.parametrize("bias_after_mask", [False, True])
def test_a_mask_given_as_a_bias(native, low, bias_after_mask):
    bias = np.where(np.tri(130, 200, dtype=bool), 0, low).astype(F32)[None, None]
    options = {"mask": flags((1, 1, 1, 200), 0.9) | (np.arange(200) == 0), "fill": -1e9}
    check(native, [*arrays(130, 200), bias], bias_after_mask=bias_after_mask, **options)


def test_scores_that_make_up_for_a_very_low_bias(native):
    query, key, value = (x.round() for x in arrays(40, 128))
    query[..., 0], key[..., 0] = 32, np.where(np.arange(128) < 64, 0, 32)[:, None]
    bias = np.where(np.arange(128) < 64, 0, -1024).astype(F32).reshape(1, 1, 1, 128)
    check(native, [query, key, value, bias], scale=1.0, slack=1e-4)


def test_a_bias_that_lifts_masked_scores(native):
    bias = np.where(np.arange(128) < 64, 1, 1001).astype(F32).reshape(1, 1, 1, 128)
    options = {"key_lengths": np.int32([[64]]), "fill": -1000.0, "bias_after_mask": True}
    check(native, [*arrays(40, 128), bias], **options)


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("queries", [1, 70])
def test_nan_reaches_exactly_what_depends_on_it_also_from_masked_places(native, dtype, queries):
    query, key, value = arrays(queries, 300, heads=6, dtype=dtype)
    bias = np.zeros((6, 1, queries, 300), F32)
    query[0, 0, 0, 1] = key[1, 290, 0, 2] = value[2, 290, 0, 3] = bias[3, 0, 0, 290] = np.nan
    key[4, 0, 0, 0] = np.nan
    bias.view(np.uint32)[5, 0, 0, 1] = 0x7FFFFFFF
    check(native, [query, key, value, bias], window=(None, 5), fill=LOWEST)


def test_nan_in_a_query_that_sees_no_key_reaches_the_keys_gradient(native):
    query, key, value = arrays(40, 128)
    query[0, 3] = np.nan
    bias = np.where(np.arange(128) < 32, 0, -np.inf).astype(F32).reshape(1, 1, 1, 128)
    options = {"query_lengths": np.int32([[2]]), "fill": -1.0, "bias_after_mask": True}
    check(native, [query, key, value, bias], **options)


def test_dropout_reads_nothing_that_an_earlier_call_left(native):
    query, key, value = arrays(32, 64, dtype=BF16)
    options = {"length_axis": 1, "scale": 1.0, "keep_scale": np.nan, "out_dtype": BF16}
    native.results(lambda: attend(query, key, value, keep=np.ones((1,) * 4, bool), **options))
    check(native, arrays(32, 5, dtype=BF16), keep=flags((1, 1, 1, 5)), keep_scale=2.0)


@pytest.mark.parametrize("queries", [1, 40])
def test_huge_scores_pick_one_key_in_both_passes(native, queries):
    query, key, value = arrays(queries, 300, 24)
    function = functools.partial(attend, length_axis=1, scale=0.3e12, out_dtype=F32)
    output, pullback = attention_oracle.attention(query, key, value, length_axis=1, scale=0.3e12)
    expected = output, pullback(random(output.shape, seed=99))[2:]
    native.check(with_gradients(lambda v: function(query, key, v)), [value], expected)


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("value_depth", [2, 24, 100])
@pytest.mark.parametrize("options", [{"scale": 0.3, "window": (0, 0)}, {"scale": 1e6}])
def test_scores_that_pick_one_key_have_a_gradient_of_exactly_zero(
    native, queries, value_depth, options
):
    query, key, value = arrays(queries, 50, 24, value_depth)
    function = functools.partial(attend, value=value, length_axis=1, out_dtype=F32, **options)
    for isa, (_, gradients) in native.results(with_gradients(function), query, key).items():
        assert not any(map(np.any, gradients)), isa


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("mean", [0, 3])
def test_errors_are_like_those_of_stock_jax(native, dtype, mean):
    args = [(x + mean).astype(dtype) for x in randoms(*[(1, 200, 1, 32)] * 3)]
    output, pullback = attention_oracle.attention(
        *args, length_axis=1, scale=32**-0.5, window=CAUSAL
    )
    exact = [output, *pullback(random(output.shape, dtype, seed=99))]

    def errors(results):
        pairs = zip(jax.tree.leaves(results), exact, strict=True)
        return np.array([np.linalg.norm(oracle.real(x) - y) for x, y in pairs])

    def causal(function):
        return with_gradients(functools.partial(function, is_causal=True))

    stock = errors(jax.jit(causal(jax.nn.dot_product_attention))(*args))
    for isa, results in native.results(causal(xdnn.dot_product_attention), *args).items():
        assert (errors(results) < 2 * stock).all(), (isa, errors(results) / stock)
