"""Each limit of docs/limits.md from both sides, and the counts that have none."""

import functools

import jax
import numpy as np
import pytest
from jax import lax

import jax_xpu_dnn as xdnn
from tests import oracle
from tests.cases import Case, check_float_passes, check_integer_passes, three_passes
from tests.harness import F32, Backend, custom_calls, random, randoms, through_epilogue

AUTO = Backend("auto")

# What the error says, a case at the limit and one just beyond it.
KERNEL_LIMITS = {
    "spatial_axes": (
        "4 spatial axes, and the limit is 3",
        Case((1, 3, 4, 3, 8), 9, kernel=2),
        Case((1, 3, 4, 3, 4, 8), 9, kernel=2),
    ),
    **{
        name: (r"the limit is 2\*\*40", case(2**40), case(2**40 + 2))
        for name, case in {
            "stride": lambda n: Case((2, 5, 40), 40, stride=n // 2, padding=((n // 2, 0),)),
            "dilation": lambda n: Case((2, 5, 40), 40, 2, padding=((n // 2, 0),), dilation=n // 2),
            "padding": lambda n: Case((2, 5, 40), 40, padding=((n, -n),)),
            "cropping": lambda n: Case((2, 5, 40), 40, padding=((-n, n),)),
        }.items()
    },
}


def _shapes(*shapes):
    return [jax.ShapeDtypeStruct(shape, F32) for shape in shapes]


@pytest.mark.parametrize("name", KERNEL_LIMITS)
def test_our_kernels_run_at_a_limit_and_refuse_more_while_tracing(native, name):
    message, within, beyond = KERNEL_LIMITS[name]
    check_float_passes(native, within)
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(three_passes(beyond), *_shapes(beyond.x, beyond.w, beyond.y))


@pytest.mark.parametrize("name", KERNEL_LIMITS)
def test_auto_gives_xla_what_lies_beyond(name):
    *_, case = KERNEL_LIMITS[name]
    assert not custom_calls(AUTO.compile(three_passes(case), *_shapes(case.x, case.w, case.y)))
    check_float_passes(AUTO, case)
    check_integer_passes(AUTO, case)


def test_auto_takes_a_geometry_past_64_bits():
    (x, w), far = randoms((2, 5, 4), (2, 4, 3)), 2**70
    layer = functools.partial(xdnn.convolution, dilation=far, padding=[(far, 0)])
    AUTO.check(layer, (x, w), oracle.real(x) @ oracle.real(w[1]))


def test_large_strides_over_a_dilated_input_are_left_to_lax(native):
    x, w = randoms((2, 3, 4), (1, 4, 5))

    def layer(step):
        numbers = ("NWC", "WIO", "NWC")
        return lambda x, w: xdnn.conv_general_dilated(x, w, [step], [(0, 0)], [step], None, numbers)

    expected = oracle.real(x) @ oracle.real(w[0])
    native.check(layer(4096), (x, w), expected)
    AUTO.check(layer(4097), (x, w), expected)
    with pytest.raises(ValueError, match=r"window_strides=\(4097,\).*limit.* is 4096"):
        jax.eval_shape(layer(4097), x, w)


# Each has one array of 2**28 * n elements, zeros aside.
OVERFLOWS = {
    "product": lambda n: (xdnn.matmul, (2**28, 1), (1, n)),
    "broadcast": lambda n: (xdnn.matmul, (2**28, 1, 1, 1), (n, 1, 1)),
    "empty": lambda n: (xdnn.matmul, (0, 2**28, n), (n, 1)),
    "vmap": lambda n: (jax.vmap(xdnn.matmul, (0, None)), (2**28, 1), (1, n)),
    "fused": lambda n: (functools.partial(xdnn.matmul, post_ops="relu"), (2**28, 1), (1, n)),
    "padding": lambda n: (
        functools.partial(xdnn.convolution, padding=[(0, 2**28 - 1), (0, n - 1)]),
        (1, 1, 1, 1),
        (1, 1, 1, 1),
    ),
    "output_padding": lambda n: (
        functools.partial(xdnn.deconvolution, output_padding=(2**28 - 1, n - 1)),
        (1, 1, 1, 1),
        (1, 1, 1, 1),
    ),
    "drop_in": lambda n: (
        functools.partial(xdnn.dot_general, dimension_numbers=(((), ()), ((), ()))),
        (2**28,),
        (n,),
    ),
}


@pytest.mark.parametrize("name", OVERFLOWS)
def test_sizes_whose_product_overflows_are_refused_while_tracing(backend, name):
    def trace(n):
        function, *shapes = OVERFLOWS[name](n)
        return jax.eval_shape(function, *_shapes(*shapes))

    assert 2**28 in trace(2**28).shape
    for n in (2**28 + 1, 2**36, 2**37 + 1):
        with pytest.raises(ValueError, match=r"array of shape \(.*limit.* is 2\*\*56"):
            trace(n)


def test_a_product_of_32_axes(backend):
    a, b = randoms((*[2, 1, 1] * 5, *[1] * 15, 3, 4), (*[1, 2, 1] * 5, *[1] * 15, 4, 5))
    backend.check(xdnn.matmul, (a, b), oracle.real(a) @ oracle.real(b))


def test_ten_nested_vmaps_of_a_convolution(native):
    x, w = randoms((*[2] * 5, 1, 4, 3), (*[2] * 5, 1, 3, 5))
    layer = xdnn.convolution
    for axes in [(None, 0)] * 5 + [(0, None)] * 5:
        layer = jax.vmap(layer, axes)
    native.check(layer, (x, w), oracle.real(x).reshape(*[2] * 5, *[1] * 6, 4, 3) @ w)


def test_a_chain_of_1000_post_ops_with_an_operand_each(native):
    v, terms = random((50,)), np.round(8 * random((1000, 50))) / 8

    def chain(v, *terms):
        return through_epilogue(lax.round(v), *(xdnn.Binary("add", term) for term in terms))

    native.check(chain, [v, *terms], np.round(v) + oracle.real(terms).sum(0), slack=0)
