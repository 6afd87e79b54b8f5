"""The tuned CUDA kernels of the norms, at the edges of their slabs, bands and teams.

The tests of `tests/cpu/` and `tests/operations/` run on them too, with smaller arrays.
"""

import jax
import numpy as np
import pytest

import jax_xpu_dnn as xdnn
from tests import oracle
from tests.cpu import test_channel_kernels as channel_norms
from tests.cpu import test_norms as row_norms
from tests.harness import (
    BF16,
    F16,
    F32,
    Backend,
    assert_close,
    custom_calls,
    random,
    randoms,
    selected,
)
from tests.norm_cases import Case
from tests.transform.checks import check_against_float64

pytestmark = pytest.mark.usefixtures("gpu", "native")
TYPES = pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=str)


@TYPES
def test_slabs_of_every_width_and_their_last_bands(dtype):
    shapes = [(3, 8), (513, 8), (9001, 16), (3000, 24), (777, 144), (130, 536), (49, 2056)]
    channel_norms.check([Case(shape, dtype, 0, ("relu6",)) for shape in shapes])


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_groups_within_and_across_vectors(dtype):
    """Also with more slabs than a GPU has multiprocessors."""
    groups = [((3, 700, 96), 3), ((2, 333, 320), 10), ((1, 90, 1024), 512), ((5, 900, 64), 1)]
    groups += [((300, 7, 64), 2), ((2, 1500, 72), 72)]
    channel_norms.check([Case(shape, dtype, size, ("silu",)) for shape, size in groups])


@pytest.mark.parametrize("activation", ["relu", "silu"])
@pytest.mark.parametrize("has_residual", [False, True])
def test_arrays_that_shared_memory_cannot_hold(activation, has_residual):
    """Copies of a small batch have its statistics, so that one's oracle serves."""
    case, copies = Case((1013, 72), BF16, 0, (activation,), has_residual), 640

    def run(x, scale, bias, residual, dy):
        many = jax.tree.map(lambda a: jax.numpy.tile(a, (copies, 1)), (x, residual, dy))
        forward, backward = case.run(many[0], scale, bias, *many[1:])
        large = [a.reshape(copies, *x.shape) for a in (forward[0], backward[0], *backward[3:])]
        small = [*forward[1:], *(a / copies for a in backward[1:3])]
        return [a[0] for a in large], small, [(a == a[0]).all() for a in large]

    (y, *statistics), (dx, dscale, dbias, *dresidual) = case.expected()
    ((large, small, are_alike),) = selected().results(run, *case.arrays()).values()
    assert all(are_alike)
    for actual, wanted in zip(large, [y, dx, *dresidual], strict=True):
        # As in plain JAX, an activation's gradient is rounded on its way to dx.
        assert_close(actual, wanted, slack=2**-8 if wanted is dx and activation == "silu" else 2e-6)
    for actual, wanted in zip(small, [*statistics, dscale, dbias], strict=True):
        assert_close(actual, wanted, slack=2e-6)


def test_outliers_and_offsets_in_many_parts():
    case = Case((40_000, 16))
    case.x[:] += 1e4
    case.x[::997, :4], case.x[:5000, 4:8], case.x[:, 8], case.x[:, 9] = 0, 0, 0.1, 1e30 / 3
    case.x[7, 10], case.x[-1, 11], case.x[20_000, 12] = 1e8, np.nan, np.inf
    channel_norms.check([case], slack=4e-6)
    for [((_, _, variance), _)] in channel_norms.results([case]).values():
        np.testing.assert_allclose(variance, case.expected()[0][2], rtol=4e-6)


@row_norms.BOTH
@TYPES
def test_rows_for_every_size_of_team(name, dtype):
    vectors = [1, 2, 3, 4, 7, 12, 13, 32, 48, 65, 96, 97, 200, 384, 500, 1025, 1536]
    lengths = [count * 16 // dtype.itemsize for count in vectors]
    row_norms.check(name, [row_norms.operands((37, length), dtype=dtype) for length in lengths])


@pytest.mark.parametrize("length", [96, 1024])
@pytest.mark.parametrize(("dtype", "y_type"), [(BF16, BF16), (F32, BF16), (F32, F16)], ids=str)
def test_many_bands_of_rows_with_a_sum_in_each_pass(length, dtype, y_type):
    x, scale, bias, other = row_norms.operands((6_000_001 // length, length), dtype=dtype)
    dy, total = random(x.shape, y_type, 7), (x.astype(F32) + other.astype(F32)).astype(dtype)

    def run(x, other, total, dy):
        forward = row_norms.forward("layer_norm", x, scale, bias, residual=other, dtype=y_type)
        return *forward, *row_norms.backward("layer_norm", total, scale, dy, other, steps="add")

    y, dx, *sums = row_norms.expected("layer_norm", total, scale, bias, dy)
    wanted = y, total, dx + oracle.real(other), *sums
    selected().check(run, (x, other, total, dy), wanted, slack=2e-6)


@pytest.mark.parametrize("inside", [False, True])
def test_accelerate_chooses_them_on_either_side_of_grad(inside):
    def blocks(x, scale, bias):
        def norm(v, axes):
            centred = v - v.mean(axes, keepdims=True)
            return centred * jax.lax.rsqrt((centred**2).mean(axes, keepdims=True) + 1e-5)

        x = jax.nn.silu(norm(x, (0, 1, 2)) * scale + bias + x)
        return x + jax.numpy.sin(norm(x, -1) * scale + bias)

    with xdnn.use_backend("auto"):
        args = randoms((8, 17, 15, 96), (96,), (96,))
        names = check_against_float64(blocks, *args, inside=inside)
    assert sum("_norm" in name for name in names) == 4


def test_a_command_buffer_replays_them_with_the_same_bits(tmp_path):
    case, rows = Case((9000, 96), BF16, 0, ("relu",), True), row_norms.operands((9000, 96))
    options = {
        "xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL",
        "xla_gpu_graph_min_graph_size": 1,
        "xla_dump_to": str(tmp_path),
    }

    def run(arrays, x, scale, bias, dy):
        y, pull_back = jax.vjp(xdnn.layer_norm, x, scale, bias)
        return case.run(*arrays), y, pull_back(dy)

    args = case.arrays(), *rows
    program = jax.jit(run).lower(*args).compile(options)
    assert len(custom_calls(program)) == 4
    assert "CommandBuffer" in "".join(x.read_text() for x in tmp_path.glob("*thunk_sequence*"))
    (first,) = Backend("native").results(run, *args).values()
    for results in [program(*args) for _ in range(5)]:
        for actual, wanted in zip(*map(jax.tree.leaves, (results, first)), strict=True):
            assert np.asarray(actual).tobytes() == wanted.tobytes()
