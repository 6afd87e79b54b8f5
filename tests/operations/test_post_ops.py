"""Each post-op's values, special values and derivatives, and chains of them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_xpu_dnn as xdnn
from tests import oracle
from tests.harness import (
    BF16,
    F16,
    F32,
    F64,
    I8,
    I32,
    U8,
    assert_close,
    random,
    randoms,
    through_epilogue,
    with_gradients,
)
from tests.strategies import cases

PARAMETERS = {
    "leaky_relu": (-0.3,),
    "elu": (0.7,),
    "swish": (1.7,),
    "linear": (-2.0, 0.5),
    "clip": (-0.5, 1.5),
    "pow": (0.5, 3.0),
}
ELTWISE = [(name, ()) for name in oracle.ELTWISE] + list(PARAMETERS.items())

PLAIN_JAX = {
    "gelu_erf": functools.partial(jax.nn.gelu, approximate=False),
    "swish": lambda v, alpha=1.0: v * jax.nn.sigmoid(alpha * v),
    "linear": lambda v, alpha=1.0, beta=0.0: alpha * v + beta,
    "pow": lambda v, alpha=1.0, beta=1.0: alpha * v**beta,
}


def plain_jax(name):
    return PLAIN_JAX.get(name) or getattr(jax.nn, name, None) or getattr(jnp, name)


def all_eltwise(v):
    return {
        f"{name}{args}": through_epilogue(v, xdnn.Eltwise(name, *args)) for name, args in ELTWISE
    }


@pytest.mark.parametrize("dtype", [F32, F64, BF16], ids=str)
def test_eltwise_values(backend, dtype):
    v = (np.arange(-64, 65) / 8).astype(dtype)
    expected = {
        f"{name}{args}": oracle.eltwise(name, v, *np.asarray(args, F64 if dtype == F64 else F32))
        for name, args in ELTWISE
    }
    with jax.enable_x64(dtype == F64):
        backend.check(
            all_eltwise, [v], expected, dtype=dtype, slack=1e-13 if dtype == F64 else 1e-6
        )


def test_nan_and_infinities_pass_as_in_plain_jax(backend):
    v = np.float32([np.nan, -np.inf, -1, 0, 1, np.inf])
    backend.check_like(
        all_eltwise,
        lambda v: {f"{name}{args}": plain_jax(name)(v, *args) for name, args in ELTWISE},
        [v],
    )


def test_eltwise_derivatives_to_second_order_with_traced_parameters(native):
    """The points include the kinks, where JAX's choice of derivative must hold."""
    v = np.float32([-3, -0.5, 0, 0.25, 1.5, 3, 6])

    def derivatives(activation):
        def run(v, parameters):
            results = {}
            for name in oracle.ELTWISE:
                point = abs(v) + 0.5 if name in ("log", "sqrt", "pow") else v
                args = parameters.get(name, ())
                function = functools.partial(activation, name)
                first = jax.grad(lambda *a, f=function: f(*a).sum(), range(1 + len(args)))
                results[name] = jax.jvp(first, (point, *args), (point, *args))
            return results

        return run

    native.check_like(
        derivatives(lambda name, v, *args: through_epilogue(v, xdnn.Eltwise(name, *args))),
        derivatives(lambda name, *args: plain_jax(name)(*args)),
        (v, jax.tree.map(np.float32, PARAMETERS)),
    )


def test_binary_values_with_ties_and_nan(backend):
    points = np.float32([np.nan, -np.inf, -2, 0, 0.5, 3, np.inf])
    v, operand = (grid.ravel() for grid in np.meshgrid(points, points))
    with np.errstate(all="ignore"):
        expected = {name: formula(v, operand) for name, formula in oracle.BINARY.items()}
    backend.check(
        lambda v, operand: {x: through_epilogue(v, xdnn.Binary(x, operand)) for x in oracle.BINARY},
        (v, operand),
        expected,
        dtype=F32,
    )


def test_binary_gradients(native):
    formulas = {**oracle.BINARY, "div": jnp.divide, "min": jnp.minimum, "max": jnp.maximum}
    args = np.float32([-1, 0.5, 2, 3]), np.float32([2, 0.5, -1, 4])

    def gradients(binary):
        return lambda *a: {x: with_gradients(functools.partial(binary, x))(*a) for x in formulas}

    native.check_like(
        gradients(lambda name, v, operand: through_epilogue(v, xdnn.Binary(name, operand))),
        gradients(lambda name, v, operand: formulas[name](v, operand).astype(F32)),
        args,
    )


def test_operands_of_any_type_leave_the_result_type_alone(backend, x64):
    v = random((37,))
    operands = [random((37,), t, 1) for t in (BF16, F16, F64, I8, U8)]
    operands += [v > 0, np.arange(37, dtype=I32), np.arange(37), np.arange(37, dtype=np.int16)]
    backend.check(
        lambda v, operands: [through_epilogue(v, xdnn.Binary("sub", x)) for x in operands],
        (v, operands),
        [v - oracle.real(x) for x in operands],
        dtype=F32,
    )


@st.composite
def _post_op(draw, shape, channel_axis):
    """A post-op for a result of this shape, and its formula."""
    kind = draw(st.sampled_from(["binary", "sum", "prelu", "eltwise", "dropout"]))
    sizes = [draw(st.sampled_from([n, 1])) for n in shape]
    operand = random(sizes[draw(st.sampled_from([0, 0, 1, len(shape)])) :], seed=3)
    if kind == "binary":
        name = draw(st.sampled_from(["add", "sub", "mul", "min", "max"]))
        return xdnn.Binary(name, operand), lambda v: oracle.BINARY[name](v, operand)
    if kind == "sum":
        previous = (
            xdnn.Quantized(random(shape, U8), 1 / 64, 100) if draw(st.booleans()) else operand
        )
        return xdnn.Sum(previous, -0.5), lambda v: v - oracle.dequantize(previous) / 2
    if kind == "prelu":
        slope = random([shape[channel_axis]])
        aligned = slope.reshape([-1 if i == channel_axis else 1 for i in range(len(shape))])
        return xdnn.PRelu(slope), lambda v: np.where(v >= 0, v, v * aligned)
    if kind == "eltwise":
        name = draw(st.sampled_from(["relu", "abs", "silu", "hard_swish", "elu"]))
        return xdnn.Eltwise(name), functools.partial(oracle.eltwise, name)
    key = jax.random.key(5)
    keep = oracle.keep(jax.random.bits(key, (2,), np.uint32), 0.5, np.arange(np.prod(shape)))
    return xdnn.Dropout(key, 0.5), lambda v: 2 * v * keep.reshape(shape)


@pytest.mark.parametrize("transposed", [False, True], ids=["convolution", "deconvolution"])
@given(case=cases(), data=st.data())
def test_chains_in_any_order(native, transposed, case, data):
    x, w = randoms(case.y if transposed else case.x, case.w)
    if transposed:
        v = oracle.backward_data(x, w, case.x, **case.geometry)
        layer = functools.partial(xdnn.deconvolution, **case.transposed_options)
    else:
        v = oracle.convolution(x, w, **case.geometry)
        layer = functools.partial(xdnn.convolution, **case.options)
    bias = random(v.shape[-1:])
    v = case.activations(v + bias)
    channel_axis = v.ndim - 1 if case.layout == "channels_last" else 1
    chain = data.draw(st.lists(_post_op(v.shape, channel_axis), min_size=1, max_size=5))
    for _, formula in chain:
        v = formula(v)
    args = case.activations(x), case.weights(w), bias, [op for op, _ in chain]
    native.check(lambda x, w, bias, ops: layer(x, w, bias, post_ops=ops), args, v, slack=1e-4)


@pytest.mark.parametrize("width", [40, 1100])
def test_a_batch_norm_is_not_reassociated(backend, width):
    """`v * scale - mean * scale` would lose the small difference, or overflow and give NaN."""
    rows = [
        (2**24 - 1, 2**24 - 2, 3, 0.5, 3.5),
        (3e38, 3e38, 4, 1, 1),
        (1, 2, np.inf, 1, -np.inf),
        (np.inf, 1, -2, 1, -np.inf),
        (2, 2, np.inf, 1, np.nan),
    ]
    v, *operands, expected = (np.resize(np.array(x, F32), width) for x in zip(*rows, strict=True))

    def normalized(v, *operands):
        return through_epilogue(v, *map(xdnn.Binary, ("sub", "mul", "add"), operands))

    backend.check(normalized, [v, *operands], expected, slack=0)


@pytest.mark.parametrize("names", ["mul add", "mul mul add", "add sub mul add"])
def test_the_width_of_a_row_changes_no_bit(native, names):
    """The CPU's epilogue has other loops for wide tasks, and the threads decide that width."""
    v, *operands = randoms(*[(1100,)] * (1 + len(names.split())))

    def both(v, *operands):
        def first(width):
            values = [x[:width] for x in operands]
            if names == "mul mul add":
                values[1] = values[1][0]
            return through_epilogue(v[:width], *map(xdnn.Binary, names.split(), values))

        return first(1000), first(1100)[:1000]

    for narrow, wide in native.results(both, v, *operands).values():
        np.testing.assert_array_equal(narrow, wide)


def test_a_long_chain(backend):
    v = random((50,))
    chain = [xdnn.Eltwise("linear", -1.0, 0.25), "abs"] * 20
    expected = functools.reduce(lambda v, _: abs(0.25 - v), range(20), oracle.real(v))
    backend.check(lambda v: through_epilogue(v, *chain), [v], expected)


@pytest.mark.parametrize("last", ["relu", "sigmoid"])
def test_gradients_reach_every_operand_of_a_chain(backend, last):
    args = randoms((2, 3, 4), (5, 3, 1), (5,), (5,), (2, 5, 4), (), (2, 1, 4))

    def ours(x, w, bias, slope, previous, scale, factor):
        chain = [xdnn.PRelu(slope), xdnn.Sum(previous, scale), xdnn.PRelu(factor), last]
        short = [xdnn.Sum(previous, scale), xdnn.Binary("mul", -2), last]
        layer = functools.partial(xdnn.convolution, x, w, bias, layout="channels_first")
        return layer(post_ops=chain) + layer(post_ops=short)

    def stock(x, w, bias, slope, previous, scale, factor):
        v = jnp.einsum("ncs,oc->nos", x, w[..., 0]) + bias[:, None]
        chain = jax.nn.leaky_relu(jax.nn.leaky_relu(v, slope[:, None]) + scale * previous, factor)
        return plain_jax(last)(chain) + plain_jax(last)(-2 * (v + scale * previous))

    backend.check_like(with_gradients(ours), with_gradients(stock), args)


def test_sum_leaves_the_callers_array_intact(backend):
    a, previous = map(jnp.asarray, randoms((8, 8), (8, 8)))
    before = np.array(previous)
    assert_close(xdnn.matmul(a, a, post_ops=xdnn.Sum(previous)), oracle.real(a) @ a + before)
    np.testing.assert_array_equal(previous, before)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_narrow_results_round_half_to_even(backend, dtype):
    grid = np.arange(0, 0x7BFF if dtype == F16 else 0x7F7F, dtype=np.uint16)[
        0 if dtype == F16 else 128 :
    ]
    low, high = (oracle.real(bits.view(dtype)) for bits in (grid, grid + 1))
    ties = ((low + high) / 2).astype(F32)
    v = np.concatenate(
        [
            ties,
            -np.nextafter(ties, 0),
            np.nextafter(ties, np.inf),
            np.float32([np.nan, np.inf, 3.4e38]),
        ]
    )
    with np.errstate(over="ignore"):
        expected = oracle.real(v.astype(dtype))
    for label, y in backend.results(lambda v: through_epilogue(v, out_dtype=dtype), v).items():
        np.testing.assert_array_equal(oracle.real(y), expected, label)


@pytest.mark.parametrize("dtype", [I8, U8, I32], ids=str)
def test_integer_results_round_half_to_even_and_saturate(backend, dtype):
    v = np.float32([*np.arange(-260, 520) / 2, np.nan, np.inf, -np.inf, 2.0**31, -3e9, 1e20])
    expected = oracle.requantize(oracle.real(v), 1, 0, dtype)
    backend.check(lambda v: through_epilogue(v, out_dtype=dtype), [v], expected, dtype=dtype)
