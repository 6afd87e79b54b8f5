"""The saved norms, softmax and attention."""

import jax
import numpy as np

import jax_xpu_dnn as xdnn
from jax_xpu_dnn.api.attention import attend
from jax_xpu_dnn.api.softmax import softmax
from tests import attention_oracle, oracle
from tests.harness import F16, F32, random, randoms
from tests.release.exported.program import Program


def _norms():
    def function(x, residual, scale, bias):
        y, total = xdnn.layer_norm(x, scale, bias, epsilon=0.25, residual=residual, post_ops="relu")
        plain = (xdnn.layer_norm, xdnn.rms_norm)
        pairs = [jax.vjp(norm, x, scale, bias) for norm in plain]
        return y, total, [(result, pullback(residual)) for result, pullback in pairs]

    def definition(x, residual, scale, bias):
        y = oracle.norm(x + residual, scale, bias, centred=True, epsilon=0.25)
        results = [np.maximum(y, 0), x + residual]
        for centred in True, False:
            results.append(oracle.norm(x, scale, bias, centred=centred))
            results += oracle.norm_backward(x, scale, residual, centred=centred)
        return results

    targets = "layer_norm layer_norm_backward rms_norm rms_norm_backward"
    arguments = randoms((3, 5, 20), (3, 5, 20), (20,), (20,))
    return Program(function, arguments, definition, targets, folder="format_2")


def _attention():
    """Once with every input and attribute, and once in f16, which saves a remainder."""
    plain = {"length_axis": 1, "scale": 0.5}
    general = plain | {
        "mask": random((1, 1, 9, 11)) > -1,
        "fill": -3.0,
        "window": (6, 4),
        "query_lengths": np.int32([[8], [9]]),
        "key_lengths": np.int32([[11], [7]]),
        "keep": random((2, 3, 9, 11)) > -1,
        "keep_scale": 1.25,
        "bias_after_mask": True,
    }

    def function(query, key, value, bias, dy):
        def run(options, out_dtype, query, key, value, bias=None):
            return attend(query, key, value, bias=bias, out_dtype=out_dtype, **options)

        y, pullback = jax.vjp(lambda *x: run(general, F32, *x), query, key, value, bias)
        narrow = jax.vjp(lambda *x: run(plain, F16, *x), query, key, value)[1]
        return y, pullback(dy.astype(F32)), narrow(dy)

    def definition(query, key, value, bias, dy):
        y, pullback = attention_oracle.attention(query, key, value, bias, **general)
        return [y, *pullback(dy), *attention_oracle.attention(query, key, value, **plain)[1](dy)]

    arguments = randoms((2, 9, 3, 4), (2, 11, 1, 4), (2, 11, 1, 5), (1, 3, 9, 11))
    arguments.append(random((2, 9, 3, 5), F16))
    return Program(
        function, arguments, definition, "attention attention_backward", folder="format_2"
    )


def _channel_norms():
    clip = xdnn.Eltwise("clip", -0.5, 1.0)

    def function(x, scale, bias, other):
        def batch(x, scale, bias, residual):
            y, *statistics = xdnn.batch_norm(x, scale, bias, residual=residual, post_ops="relu")
            return y, statistics

        y, pullback, statistics = jax.vjp(batch, x, scale, bias, other, has_aux=True)
        group, to_x = jax.vjp(lambda x: xdnn.group_norm(x, scale, groups=5, post_ops=clip), x)
        weights, to_scores = jax.vjp(lambda x: softmax(x, scale=0.5, out_dtype=F32), x)
        return y, statistics, pullback(other), group, to_x(other), weights, to_scores(other)

    def definition(x, scale, bias, other):
        batch = oracle.channel_norm(
            x, scale, bias, other, other, group_size=1, example_axes=0, activation=["relu"]
        )
        (group, *_), (dx, *_) = oracle.channel_norm(
            x, scale, 0, 0, other, group_size=4, example_axes=1, activation=["clip", -0.5, 1]
        )
        weights = oracle.softmax(x, 0.5)
        return [
            *batch[0],
            *batch[1],
            group,
            dx,
            weights,
            oracle.softmax_backward(weights, other, 0.5),
        ]

    targets = " ".join(
        f"{name} {name}_backward" for name in ("batch_norm", "group_norm", "softmax")
    )
    arguments = randoms((3, 5, 20), (20,), (20,), (3, 5, 20))
    return Program(function, arguments, definition, targets, folder="format_2")


PROGRAMS = {
    "norms": _norms(),
    "attention": _attention(),
    "channel_norms": _channel_norms(),
}
