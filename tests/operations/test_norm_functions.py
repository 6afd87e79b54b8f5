"""`layer_norm` and `rms_norm`: arguments, derivatives and transformations, against NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_xpu_dnn as xdnn
from tests import oracle
from tests.harness import BF16, F16, F32, F64, Backend, assert_close, custom_calls, random, randoms

pytestmark = pytest.mark.blocks
BOTH = pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])


def expected(name, x, scale=1.0, bias=0.0, axis=-1, epsilon=1e-5, xp=np):
    if xp is np:
        x, scale, bias = map(oracle.real, (x, scale, bias))
    centred = x - x.mean(axis, keepdims=True) if name == "layer_norm" else x
    return centred / xp.sqrt((centred**2).mean(axis, keepdims=True) + epsilon) * scale + bias


def in_float64(function, *args):
    with jax.enable_x64(True):
        return jax.device_get(jax.jit(function)(*map(oracle.real, args)))


@BOTH
@pytest.mark.parametrize("dtype", [F32, BF16, F16])
def test_values_in_each_type(backend, name, dtype):
    x, (scale, bias) = random((3, 5, 37), dtype), randoms((37,), (37,))
    x[0, 0], x[0, 1] = 0, 3
    norm = getattr(xdnn, name)
    backend.check(norm, (x, scale, bias), expected(name, x, scale, bias), dtype=dtype)
    wide = functools.partial(norm, epsilon=np.float32(0.5), out_dtype="float32")
    backend.check(wide, (x,), expected(name, x, epsilon=0.5), dtype=F32)


@pytest.mark.parametrize(
    ("axis", "given", "broadcasts_as"),
    [
        ((1, 2), (4, 6), (4, 6)),
        ([-1, 0], (3, 6), (3, 1, 6)),
        (np.int64(1), (4,), (4, 1)),
        (-1, (4, 6), (4, 6)),
        (-1, (3, 1, 6), (3, 1, 6)),
        ((1, 2), (6,), (6,)),
        (-1, (), ()),
    ],
)
def test_axes_and_shapes_of_the_scale(backend, axis, given, broadcasts_as):
    x, scale = randoms((3, 4, 6), given)
    axes = tuple(np.atleast_1d(axis))
    wanted = expected("layer_norm", x, scale.reshape(broadcasts_as), 2, axes)
    backend.check(lambda x, scale: xdnn.layer_norm(x, scale, 2, axis=axis), (x, scale), wanted)


def test_post_ops_take_operands_in_the_callers_layout(backend):
    x, other = randoms((3, 4, 6), (3, 1, 6))
    wanted = np.maximum(expected("rms_norm", x, axis=1) * other, 0)
    post_ops = [xdnn.Binary("mul", other), "relu"]
    backend.check(lambda x: xdnn.rms_norm(x, axis=1, post_ops=post_ops), (x,), wanted)


def test_the_sum_with_a_residual_is_rounded_before_it_is_normalised(native):
    x, residual = randoms((5, 40), (5, 40), dtype=BF16)
    total = x + residual
    wanted = expected("layer_norm", total), total
    native.check(lambda x, r: xdnn.layer_norm(x, residual=r), (x, residual), wanted, dtype=BF16)


def block(name, ours, post_op, x, residual, scale, bias):
    """A loss that uses both results of a norm."""
    if ours:
        y, total = getattr(xdnn, name)(x, scale, bias, residual=residual, post_ops=post_op)
    else:
        total = x + residual
        y = expected(name, total, scale, bias, xp=jnp)
        y = getattr(jax.nn, post_op)(y) if post_op else y
    return (jnp.sin(y) * jnp.arange(y.shape[-1])).sum() + jnp.cos(total).sum()


def _tangent(loss):
    return lambda *args: jax.jvp(loss, args, tuple(map(jnp.cos, args)))


def _gradient(loss):
    return jax.grad(loss, (0, 1, 2, 3))


TRANSFORMATIONS = {
    "grad": _gradient,
    "grad of the residual alone": lambda loss: jax.grad(loss, 1),
    "grad of the bias alone": lambda loss: jax.grad(loss, 3),
    "jvp": _tangent,
    "jvp of grad": lambda loss: _tangent(_gradient(loss)),
    "grad of jvp": lambda loss: _gradient(lambda *args: _tangent(loss)(*args)[1]),
    "hessian": lambda loss: jax.hessian(loss, 2),
    "grad of remat": lambda loss: _gradient(jax.checkpoint(loss)),
    "grad for each example": lambda loss: jax.vmap(_gradient(loss), (1, 1, None, None)),
}


@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
@pytest.mark.parametrize(("name", "post_op"), [("layer_norm", "gelu"), ("rms_norm", None)])
def test_derivatives(backend, name, post_op, transformation):
    args = randoms((2, 3, 9), (2, 3, 9), (9,), (9,))
    ours, plain = (
        TRANSFORMATIONS[transformation](functools.partial(block, name, is_ours, post_op))
        for is_ours in (True, False)
    )
    backend.check(ours, args, in_float64(plain, *args))


@pytest.mark.parametrize("mapped", range(4))
def test_gradient_of_vmap_over_each_input(native, mapped):
    shapes = [(3, 8), (3, 8), (8,), (3, 1)]
    shapes[mapped] += (2,)
    args, axes = randoms(*shapes), [-1 if index == mapped else None for index in range(4)]

    def gradient(is_ours):
        each = jax.vmap(functools.partial(block, "layer_norm", is_ours, "relu"), axes)
        return _gradient(lambda *args: (each(*args) * jnp.arange(1, 3)).sum())

    native.check(gradient(True), args, in_float64(gradient(False), *args))


def test_it_transposes_in_its_scale(backend):
    x, ct = randoms((5, 8), (5, 8))

    def transposed(ct):
        return jax.linear_transpose(lambda scale: xdnn.rms_norm(x, scale), x[0])(ct)

    backend.check(transposed, (ct,), [(expected("rms_norm", x) * ct).sum(0)])


@pytest.mark.parametrize("shape", [(0, 8), (3, 0)])
def test_empty_arrays(backend, shape):
    gradient = jax.grad(lambda *args: xdnn.layer_norm(*args).sum(), (0, 1, 2))
    args = randoms(shape, shape[1:], shape[1:])
    backend.check(gradient, args, [np.zeros(x.shape) for x in args])


@BOTH
def test_training_runs_two_kernels_and_explain_lists_them(native, name):
    args = randoms((6, 16), (16,), (16,))
    gradient = jax.value_and_grad(lambda *x: (getattr(xdnn, name)(*x) ** 2).sum(), (0, 1, 2))
    assert len(custom_calls(native.compile(gradient, *args))) == 2
    shapes = ((6, 16), (16,), (6, 16))
    assert [(x.op, x.shapes, x.backend) for x in xdnn.explain(gradient)(*args)] == [
        (name, shapes, native.name),
        (f"{name}_backward", shapes, native.name),
    ]


def test_an_unused_sum_is_not_written(native):
    x = random((6, 16))
    (call,) = custom_calls(native.compile(lambda x: xdnn.layer_norm(x, residual=x)[0], x))
    assert "keep_sum = false" in call


def test_float64_runs_in_xla_and_a_named_backend_refuses_it(x64):
    x = random((4, 8), F64)
    assert_close(xdnn.layer_norm(x), expected("layer_norm", x))
    with pytest.raises(ValueError, match="cannot run layer_norm: its kernels have no float64"):
        Backend("native").compile(xdnn.layer_norm, x)


def test_a_platform_without_the_kernel_raises_only_under_a_named_backend():
    x = random((512, 512))
    lower = functools.partial(jax.stages.Traced.lower, lowering_platforms=("tpu",))
    with xdnn.use_backend("native"), pytest.raises(ValueError, match="cannot run rms_norm"):
        lower(jax.jit(xdnn.rms_norm).trace(x))
    portable = jax.export.export(jax.jit(xdnn.rms_norm), platforms=("cpu", "cuda"))(x)
    assert "custom_call @jax_xpu_dnn" not in portable.mlir_module()
    assert_close(portable.call(x), expected("rms_norm", x))


def test_accelerate_keeps_a_python_epsilon_static():
    x = random((4, 8))
    norm = xdnn.accelerate(lambda x, epsilon: xdnn.layer_norm(x, epsilon=epsilon))
    for epsilon in (0.5, 2.0):
        assert_close(norm(x, epsilon), expected("layer_norm", x, epsilon=epsilon))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"x": np.ones((2, 4), np.int32)}, TypeError, "the type of x must be one of"),
        ({"x": np.float32(1)}, ValueError, "axis=-1 is out of range for x, which has 0 axes"),
        ({"axis": 2}, ValueError, "axis=2 is out of range"),
        ({"axis": (1, -1)}, ValueError, r"axis=\(1, -1\) must name .* none twice"),
        ({"axis": ()}, ValueError, "at least one axis"),
        ({"axis": None}, TypeError, "axis must hold static integers, not None"),
        ({"scale": np.ones(3)}, ValueError, r"scale has shape \(3,\).*normalised axes, \(4,\)"),
        ({"bias": np.ones((1, 2, 4))}, ValueError, r"bias has shape \(1, 2, 4\)"),
        ({"scale": 1j}, TypeError, "scale must hold real numbers"),
        ({"residual": np.ones(4)}, ValueError, r"residual has shape \(4,\)"),
        ({"residual": np.ones((2, 4), BF16)}, ValueError, "type bfloat16, but must have"),
        ({"epsilon": -1e-5}, ValueError, "epsilon must be finite and at least 0, not -1e-05"),
        ({"epsilon": np.nan}, ValueError, "epsilon must be finite"),
        ({"epsilon": [1.0]}, TypeError, "epsilon must be a number"),
        ({"epsilon": None}, TypeError, "epsilon must be"),
        ({"out_dtype": jnp.int8}, TypeError, "out_dtype must be one of"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        xdnn.layer_norm(**{"x": np.ones((2, 4))} | options)
