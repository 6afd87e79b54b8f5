"""The replacements for lax's functions give lax's values, types and gradients."""

import functools
import inspect

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

import jax_xpu_dnn as xdnn
from tests import oracle
from tests.cases import Case
from tests.harness import (
    BF16,
    F16,
    F32,
    I8,
    I32,
    U8,
    Backend,
    custom_calls,
    random,
    randoms,
    with_gradients,
)

NHWC = ("NHWC", "HWIO", "NHWC")


def both(name, *args, **options):
    """Our function and lax's, as functions of the two operands."""
    return [
        lambda lhs, rhs, module=module: getattr(module, name)(lhs, rhs, *args, **options)
        for module in (xdnn, lax)
    ]


@pytest.mark.parametrize("name", ["conv_general_dilated", "conv_transpose", "dot_general"])
def test_signatures_hold_all_of_lax(name):
    ours, stock = (list(inspect.signature(getattr(m, name)).parameters) for m in (xdnn, lax))
    assert ours[: len(stock)] == stock


@given(data=st.data())
def test_any_convolution(native, data):
    """lax is no oracle for negative padding, so NumPy spells out its definition."""
    draw = data.draw
    rank = draw(st.sampled_from([2, 1, 3, 0]))
    size, kernel, stride, holes, dilation = (
        draw(st.tuples(*[st.integers(1, most)] * rank)) for most in (6, 3, 3, 3, 2)
    )
    spread = [(n - 1) * h + 1 for n, h in zip(size, holes, strict=True)]
    padding = []
    for n, k, d in zip(spread, kernel, dilation, strict=True):
        low = draw(st.integers(-1, 3))
        padding.append((low, max(draw(st.integers(1 - n, 3)), d * (k - 1) + 1 - n - low)))
    feature_groups, batch_groups = draw(st.sampled_from([(1, 1), (2, 1), (1, 3), (3, 1), (1, 2)]))
    groups, channels = feature_groups * batch_groups, draw(st.integers(1, 3))
    x, w = randoms(
        (2 * batch_groups, *size, channels * feature_groups), (*kernel, channels, 2 * groups)
    )

    dilated = np.zeros((len(x), *spread, x.shape[-1]))
    dilated[:, *(slice(None, None, h) for h in holes)] = x
    dilated = np.concatenate(np.split(dilated, batch_groups), -1)
    y = oracle.convolution(
        dilated, w, stride=stride, padding=padding, dilation=dilation, groups=groups
    )

    axes = "XYZ"[:rank]
    canonical = f"N{axes}C", f"{axes}IO", f"N{axes}C"
    numbers = tuple("".join(draw(st.permutations(letters))) for letters in canonical)
    # lax takes the order of the strides from that of the kernel's letters.
    renaming = str.maketrans("".join(x for x in numbers[1] if x in axes), axes)
    numbers = tuple(letters.translate(renaming) for letters in numbers)
    x, w, y = (
        np.einsum(f"{a}->{b}", array)
        for a, b, array in zip(canonical, numbers, (x, w, y), strict=True)
    )
    ours, _ = both(
        "conv_general_dilated",
        stride,
        padding,
        holes,
        dilation,
        numbers,
        feature_groups,
        batch_groups,
    )
    assert len(custom_calls(native.compile(ours, x, w))) == 1
    native.check(ours, (x, w), y, dtype=F32)


@pytest.mark.parametrize(
    ("shapes", "args"),
    [
        ([(2, 3, 8, 7), (4, 3, 3, 2)], [(2, 1), "SAME"]),
        ([(2, 3, 9), (4, 3, 2)], [[2], "SAME_LOWER"]),
        ([(2, 3, 9), (4, 3, 3)], [(1,), "valid", None, (2,)]),
        ([(2, 3, 2), (4, 3, 3)], [(1,), "VALID"]),
        ([(2, 5, 4, 6), (3, 3, 2, 9)], [(2, 3), [(2, 1), (0, 2)], (3, 2), None, NHWC, 3]),
        ([(4, 5, 4, 3), (2, 2, 3, 6)], [(1, 1), "SAME", None, None, NHWC, 1, 2]),
        (
            [(5, 2, 3), (2, 4, 3)],
            [(1,), [(1, 1)], None, None, lax.ConvDimensionNumbers((1, 2, 0), (1, 2, 0), (2, 0, 1))],
        ),
    ],
    ids=[
        "default",
        "same_lower",
        "dilated",
        "empty",
        "holes_and_stride",
        "batch_groups",
        "numbers",
    ],
)
def test_convolution_gradients(backend, shapes, args):
    backend.check_like(*map(with_gradients, both("conv_general_dilated", *args)), randoms(*shapes))


@pytest.mark.parametrize("transpose_kernel", [False, True])
@pytest.mark.parametrize(
    ("kernel", "args"),
    [
        ((3, 4), [(2, 2), "SAME"]),
        ((2, 3), [(3, 2), "VALID"]),
        ((2, 3), [(3, 2), "SAME", (1, 2)]),
        ((3,), [(2,), [(1, 3)]]),
        ((2, 2, 3), [(1, 2, 2), "SAME"]),
    ],
    ids=str,
)
def test_conv_transpose(backend, kernel, args, transpose_kernel):
    operands = randoms(
        (2, *[4] * len(kernel), 3), (*kernel, *((5, 3) if transpose_kernel else (3, 5)))
    )
    functions = both("conv_transpose", *args, transpose_kernel=transpose_kernel)
    backend.check_like(*map(with_gradients, functions), operands)


@pytest.mark.parametrize("padding", ["SAME", "VALID", [(1, 0), (0, 2)]], ids=str)
def test_conv_transpose_with_consistent_padding_and_channels_first(backend, padding):
    numbers = ("NCHW", "IOHW", "NCHW")
    functions = both("conv_transpose", (2, 3), padding, None, numbers, use_consistent_padding=True)
    backend.check_like(*functions, randoms((2, 3, 4, 5), (3, 6, 3, 4)))


@pytest.mark.parametrize("transpose_kernel", [False, True])
def test_conv_transpose_with_groups(backend, transpose_kernel):
    options = {"strides": (2,), "padding": "SAME", "transpose_kernel": transpose_kernel}

    def each_group(x, w):
        pairs = zip(jnp.split(x, 2, -1), jnp.split(w, 2, -1), strict=True)
        return jnp.concatenate([lax.conv_transpose(*pair, **options) for pair in pairs], -1)

    ours = functools.partial(xdnn.conv_transpose, **options, feature_group_count=2)
    operands = randoms((2, 5, 6), (3, 4, 6) if transpose_kernel else (3, 3, 8))
    backend.check_like(ours, each_group, operands)


@given(data=st.data())
def test_any_dot_general(native, data):
    draw = data.draw
    batch, summed, left, right = (
        letters[: draw(st.sampled_from([1, 2, 0]))] for letters in ("ab", "kl", "mn", "pq")
    )
    sizes = {letter: draw(st.integers(1, 5)) for letter in batch + summed + left + right}
    lhs, rhs = ("".join(draw(st.permutations(batch + summed + own))) for own in (left, right))
    a, b = randoms(*([sizes[letter] for letter in labels] for labels in (lhs, rhs)))
    result = batch + "".join(x for x in lhs + rhs if x in left + right)
    numbers = [
        [[side.index(x) for x in shared] for side in (lhs, rhs)] for shared in (summed, batch)
    ]
    dy = oracle.real(random([sizes[letter] for letter in result], seed=99))
    expected = (
        np.einsum(f"{lhs},{rhs}->{result}", oracle.real(a), b),
        np.einsum(f"{result},{rhs}->{lhs}", dy, b),
        np.einsum(f"{lhs},{result}->{rhs}", a, dy),
    )
    native.check(with_gradients(both("dot_general", numbers)[0]), (a, b), expected, dtype=F32)


@pytest.mark.parametrize(
    ("dtype", "preferred"),
    [(BF16, None), (BF16, F32), (F16, F32), (I8, None), (I8, I32), (U8, None)],
    ids=str,
)
def test_result_types_are_those_of_lax(backend, dtype, preferred):
    case = Case((2, 5, 5, 3), 4)
    x, w = randoms(case.x, case.w, dtype=dtype)
    result = preferred or dtype

    def products(x, w):
        return (
            xdnn.dot_general(x, w, (((3,), (2,)), ((), ())), None, preferred),
            xdnn.conv_general_dilated(
                x, w, (1, 1), "VALID", dimension_numbers=NHWC, preferred_element_type=preferred
            ),
        )

    expected = [
        np.tensordot(oracle.real(x), oracle.real(w), (3, 2)),
        oracle.convolution(x, w, **case.geometry),
    ]
    if jnp.issubdtype(result, jnp.integer):
        expected = [sums.astype(np.int64).astype(result) for sums in expected]
    backend.check(products, (x, w), expected, dtype=result)


def test_einsum_takes_our_dot_general(backend):
    einsum = functools.partial(jnp.einsum, "bqhd,bkhd->bhqk")
    ours = functools.partial(einsum, _dot_general=xdnn.dot_general)
    backend.check_like(ours, einsum, randoms((2, 5, 3, 8), (2, 6, 3, 8)))


@pytest.mark.parametrize("dtype", [np.complex64, np.int32])
def test_auto_accepts_what_only_lax_runs_and_native_refuses_it(dtype):
    a = np.arange(9).reshape(3, 3).astype(dtype)
    ours, _ = both("dot_general", (((1,), (0,)), ((), ())))
    np.testing.assert_array_equal(Backend("auto").results(ours, a, a)["auto"], a @ a)
    with pytest.raises(ValueError, match=np.dtype(dtype).name):
        Backend("native").compile(ours, a, a)
