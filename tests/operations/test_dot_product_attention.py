"""`dot_product_attention` against `jax.nn`'s: its arguments, transformations and errors."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_xpu_dnn as xdnn
from tests import attention_oracle
from tests.harness import (
    BF16,
    F16,
    F64,
    assert_close,
    custom_calls,
    random,
    randoms,
    with_gradients,
)

pytestmark = pytest.mark.blocks

QUERY, KEY = (2, 11, 6, 8), (2, 13, 2, 8)
LENGTHS = {"query_seq_lengths": np.int32([7, 11]), "key_value_seq_lengths": np.int32([13, 0])}


def check_like_jax(backend, transform, args):
    functions = map(transform, (xdnn.dot_product_attention, jax.nn.dot_product_attention))
    backend.check_like(*functions, args)


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([QUERY, KEY, KEY, (1, 6, 11, 13)], {"is_causal": True, "scale": -0.7}),
        ([QUERY, KEY, KEY], {"local_window_size": 2, **LENGTHS}),
        ([QUERY[1:], KEY[1:], KEY[1:], (11, 13)], {"mask": random((6, 11, 13)) > 1}),
        (
            [(2, 11, 1, 8), (2, 5, 1, 8), (2, 5, 1, 8)],
            {"local_window_size": (3, 1), "is_causal": 1},
        ),
    ],
    ids=["bias", "lengths", "unbatched", "window"],
)
def test_results_residual_and_gradients(backend, shapes, options):
    def transform(attention):
        def run(*args):
            bound = functools.partial(attention, return_residual=True, **options)
            results, pullback = jax.vjp(bound, *args)
            # A row that sees nothing has a residual near -2e38, which would hide other errors.
            residual = jnp.arcsinh(results[1])
            return results[0], residual, pullback(tuple(random(x.shape, seed=9) for x in results))

        return run

    check_like_jax(backend, transform, randoms(*shapes))


@pytest.mark.parametrize("dtype", [BF16, F16, F64])
def test_types_and_a_value_with_its_own_depth(x64, dtype):
    args = randoms((1, 40, 2, 16), (1, 30, 2, 16), (1, 30, 2, 5), dtype=dtype)
    bias = np.arange(30) % 3
    y, gradients = with_gradients(functools.partial(xdnn.dot_product_attention, bias=bias))(*args)
    options = {"length_axis": 1, "scale": 0.25}
    expected, pullback = attention_oracle.attention(*args, bias[None, None, None], **options)
    expected = expected, *pullback(random(y.shape, dtype, seed=99))[:3]
    for actual, wanted in zip((y, *gradients), expected, strict=True):
        assert actual.dtype == dtype
        assert_close(actual, wanted, slack=None if dtype == F64 else float(jnp.finfo(dtype).eps))


def test_a_traced_scale_has_a_gradient(backend):
    def transform(attention):
        return with_gradients(lambda scale, *args: attention(*args, scale=scale))

    check_like_jax(backend, transform, randoms((), QUERY, KEY, KEY))


@pytest.mark.parametrize(("axes", "inside"), [((None, 0, None, None), 1), ((0, None, None, 0), 0)])
def test_vmap_inside_and_outside_the_gradient(native, axes, inside):
    shapes = (11, 2, 8), (13, 2, 8), (13, 2, 8), (11, 13)
    args = randoms(*((3,) * (axis == 0) + shape for axis, shape in zip(axes, shapes, strict=True)))

    def transform(attention):
        bound = functools.partial(attention, key_value_seq_lengths=np.int32([9]))
        if inside:
            return with_gradients(jax.vmap(bound, axes))
        return jax.vmap(with_gradients(bound), axes)

    check_like_jax(native, transform, args)


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_second_derivatives(native, mode):
    def transform(attention):
        gradient = jax.grad(lambda x: jnp.square(jax.checkpoint(attention)(x, x, x)).sum())
        return (
            with_gradients(gradient) if mode == "reverse" else lambda x: jax.jvp(gradient, [x], [x])
        )

    check_like_jax(native, transform, randoms((5, 2, 3)))


def test_a_named_implementation_is_left_to_jax(native):
    function = functools.partial(xdnn.dot_product_attention, implementation="xla", is_causal=True)
    args = randoms(QUERY, KEY, KEY)
    assert not custom_calls(native.compile(function, *args))
    assert_close(function(*args), jax.nn.dot_product_attention(*args, is_causal=True))


def test_temporary_memory_is_linear_in_the_length(native):
    def temporaries(length):
        x = jax.ShapeDtypeStruct((1, length, 2, 16), BF16)
        loss = lambda *x: xdnn.dot_product_attention(*x, is_causal=True).sum()  # noqa: E731
        program = native.compile(jax.grad(loss, (0, 1, 2)), x, x, x)
        return program.memory_analysis().temp_size_in_bytes

    assert temporaries(1 << 16) < 8 * 2 * 16 * 2 << 16


@pytest.mark.parametrize("accelerated", [False, True])
def test_only_what_is_needed_is_computed(native, accelerated):
    attention = xdnn.dot_product_attention
    attention = xdnn.accelerate(attention) if accelerated else attention
    args = randoms(QUERY, KEY, KEY, (11, 13), dtype=BF16)

    def result_counts(function):
        lines = custom_calls(native.compile(function, *args))
        results = (line.split("custom-call(")[0] for line in lines)
        return [each.count("[") - each.count("u8[") for each in results]  # But for a workspace.

    def loss(*args):
        return attention(*args).sum()

    assert result_counts(attention) == [2]
    assert result_counts(jax.grad(loss)) == [3, 3]
    assert result_counts(jax.grad(loss, 3)) == [3, 4]


@pytest.mark.parametrize(
    ("queries", "keys", "chosen"), [(16, 16, "xla"), (1, 64, "native"), (32, 32, "native")]
)
def test_auto_leaves_tiny_heads_to_xla_in_both_passes(queries, keys, chosen):
    if jax.default_backend() != "cpu":
        pytest.skip("needs a processor as JAX's default device")
    args = randoms(*((8, length, 2, 8) for length in (queries, keys, keys)))
    report = xdnn.explain(with_gradients(xdnn.dot_product_attention))(*args)
    assert [(x.op, x.backend) for x in report] == [
        ("attention", chosen),
        ("attention_backward", chosen),
    ]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"query": np.ones(QUERY, np.int32)}, "type of query must be one of .* not int32"),
        ({"value": np.ones(KEY, F16)}, "value has type float16"),
        ({"query": np.ones((1, *QUERY))}, "query has shape .* at most 4 axes"),
        ({"query": np.ones((2, 11, 6, 9))}, r"key has shape \(2, 13, 2, 8\), .* batch and depth"),
        ({"value": np.ones((2, 12, 2, 8))}, r"value has shape \(2, 12, 2, 8\)"),
        ({"query": np.ones((2, 11, 3, 8))}, "query has 3 heads, .* multiple of the 2"),
        ({"bias": np.ones((2, 11, 13))}, r"bias has shape \(2, 11, 13\), but must broadcast"),
        ({"bias": np.ones(13, np.complex64)}, "bias must hold real numbers"),
        ({"mask": np.ones(13, np.float32)}, "mask has type float32"),
        ({"scale": np.ones(2)}, "scale must be a number"),
        ({"is_causal": "yes"}, "is_causal must be True or False"),
        ({"query_seq_lengths": np.int32([1])}, r"query_seq_lengths has shape \(1,\)"),
        ({"key_value_seq_lengths": np.ones(2)}, "key_value_seq_lengths .* type float32"),
        ({"local_window_size": (1, 2, 3)}, r"local_window_size=\(1, 2, 3\)"),
        ({"local_window_size": 1.5}, "local_window_size must hold static integers"),
        ({"implementation": "flash"}, "implementation='flash' is unknown"),
    ],
    ids=lambda x: "".join(x) if isinstance(x, dict) else "",
)
def test_bad_input(changes, message):
    arguments = dict(zip(("query", "key", "value"), randoms(QUERY, KEY, KEY), strict=True))
    with pytest.raises((TypeError, ValueError), match=message):
        xdnn.dot_product_attention(**arguments | changes)
