"""The CPU kernels for groups that are no wider than a vector."""

import jax
import numpy as np
import pytest

import jax_xpu_dnn as xdnn
from jax_xpu_dnn.backends import cpu
from tests import oracle
from tests.cases import Case, check_float_passes, expected_passes, three_passes
from tests.cpu.test_winograd import VECTOR_ISAS, kernel_names
from tests.harness import BF16, F16, F32, I8, random, randoms, using_isa


def _widths(isa):
    """The sizes of group in the instruction set's table."""
    with using_isa(*isa.isas):
        table = cpu.extension().microkernels()
    widths = {kernel["depth_step"] for kernel in table if "groups" in kernel["name"]}
    assert widths >= {2, 4}
    return sorted(widths)


def _case(width, groups, size, **geometry):
    return Case((*size, groups * width), groups * width, groups=groups, **geometry)


GEOMETRIES = {
    "whole_vectors": (16, (2, 13, 14), {"padding": 1}),
    "ragged_vector": (7, (2, 9, 11), {"padding": 1}),
    "two_groups": (2, (1, 5, 1), {"padding": 1}),
    "many_blocks": (141, (1, 21, 20), {"padding": 1}),
    "stride_2": (9, (2, 16, 15), {"stride": 2, "padding": 1}),
    "stride_over_kernel": (8, (2, 17, 16), {"kernel": 2, "stride": 3}),
    "dilated_and_overpadded": (5, (1, 9, 8), {"dilation": 2, "padding": ((6, -1), (0, 5))}),
    "1x1": (12, (3, 7, 7), {"kernel": 1}),
    "1d_in_chunks": (5, (1, 1200), {"kernel": 1100, "padding": 3}),
    "3d": (8, (1, 5, 6, 7), {"padding": 1}),
}


@VECTOR_ISAS
@pytest.mark.parametrize("name", GEOMETRIES)
def test_layers(isa, name):
    groups, size, geometry = GEOMETRIES[name]
    for width in _widths(isa):
        case = _case(width, groups, size, **geometry)
        assert [f"groups of {width} " in name for name in kernel_names(isa, case)] == [True] * 3
        check_float_passes(isa, case)


@VECTOR_ISAS
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_16_bit_floats(isa, dtype):
    for width in _widths(isa):
        check_float_passes(isa, _case(width, 7, (2, 9, 11), padding=1), dtype)


@VECTOR_ISAS
def test_nan_and_inf_stay_in_their_group(isa):
    for width in _widths(isa):
        case = _case(width, 7, (2, 9, 11))
        x, w, dy = randoms(case.x, case.w, case.y)
        x[0, 4, 4, 1], x[1, 0, 0, -1], dy[1, 3, 3, 3 * width] = np.nan, np.inf, -np.inf
        isa.check(three_passes(case), (x, w, dy), expected_passes(case, x, w, dy))


@VECTOR_ISAS
def test_quantized_weights_for_each_example(isa):
    for width in _widths(isa):
        case = _case(width, 7, (2, 9, 11), padding=1)
        x, y = randoms(case.x, case.y)
        per_group = (3, 1, 1, 1, case.groups)
        w = xdnn.Quantized(random((3, *case.w), I8), random(per_group) / 64, random(per_group, I8))

        def layers(w, x=x, y=y, case=case):
            return xdnn.convolution(x, w, **case.options), xdnn.deconvolution(y, w, **case.options)

        real = (oracle.real(w.values) - w.zero_point.repeat(width, -1)) * w.scale.repeat(width, -1)
        examples = [expected_passes(case, x, own, y)[:2] for own in real]
        expected = list(map(np.stack, zip(*examples, strict=True)))
        isa.check(jax.vmap(layers), (w,), expected, dtype=F32)
