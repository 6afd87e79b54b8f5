"""The kernels of batch norm and group norm, in both passes, against NumPy in float64.

`tests/native` adds random types, steps and wrong calls, on buffers that touch a guard page.
"""

import functools
import hashlib
import itertools

import jax
import numpy as np
import pytest

import jax_xpu_dnn as xdnn
from tests.harness import BF16, F16, F32, assert_close, python, selected
from tests.norm_cases import ACTIVATIONS, Case

pytestmark = [pytest.mark.blocks, pytest.mark.usefixtures("native")]
TYPES = pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=str)


def results(cases):
    """Those of all cases from one program, for each instruction set."""
    arrays = [case.arrays() for case in cases]
    return selected().results(lambda a: [c.run(*x) for c, x in zip(cases, a, strict=True)], arrays)


def check(cases, slack=2e-6):
    wanted = [jax.tree.leaves(case.expected()) for case in cases]
    for isa, found in results(cases).items():
        for case, actual, expected in zip(cases, found, wanted, strict=True):
            for index, pair in enumerate(zip(jax.tree.leaves(actual), expected, strict=True)):
                # As in plain JAX, an activation's gradient may be rounded on its way to dx.
                rounding = float(jax.numpy.finfo(case.dy.dtype).eps) / 2
                is_rounded = case.activation and index in (3, 6) and case.dy.dtype != F32
                assert_close(
                    *pair, f"{case} {index} {isa}", slack=rounding if is_rounded else slack
                )


@TYPES
def test_channels_and_pixels_around_vectors_folds_and_blocks(dtype):
    channels = [1, 3, 7, 8, 9, 16, 24, 31, 32, 33, 40, 96, 255, 1000]
    pixels = [3, 15, 16, 17, 49, 67, 130]
    check([Case((p, c), dtype) for c, p in zip(channels, itertools.cycle(pixels))])


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_parts_and_strips(dtype):
    shapes = [(2, 49, 1000), (4099, 24), (20_001, 3), (5, 9000), (700, 290)]
    groups = [((2, 301, 192), 6), ((1, 130, 1200), 12), ((3, 1100, 33), 11), ((1, 40, 2000), 2000)]
    groups.append(((1, 60, 4500), 3))
    cases = [Case(shape, dtype) for shape in shapes]
    check(cases + [Case(shape, dtype, size) for shape, size in groups])


def test_groups():
    sizes = [(1, 5), (2, 64), (3, 96), (4, 12), (12, 384), (7, 7)]
    check([Case((3, 5, 7, c), F32, size) for size, c in sizes] + [Case((70, 24), F32, 8)])


@TYPES
@pytest.mark.parametrize("has_residual", [False, True])
def test_activations(dtype, has_residual):
    cases = [Case((2, 37, 40), dtype, 0, each, has_residual) for each in [(), *ACTIVATIONS]]
    check(cases)


def test_mixed_types():
    cases = []
    for (x, y), activation in zip(itertools.permutations([F32, BF16, F16], 2), ACTIVATIONS):  # noqa: B905
        case = Case((2, 19, 48), y, 4, activation, has_residual=x == BF16)
        cases.append(case.changed(x=case.x.astype(x)))
    check(cases)


@pytest.mark.parametrize("group_size", [0, 4])
def test_large_offsets_and_outliers_cost_no_accuracy(group_size):
    cases = []
    for shape in (2, 9, 24), (2, 3000, 8):
        x = Case(shape).x
        ramp = x + np.linspace(0, 1e4, shape[1], dtype=F32)[:, None]
        outlier, border = x.copy(), x + 1e3
        outlier[0, 0], border[0, :16] = 1e4, 0
        values = (x + 1e4, x + 100 * np.arange(shape[-1], dtype=F32), ramp, outlier, border)
        cases += [Case(shape, F32, group_size).changed(x=each) for each in values]
    check(cases, slack=4e-6)


def test_a_million_pixels_that_all_round_alike():
    case = Case((1_000_000, 2))
    case.x[::2], case.x[1::2], case.dy[:] = 0.1, 0.7, 0.1
    (_, mean, variance), (_, _, dbias) = case.expected()
    for [((_, *statistics), (*_, actual_dbias))] in results([case]).values():
        for pair in zip([*statistics, actual_dbias], [mean, variance, dbias], strict=True):
            assert_close(*pair, slack=2e-6)


@pytest.mark.parametrize("epsilons", [{"epsilon": 1e-5}, {"epsilon": 0, "epsilon_outside": 1e-3}])
def test_flat_channels_give_the_bias(epsilons):
    values = np.array([0, 1, 0.1, -1e4 / 3, 1e-20 / 3, 1e19 / 7, 1e30 / 3, np.finfo(F32).min], F32)
    cases = [Case((2, p, 24), F32, size, epsilons=epsilons) for p in (1, 2100) for size in (0, 3)]
    wanted = [case.changed(x=0 * case.x).expected()[1][0] for case in cases]
    for case in cases:
        case.x[:] = np.repeat(values, 3)
    for found in results(cases).values():
        for case, ((y, mean, variance), (dx, dscale, _)), expected_dx in zip(
            cases, found, wanted, strict=True
        ):
            assert (y == case.bias[..., None, :]).all() and not variance.any() and not dscale.any()
            assert (mean == case.x[0, 0, :: case.group_size]).all()
            assert_close(dx, expected_dx, slack=2e-6)


def test_slopes_at_kinks():
    """A scale of 0 puts each value exactly on its bias."""
    bias = np.resize(np.array([-3, -0.5, 0, 1, 3, 6], F32), 42)
    plain = [jax.nn.relu, jax.nn.relu6, jax.nn.hard_swish, jax.nn.leaky_relu]
    plain += [lambda v: jax.numpy.maximum(v, 0), lambda v: jax.numpy.minimum(jax.nn.relu(v), 6)]
    ours = [("relu",), ("relu6",), ("hard_swish",), ("leaky_relu", 0.01)]
    ours += [("clip", 0, np.inf), ("clip", 0, 6, 0, 0.5)]
    cases = [Case((1, 42)).changed(activation=each, scale=0 * bias, bias=bias) for each in ours]
    slopes = jax.jit(lambda v: [jax.vmap(jax.grad(f))(v) for f in plain])(bias)
    for found in results(cases).values():
        for case, (_, (*_, dbias)), slope in zip(cases, found, slopes, strict=True):
            assert_close(dbias, case.dy[0] * slope, str(case))


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_nan_and_infinity_stay_in_their_groups(dtype):
    cases = [Case((2, pixels, 22), dtype, size) for pixels in (5, 1500) for size in (0, 2)]
    for case in cases:
        case.x[0, 0, 0], case.x[0, 0, 4], case.x[1, -1, 8] = np.nan, np.inf, -np.inf
        case.x[1, 2, 12], case.dy[0, 1, 21] = np.nan, np.nan
    check(cases)


def test_a_variance_that_overflows_gives_the_bias():
    case = Case((50, 9))
    for [((y, _, variance), (dx, *_))] in results([case.changed(x=case.x * 1e20)]).values():
        assert (y == case.bias).all() and np.isposinf(variance).all() and not dx.any()


@functools.cache
def digest():
    shapes = [((9000, 40), 0), ((300, 1024), 0), ((3, 2100, 64), 2), ((40, 100, 96), 3)]
    found = results([Case(shape, BF16, size, ("silu",), size == 0) for shape, size in shapes])
    return hashlib.sha256(b"".join(x.tobytes() for x in jax.tree.leaves(found))).hexdigest()


@pytest.mark.cpu_kernels("no other runs on the threads of XLA")
def test_the_same_bits_for_another_number_of_threads():
    process = python("-m", "tests.cpu.test_channel_kernels", JAX_PLATFORMS="cpu", PJRT_NPROC="7")
    assert process.stdout.strip() == digest(), process.stderr


if __name__ == "__main__":
    with xdnn.use_backend("native"):
        print(digest())
