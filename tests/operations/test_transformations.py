"""Derivatives of each mode and order, `vmap`, `scan` and `remat`, alone and composed."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.test_util import check_grads

import jax_xpu_dnn as xdnn
from tests.harness import BF16, F32, F64, I8, U8, Backend, random, randoms, with_gradients

GEOMETRY = {"stride": 2, "padding": [(1, 2)], "dilation": 2, "groups": 2}
X, W, Y = (2, 7, 4), (3, 2, 6), (2, 3, 6)


def stock_convolution(x, w):
    return lax.conv_general_dilated(x, w, [2], [(1, 2)], None, [2], ("NWC", "WIO", "NWC"), 2)


def _stock_data(dy, w):
    return jax.vjp(lambda x: stock_convolution(x, w), jnp.zeros(X, w.dtype))[1](dy)[0]


def _stock_weights(dy, x):
    return jax.vjp(lambda w: stock_convolution(x, w), jnp.zeros(W, x.dtype))[1](dy)[0]


def fused_layer(x, w, bias, residual):
    return xdnn.convolution(x, w, bias, **GEOMETRY, post_ops=[xdnn.Sum(residual), "gelu"])


def stock_layer(x, w, bias, residual):
    return jax.nn.gelu(stock_convolution(x, w) + bias + residual)


# Ours, the same in plain JAX, and the operands' shapes.
OPERATIONS = {
    "convolution": (functools.partial(xdnn.convolution, **GEOMETRY), stock_convolution, [X, W]),
    "deconvolution": (
        functools.partial(xdnn.deconvolution, **GEOMETRY, output_padding=1),
        _stock_data,
        [Y, W],
    ),
    "backward_weights": (
        lambda dy, x: xdnn.convolution_backward_weights(dy, x, W, **GEOMETRY)[0],
        _stock_weights,
        [Y, X],
    ),
    "matmul": (xdnn.matmul, jnp.matmul, [(2, 1, 3, 4), (3, 4, 5)]),
    "fused_convolution": (fused_layer, stock_layer, [X, W, (6,), Y]),
    "fused_matmul": (
        lambda a, b, bias, gate: xdnn.matmul(
            a, b, bias, post_ops=["tanh", xdnn.Binary("mul", gate)]
        ),
        lambda a, b, bias, gate: jnp.tanh(a @ b + bias) * gate,
        [(3, 4), (4, 5), (5,), (3, 1)],
    ),
}


@pytest.mark.cpu_kernels("finite differences need float64")
@pytest.mark.parametrize("name", OPERATIONS)
def test_both_modes_to_second_order(native, x64, name):
    ours, _, shapes = OPERATIONS[name]
    check_grads(jax.jit(ours), randoms(*shapes, dtype=F64), order=2, modes=("fwd", "rev"))


@pytest.mark.parametrize("name", OPERATIONS)
def test_vmap_over_each_operand_and_axis(backend, name):
    ours, stock, shapes = OPERATIONS[name]
    stacks = randoms(*((3, *shape) for shape in shapes))
    alone = [
        tuple(axis if i == mapped else None for i in range(len(shapes)))
        for mapped, shape in enumerate(shapes)
        for axis in (range(len(shape) + 1) if backend.name != "xla" else [1])
    ]
    choices = [*alone, tuple(i % 2 for i in range(len(shapes)))]

    def mapped(*stacks):
        return [
            jax.vmap(ours, axes)(
                *(
                    x[0] if axis is None else jnp.moveaxis(x, 0, axis)
                    for x, axis in zip(stacks, axes, strict=True)
                )
            )
            for axes in choices
        ]

    one = jax.jit(stock)
    expected = [
        np.stack(
            [
                one(*(x[0 if axis is None else i] for x, axis in zip(stacks, axes, strict=True)))
                for i in range(3)
            ]
        )
        for axes in choices
    ]
    backend.check(mapped, stacks, expected)


@pytest.mark.parametrize("name", ["convolution", "deconvolution", "backward_weights", "matmul"])
def test_gradients_of_nested_vmaps_sum_over_shared_axes(native, name):
    *functions, (lhs, rhs) = OPERATIONS[name]

    def nested(function):
        return with_gradients(jax.vmap(jax.vmap(function, (0, None)), (None, 1), 2))

    native.check_like(*map(nested, functions), randoms((3, *lhs), (rhs[0], 2, *rhs[1:])))


def _loss(layer):
    return lambda *args: jnp.sin(layer(*args)).sum()


def _scanned(layer):
    def run(x, w, bias, residual):
        def step(carry, scale):
            return layer(x * scale, w, bias, carry), None

        return lax.scan(step, residual, jnp.array([1.0, -0.5]))[0]

    return run


def _per_example(function):
    return lambda x, *others: jax.vmap(lambda x: function(x, *others))(jnp.stack([x, -x, x / 2]))


COMPOSITIONS = {
    "jvp": lambda f: lambda *args: jax.jvp(f, args, args),
    "jacfwd": lambda f: jax.jacfwd(f, 1),
    "jacrev": lambda f: jax.jacrev(f, 0),
    "hessian": lambda f: jax.hessian(_loss(f), (1, 2)),
    "grad_of_grad": lambda f: jax.grad(_loss(jax.grad(_loss(f))), (0, 1)),
    "vmap_of_grad": lambda f: _per_example(jax.grad(_loss(f), (0, 1, 2))),
    "grad_of_vmap": lambda f: with_gradients(_per_example(f)),
    "grad_of_scan_of_remat": lambda f: with_gradients(_scanned(jax.checkpoint(f))),
    "vmap_of_hessian_of_scan": lambda f: _per_example(jax.hessian(_loss(_scanned(jax.jit(f))), 2)),
}


@pytest.mark.parametrize("name", COMPOSITIONS)
def test_compositions_of_a_fused_layer(native, name):
    transform = COMPOSITIONS[name]
    native.check_like(transform(fused_layer), transform(stock_layer), randoms(X, W, (6,), Y))


@pytest.mark.parametrize("name", ["jvp", "jacfwd", "hessian"])
def test_forward_mode_on_xla(name):
    functions = map(COMPOSITIONS[name], (fused_layer, stock_layer))
    Backend("xla").check_like(*functions, randoms(X, W, (6,), Y))


def test_eager_gradients(backend):
    args = randoms(X, W, (6,), Y)
    eager = jax.grad(_loss(fused_layer), (0, 1, 2, 3))(*args)
    backend.check(jax.grad(_loss(stock_layer), (0, 1, 2, 3)), args, eager)


def test_vmap_of_grad_of_a_3d_deconvolution_to_one_channel(native):
    x, w = randoms((2, 1, 3, 3, 3, 64), (3, 3, 3, 1, 64))

    def per_example(layer):
        return jax.vmap(with_gradients(layer), (0, None))

    native.check_like(
        per_example(functools.partial(xdnn.deconvolution, stride=2)),
        per_example(
            lambda x, w: lax.conv_transpose(x, w, (2, 2, 2), "VALID", transpose_kernel=True)
        ),
        (x, w),
    )


def test_each_gradient_has_its_operands_type(backend):
    args = random(X, BF16), random(W, F32), random((6,), np.float16), random(Y, BF16)

    def stock(*args):
        return stock_layer(*(x.astype(F32) for x in args))

    backend.check_like(with_gradients(fused_layer), with_gradients(stock), args, slack=1e-2)


@pytest.mark.parametrize("mapped", range(6))
@pytest.mark.parametrize("operation", ["convolution", "matmul"])
def test_vmap_over_each_part_of_quantized_operands(native, operation, mapped):
    ours, stock, shapes = OPERATIONS[operation]
    parts = [
        *(random((3, *shapes[0]), U8), random((3,)), random((3,), U8)),
        *(random((3, *shapes[1]), I8), random((3, shapes[1][-1])), random((3, shapes[1][-1]), I8)),
    ]
    parts = [x if i == mapped else x[0] for i, x in enumerate(parts)]
    axes = [0 if i == mapped else None for i in range(6)]

    def real(values, scale, zero_point):
        return (values.astype(F32) - zero_point) * scale

    native.check_like(
        jax.vmap(lambda *p: ours(xdnn.Quantized(*p[:3]), xdnn.Quantized(*p[3:])), axes),
        jax.vmap(lambda *p: stock(real(*p[:3]), real(*p[3:])), axes),
        parts,
    )


@pytest.mark.cpu_kernels("float64")
def test_an_input_that_float64_weights_share_has_its_gradient_rounded_once(backend, x64):
    weights = np.array([1 + 2.0**-30, -1]).reshape(2, 1, 1, 1)

    def loss(x):
        return jax.vmap(functools.partial(xdnn.convolution, x))(weights).sum()

    backend.check(jax.grad(loss), (np.ones((1, 3, 1), F32),), np.full((1, 3, 1), 2.0**-30), slack=0)
