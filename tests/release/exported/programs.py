"""The saved programs: what each was exported from, its arguments, and its right results.

A saved program fixes its function and its arguments' types, so those must not change here.
"""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np

import jax_xpu_dnn as xdnn
from jax_xpu_dnn import primitives
from jax_xpu_dnn.api.attention import attend
from jax_xpu_dnn.api.softmax import softmax
from jax_xpu_dnn.core.call import Call, Kept
from jax_xpu_dnn.core.epilogue import Step
from jax_xpu_dnn.operations.column_sums import ColumnSums
from jax_xpu_dnn.operations.concatenation import Concatenation
from jax_xpu_dnn.operations.elementwise import Elementwise
from jax_xpu_dnn.operations.pool import Pool
from tests import attention_oracle, oracle
from tests.harness import BF16, F16, F32, F64, I8, I32, U8, assert_close, random, randoms
from tests.quantization import group_oracle


@dataclasses.dataclass(frozen=True)
class Program:
    function: Callable
    arguments: list
    definition: Callable  # The same results in float64 NumPy, as a list.
    targets: str  # The FFI targets that it calls, less their prefix.
    exact: bool = False  # No sum or step rounds.
    symbolic_batch: bool = False  # The first axis of the first argument.
    folder: str = "format_1"

    def path(self, name):
        return Path(__file__).with_name(self.folder) / f"{name}.jaxexport"

    @property
    def needs_x64(self):
        return self.arguments[0].dtype == F64

    def check(self, results, arguments, label=""):
        expected = self.definition(*map(oracle.real, arguments))
        for index, pair in enumerate(zip(jax.tree.leaves(results), expected, strict=True)):
            if self.exact:
                np.testing.assert_array_equal(*pair, f"result {index} {label}")
            else:
                assert_close(*pair, f"result {index} {label}")


def small_integers(*shapes, dtype=F32):
    return [(random(shape, I8, seed) % 7 - 3).astype(dtype) for seed, shape in enumerate(shapes)]


SAME = {"stride": (1, 1), "padding": ((1, 1), (1, 1)), "dilation": (1, 1), "groups": 1}
IRREGULAR = {"stride": (2, 1), "padding": ((2, 0), (-1, 3)), "dilation": (1, 2), "groups": 2}
X, W, Y = (2, 7, 6, 4), (3, 2, 2, 6), (2, 4, 6, 6)  # Of a layer with the irregular geometry.
BACKWARD = "convolution_backward_data convolution_backward_weights"


def _convolution():
    def function(x, w, bias, skip, slope):
        post_ops = [xdnn.Sum(skip, 0.5), xdnn.PRelu(slope), "tanh"]
        return xdnn.convolution(x, w, bias, post_ops=post_ops, **IRREGULAR)

    def definition(x, w, bias, skip, slope):
        v = oracle.convolution(x, w, **IRREGULAR) + bias + skip / 2
        return [np.tanh(np.where(v >= 0, v, v * slope))]

    return Program(function, randoms(X, W, (6,), Y, (6,)), definition, "convolution")


def _deconvolution():
    def function(y, w, bias):
        return xdnn.deconvolution(y, w, bias, post_ops="silu", **IRREGULAR)

    def definition(y, w, bias):
        return [oracle.eltwise("silu", oracle.backward_data(y, w, X, **IRREGULAR) + bias)]

    return Program(function, randoms(Y, W, (4,)), definition, "convolution_backward_data")


def _three_passes(arguments, geometry, **options):
    def function(x, w, dy):
        return (
            xdnn.convolution(x, w, **geometry),
            xdnn.convolution_backward_data(dy, w, x.shape, **geometry),
            xdnn.convolution_backward_weights(dy, x, w.shape, **geometry)[0],
        )

    def definition(x, w, dy):
        return [
            oracle.convolution(x, w, **geometry),
            oracle.backward_data(dy, w, x.shape, **geometry),
            oracle.backward_weights(dy, x, w.shape, **geometry),
        ]

    return Program(function, arguments, definition, f"convolution {BACKWARD}", **options)


def _depthwise_1d():
    geometry = {"stride": (1,), "padding": ((3, 0),), "dilation": (1,), "groups": 20}
    return _three_passes(randoms((2, 9, 20), (4, 1, 20), (2, 9, 20), dtype=BF16), geometry)


def _volume_in_f64():
    geometry = {"stride": (1, 2, 1), "padding": ((0, 0),) * 3, "dilation": (1,) * 3, "groups": 1}
    shapes = (1, 3, 4, 3, 2), (2, 2, 2, 2, 3), (1, 2, 2, 2, 3)
    return _three_passes(randoms(*shapes, dtype=F64), geometry)


def _three_by_three():
    """The release that exported it ran all three passes by Winograd's algorithm."""
    images = (2, 16, 16, 64)
    return _three_passes(small_integers(images, (3, 3, 64, 64), images), SAME, exact=True)


def _matmuls():
    def function(a, b, bias, half):
        return (
            xdnn.matmul(a, b, bias, transpose_b=True, post_ops="gelu", precision="highest"),
            xdnn.matmul(half, half, transpose_a=True, out_dtype=F32),
            xdnn.dot_general(a, bias[0], (((), ()), ((), ()))),
        )

    def definition(a, b, bias, half):
        return [oracle.eltwise("gelu", a @ b.swapaxes(1, 2) + bias), half.T @ half, a * bias[0]]

    arguments = [*randoms((2, 1, 5, 7), (3, 4, 7), (4,)), random((6, 3), F16)]
    return Program(function, arguments, definition, "matmul")


_UNARY = """relu relu6 silu gelu gelu_erf sigmoid tanh softplus mish hard_sigmoid hard_swish exp log
sqrt square abs round"""
_ELTWISE = dict.fromkeys(_UNARY.split(), ()) | {
    "leaky_relu": (0.2,),
    "elu": (0.7,),
    "swish": (1.5,),
    "linear": (2.0, -1.0),
    "clip": (-1.0, 2.0),
    "pow": (0.5, 3.0),
}
_BINARY = ("add", "sub", "mul", "div", "min", "max", "eq", "ne", "lt", "le", "gt", "ge")


def _every_post_op():
    """A step's name is an attribute of the call."""

    def function(a, b, other):
        post_ops = [xdnn.Eltwise(name, *parameters) for name, parameters in _ELTWISE.items()]
        post_ops += [xdnn.Binary(name, other) for name in _BINARY]
        return [xdnn.matmul(a, b, post_ops=post_op) for post_op in post_ops]

    def definition(a, b, other):
        unary = [oracle.eltwise(name, a @ b, *parameters) for name, parameters in _ELTWISE.items()]
        return unary + [oracle.BINARY[name](a @ b, other) for name in _BINARY]

    a, b = small_integers((12, 3), (3, 4))
    return Program(function, [a / 2, b, np.float32([-1, 0.5, 1.5, 3])], definition, "matmul")


def _kept(rate, shape):
    """The mask of `jax.random.key(3)`, which gives dropout these two words."""
    return oracle.keep((0x12F51D7E, 0xF02A3AC5), rate, np.arange(np.prod(shape)).reshape(shape))


def _dropout():
    """Under `vmap` each example has the same mask, so the elements' numbering has a stride of 0."""

    def function(x, w, a, b):
        key = jax.random.key(3)
        mapped = jax.vmap(lambda a: xdnn.matmul(a, b, post_ops=xdnn.Dropout(key, 0.75)))
        return xdnn.convolution(x, w, post_ops=xdnn.Dropout(key, 0.5), **IRREGULAR), mapped(a)

    def definition(x, w, a, b):
        y = oracle.convolution(x, w, **IRREGULAR)
        return [y * 2 * _kept(0.5, Y), a @ b * 4 * _kept(0.75, (5, 9))]

    arguments = small_integers(X, W, (3, 5, 4), (4, 9))
    return Program(function, arguments, definition, "convolution matmul", exact=True)


def _int8():
    """The scales are powers of two, so that even the rounding of ties has one right answer."""
    w_scale, w_zero_point = 2.0 ** -np.arange(3, 9), np.arange(-3, 3)

    def operands(quantized, x, w, y):
        return quantized(x, 2**-4, 131), quantized(w, w_scale, w_zero_point), quantized(y, 0.5, -7)

    def function(x, w, y, bias, a, b):
        whole = xdnn.Quantized(w, 0.25, 5)
        x, w, y = operands(xdnn.Quantized, x, w, y)
        output = {"out_dtype": U8, "out_scale": 0.5, "out_zero_point": 9}
        return (
            xdnn.convolution(
                x, w, bias, post_ops=[xdnn.Sum(y), "relu"], **output, **IRREGULAR
            ).values,
            xdnn.deconvolution(y, whole, **IRREGULAR),
            xdnn.matmul(a, b, out_dtype=I32),
            xdnn.matmul(bias[:5], xdnn.Quantized(b, 0.25, 5)),
        )

    def definition(x, w, y, bias, a, b):
        def real(values, scale, zero_point):
            parts = SimpleNamespace(values=values, scale=scale, zero_point=zero_point)
            return oracle.dequantize(parts)

        whole = real(w, 0.25, 5)
        x, w, y = operands(real, x, w, y)
        v = np.maximum(oracle.convolution(x, w, **IRREGULAR) + bias + y, 0)
        return [
            oracle.requantize(v, 0.5, 9, U8),
            oracle.backward_data(y, whole, X, **IRREGULAR),
            a @ b,
            bias[:5] @ real(b, 0.25, 5),
        ]

    arguments = [random(X, U8), random(W, I8), random(Y, I8), *small_integers((6,))]
    arguments += [random((3, 5), U8), random((5, 7), I8)]
    targets = "convolution convolution_backward_data matmul"
    return Program(function, arguments, definition, targets, exact=True)


def _kept_accumulators():
    """The derivative of a square needs its input, which the fused calls return beside it."""

    def function(x, w, dy, b):
        def layers(x, w, b):
            y = xdnn.convolution(x, w, post_ops="square", **IRREGULAR)
            return xdnn.matmul(y, b, post_ops="square")

        z, pull_back = jax.vjp(layers, x, w, b)
        return z, pull_back(dy)

    def definition(x, w, dz, b):
        u = oracle.convolution(x, w, **IRREGULAR)
        v = u**2 @ b
        dv = 2 * v * dz
        du = 2 * u * (dv @ b.T)
        return [
            v**2,
            oracle.backward_data(du, w, X, **IRREGULAR),
            oracle.backward_weights(du, x, W, **IRREGULAR),
            np.tensordot(u**2, dv, [(0, 1, 2)] * 2),
        ]

    return Program(function, randoms(X, W, Y, (6, 6)), definition, f"convolution {BACKWARD} matmul")


def _symbolic_batch():
    def function(x, w, b):
        def layers(w):
            return xdnn.matmul(xdnn.convolution(x, w, post_ops="relu", **IRREGULAR), b)

        y, pull_back = jax.vjp(layers, w)
        return y, pull_back(jnp.ones_like(y))

    def definition(x, w, b):
        u = oracle.convolution(x, w, **IRREGULAR)
        du = (u > 0) * b.sum(1)
        return [np.maximum(u, 0) @ b, oracle.backward_weights(du, x, W, **IRREGULAR)]

    targets = "convolution convolution_backward_weights matmul"
    arguments = small_integers(X, W, (6, 3))
    return Program(function, arguments, definition, targets, exact=True, symbolic_batch=True)


def _ensemble():
    """Its calls have an outer axis, as those of a sharded program do."""
    one = _three_passes([], IRREGULAR)

    def definition(*arguments):
        return [*map(np.stack, zip(*map(one.definition, *arguments), strict=True))]

    arguments = small_integers((3, *X), (3, *W), (3, *Y))
    return Program(jax.vmap(one.function), arguments, definition, one.targets, exact=True)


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


def _elementwise():
    """Only `accelerate` writes this call, for steps that follow no other."""

    def function(x, mean):
        call = Call(Elementwise(), F32, "native", steps=(Step("sub"), Step("relu")))
        call, operands = call.join((x,), [mean])
        return primitives.bind(call, *operands)

    def definition(x, mean):
        return [np.maximum(x - mean, 0)]

    arguments = small_integers((4, 6), (1, 6))
    return Program(function, arguments, definition, "elementwise", exact=True, folder="format_2")


_WITH_GRADIENT = """relu relu6 silu gelu gelu_erf sigmoid tanh softplus mish hard_sigmoid hard_swish
    leaky_relu elu swish""".split()  # noqa: SIM905


def _training_steps():
    """Only derivatives and `accelerate` write these steps, and keep a value after a step."""
    alphas = {"leaky_relu": [0.25], "elu": [0.5], "swish": [1.5]}

    def function(dy, x):
        def run(name, *operands):
            steps = Step("add"), Step(f"{name}_gradient")
            call = Call(Elementwise(), F32, "native", steps=steps, kept=Kept(1, BF16))
            call, operands = call.join((dy,), [dy, x, *(np.full((1, 1), a, F32) for a in operands)])
            return primitives.bind_all(call, *operands)

        return [run(name, *alphas.get(name, ())) for name in _WITH_GRADIENT]

    def definition(dy, x):
        def slope(name):
            low, high = (oracle.eltwise(name, x + h, *alphas.get(name, ())) for h in (-1e-6, 1e-6))
            return (high - low) / 2e-6

        return [y for name in _WITH_GRADIENT for y in (2 * dy * slope(name), 2 * dy)]

    dy, x = small_integers((4, 6), (4, 6))
    return Program(function, [dy, x + F32.type(0.25)], definition, "elementwise", folder="format_2")


def _column_sums():
    """Only `accelerate` writes this call."""

    def function(x, y):
        call = Call(ColumnSums(range(1, 3)), F32, "native")
        return [
            primitives.bind(each, *operands)
            for each, operands in map(call.join, [(x, None), (x, y)])
        ]

    def definition(x, y):
        return [x.sum((1, 2)), (x * y).sum((1, 2))]

    arguments = small_integers((2, 3, 4, 5), (2, 3, 4, 5))
    return Program(function, arguments, definition, "column_sums", exact=True, folder="format_2")


def _pools():
    """Only `accelerate` writes these calls."""
    pool = Pool(True, (1, 2, 3, 1), (1, 2, 3, 1), ((0, 0),) * 4)

    def function(x):
        largest, operands = Call(pool, F32, "native").join((x,))
        mean, factors = Call(ColumnSums(range(1, 2), 4), F32, "native").join((x, None))
        return primitives.bind(largest, *operands), primitives.bind(mean, *factors)

    def definition(x):
        return x.reshape(2, 2, 2, 2, 3, 5).max((2, 4)), x.mean(1)

    arguments = small_integers((2, 4, 6, 5))
    return Program(
        function, arguments, definition, "column_sums max_pool", exact=True, folder="format_2"
    )


def _concatenation():
    """Only `accelerate` writes this call."""

    def function(x, y):
        call, operands = Call(Concatenation(1, (2, 5)), F32, "native").join((x, y))
        return primitives.bind_all(call, *operands)

    def definition(x, y):
        return np.split(np.concatenate([x, y], 1), [2], 1)

    arguments = small_integers((2, 3, 5), (2, 4, 5))
    return Program(function, arguments, definition, "concatenate", exact=True, folder="format_2")


def _weights_in_groups():
    def function(x, values, scale, zero_point, nibbles, bytes, scales):
        w = xdnn.Quantized(values.astype(jnp.int4), scale, zero_point)
        return [
            xdnn.matmul(x, w, post_ops="relu"),
            xdnn.matmul(x[:, :20], xdnn.Quantized(values, scale), transpose_b=True),
            *(group_oracle.multiply(x, each, scales, 1, 20) for each in (nibbles, bytes)),
            group_oracle.multiply(x, bytes, scales, 1, 20, passes=2),
        ]

    def definition(x, values, scale, zero_point, nibbles, bytes, scales):
        scale, rounded = scale.repeat(32, 0), group_oracle.rounded(x)
        in_4, in_8 = (
            group_oracle.decoded(w[1].astype(U8), scales[1])[:, :20] for w in (nibbles, bytes)
        )
        return [
            np.maximum(x @ ((values - zero_point) * scale), 0),
            x[:, :20] @ (values * scale).T,
            rounded @ in_4,
            rounded @ in_8,
            (rounded + group_oracle.rounded(x - rounded)) @ in_8,
        ]

    (nibbles, scales), (bytes, _) = (group_oracle.stack(2, 64, 20, bits) for bits in (4, 8))
    integers = small_integers((64, 20), (1, 20), dtype=I8)
    arguments = [random((3, 64)), integers[0], random((2, 20)), integers[1], nibbles, bytes, scales]
    targets = "dequantizing_matmul quantizing_matmul"
    return Program(function, arguments, definition, targets, folder="format_2")


PROGRAMS = {
    "convolution": _convolution(),
    "deconvolution": _deconvolution(),
    "depthwise_1d": _depthwise_1d(),
    "volume_in_f64": _volume_in_f64(),
    "three_by_three": _three_by_three(),
    "matmuls": _matmuls(),
    "every_post_op": _every_post_op(),
    "dropout": _dropout(),
    "int8": _int8(),
    "kept_accumulators": _kept_accumulators(),
    "symbolic_batch": _symbolic_batch(),
    "ensemble": _ensemble(),
    "training_steps": _training_steps(),
    "column_sums": _column_sums(),
    "attention": _attention(),
    "concatenation": _concatenation(),
    "pools": _pools(),
    "norms": _norms(),
    "channel_norms": _channel_norms(),
    "elementwise": _elementwise(),
    "weights_in_groups": _weights_in_groups(),
}
