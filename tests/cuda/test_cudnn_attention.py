"""Attention on cuDNN against float64, for every kind of mask and order of axes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_xpu_dnn as xdnn
from jax_xpu_dnn.api.attention import attend
from tests import attention_oracle
from tests.harness import BF16, F16, assert_close, random, randoms
from tests.transform.checks import QUICKLY

pytestmark = [pytest.mark.usefixtures("auto_on_cuda"), pytest.mark.slow]

LOWEST = float(jnp.finfo(BF16).min)
CAUSAL = {"window": (None, 0)}
HOLES = random((3, 1, 1, 150)) > 0


def arrays(queries=70, keys=None, depth=16, dtype=BF16):
    """[3, length, 2, depth] each."""
    lengths = queries, keys or queries, keys or queries
    return randoms(*((3, length, 2, depth) for length in lengths), dtype=dtype)


def lengths(*values):
    return np.int32(values)[:, None]


def left_padded(keys):
    """The examples have lost some of their first keys, none, and all."""
    return np.arange(keys) >= np.array([keys - 9, 0, keys]).reshape(3, 1, 1, 1)


def scattered(*shape):
    mask = random(shape) > -0.5
    mask[..., 5, :] = False
    return mask


def on_cudnn(function, *args):
    """The function's results, after checking that cuDNN gets all of its attention."""
    records = [x for x in xdnn.explain(function)(*args) if x.op.startswith("attention")]
    assert records and all("cuDNN" in x.kernel for x in records), records
    options = QUICKLY if jax.default_backend() == "cpu" else None
    return jax.jit(function, compiler_options=options)(*args)


def results(args, *, gradients=3, cotangent=lambda dy: dy, length_axis=1, **options):
    """Ours and the oracle's: the output, and then so many gradients."""
    dtype = args[0].dtype
    options = {"scale": 0.3, "fill": float(jnp.finfo(dtype).min), **options}
    output, pullback = attention_oracle.attention(*args, length_axis=length_axis, **options)
    dy = cotangent(random(output.shape, dtype, seed=9))
    masks = {name: options.pop(name) for name in [*options] if type(options[name]) is np.ndarray}

    def both(args, masks, dy):
        def function(q, k, v, bias=None):
            given = {"bias": bias, "length_axis": length_axis, "out_dtype": dtype}
            return attend(q, k, v, **given, **masks, **options)

        y, pull_back = jax.vjp(lambda *x: function(*x, *args[len(x) :]), *args[: gradients or 3])
        return [y, *pull_back(dy)] if gradients else [y]

    return on_cudnn(both, args, masks, dy), [output, *pullback(dy)][: 1 + gradients]


def check(args, **options):
    names = "output", "dquery", "dkey", "dvalue", "dbias"
    for name, actual, wanted in zip(names, *results(args, **options), strict=False):
        # The weights, the gradient of the scores and the output are each rounded once.
        assert_close(actual, wanted, name, slack=float(jnp.finfo(actual.dtype).eps) * 1.5)


MASKS = {
    "none, at an odd length": (197, 197, {}),
    "causal, with fewer keys": (150, 65, CAUSAL),
    "sliding": (140, 200, {"window": (33, 0)}),
    "two sides, and rows past the keys": (105, 71, {"window": (3, 7)}),
    "strictly causal": (70, 70, {"window": (None, -1)}),
    "lengths": (70, 300, {"query_lengths": lengths(70, 3, 99), "key_lengths": lengths(1, 131, 0)}),
    "causal lengths": (150, 150, {"key_lengths": lengths(200, 37, -1), **CAUSAL}),
    "lengths by head": (70, 70, {"key_lengths": np.int32([[9, 70]])}),
    "left padding": (300, 300, {"mask": left_padded(300), **CAUSAL}),
    "holes among the keys": (70, 150, {"mask": HOLES, "key_lengths": lengths(150, 99, 0)}),
    "scattered": (65, 79, {"mask": scattered(1, 2, 65, 79)}),
    "rows, under -inf": (70, 70, {"mask": left_padded(70).mT, "fill": -np.inf}),
}


@pytest.mark.parametrize("name", MASKS)
def test_masks(name):
    queries, keys, options = MASKS[name]
    check(arrays(queries, keys), **options)


def test_a_table_in_f16():
    check(arrays(200, dtype=F16), mask=left_padded(200), **CAUSAL)


@pytest.mark.parametrize(
    ("query", "key", "width", "length_axis"),
    [
        ((2, 3, 70, 64), (2, 3, 80, 64), 64, 2),
        ((2, 70, 2, 3, 20), (2, 80, 2, 1, 20), 5, 1),
        ((2, 3, 70, 2, 8), (1, 3, 80, 2, 8), 24, 2),
        ((70, 256), (80, 256), 256, 0),
    ],
    ids=["heads first", "groups and odd depths", "keys shared by examples", "no batch"],
)
def test_axes(query, key, width, length_axis):
    args = randoms(query, key, (*key[:-1], width), dtype=BF16)
    batch = (*query[:length_axis], *query[length_axis + 1 : -1])
    mask = scattered(*batch[:1], *[1] * len(batch[1:]), 70, 80)
    check(args, length_axis=length_axis, mask=mask, scale=query[-1] ** -0.5)


@pytest.mark.parametrize(
    ("shape", "options"),
    [((1, 2, 71, 71), {}), ((3, 1, 1, 71), {"bias_after_mask": True, **CAUSAL})],
    ids=["by head", "by key"],
)
def test_a_bias_and_its_gradient(shape, options):
    check([*arrays(71), random(shape, BF16)], gradients=4, **options)


@pytest.mark.parametrize("is_idle", [False, True], ids=["with a cotangent", "without"])
def test_rows_that_an_added_mask_hides_average_the_values(is_idle):
    bias = np.where(left_padded(200), 0, LOWEST).astype(BF16)
    keep = np.array([1, 1, not is_idle], BF16).reshape(3, 1, 1, 1)
    check([*arrays(200), bias], cotangent=lambda dy: dy * keep)


@pytest.mark.parametrize(("queries", "keys"), [(192, 192), (100, 196)])
def test_scores_that_are_all_far_below_zero(queries, keys):
    query, key, value = arrays(queries, keys)
    query[..., 0], key[..., 0] = 8, -64
    ours, expected = results([query, key, value])
    # Along that axis, the gradient is what the rounding leaves of terms that cancel.
    for actual, wanted in zip(ours, expected, strict=True):
        assert np.isfinite(actual).all()
        assert_close(actual[..., 1:], wanted[..., 1:], slack=2e-2)


@pytest.mark.parametrize(
    "options",
    [
        CAUSAL,
        {"key_lengths": lengths(40, 300, 0)},
        {"mask": ~left_padded(300)},
        {"mask": ~left_padded(300), **CAUSAL},
        {"mask": scattered(1, 1, 300, 300)},
    ],
    ids=["causal", "lengths", "padding", "causal padding", "scattered"],
)
def test_a_mask_hides_nan_in_a_key_but_not_in_a_value(options):
    query, key, value = arrays(300)
    key[0, 295, 0, 3] = value[0, 299, 1, 2] = query[2, 5] = np.nan
    check([query, key, value], gradients=0, **options)


def test_the_residual():
    options = {"is_causal": True, "key_value_seq_lengths": np.int32([0, 9, 70])}
    ours, stock = (
        functools.partial(each.dot_product_attention, return_residual=True, **options)
        for each in (xdnn, jax.nn)
    )
    expected = stock(*(x.astype(np.float32) for x in arrays()))[1]
    assert_close(
        np.arcsinh(on_cudnn(ours, *arrays())[1]), np.arcsinh(np.float64(expected)), slack=1e-3
    )


@pytest.mark.parametrize("seed", range(12))
def test_random_axes_and_masks(seed):
    generator = np.random.default_rng(seed)

    def often(chance=0.4):
        return generator.random() < chance

    def some(*sizes):
        return tuple(size if often(0.6) else 1 for size in sizes)

    batch = generator.integers(1, 4, generator.integers(4)).tolist()
    axis, of_keys = int(generator.integers(len(batch) + 1)), some(*batch) if often() else batch
    queries, keys = generator.choice([64, 65, 128, 191, 192, 320], 2).tolist()
    depth = int(generator.choice([24, 64, 80, 128, 192]))
    rows = (batch, queries), (of_keys, keys), (of_keys, keys)
    args = randoms(*((*x[:axis], length, *x[axis:], depth) for x, length in rows), dtype=BF16)
    options = {"length_axis": axis, "scale": depth**-0.5}
    if often():
        options["mask"] = generator.random(some(*batch, queries, keys)) > 0.3
    if often():
        options["window"] = int(generator.integers(100)) if often() else None, 0
    if often():
        options["key_lengths"] = generator.integers(0, keys + 1, some(*batch), np.int32)
    if often(0.25):
        args.append(random((*some(*batch, queries), keys), BF16))
    check(args, gradients=len(args), **options)
