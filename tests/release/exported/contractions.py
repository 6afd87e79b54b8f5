"""The saved convolutions and matmuls, with their steps."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np

import jax_xpu_dnn as xdnn
from tests import oracle
from tests.harness import BF16, F16, F32, F64, I8, I32, U8, random, randoms
from tests.quantization import group_oracle
from tests.release.exported.program import Program, small_integers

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
    "weights_in_groups": _weights_in_groups(),
}
