"""The kernels of layer norm and RMS norm, called as FFI targets, against NumPy in float64.

`tests/native` adds random types, steps and wrong calls, on buffers that touch a guard page.
"""

import functools
import hashlib
import itertools

import jax
import numpy as np
import pytest

import jax_xpu_dnn as xdnn
from tests import oracle
from tests.harness import (
    BF16,
    F16,
    F32,
    Backend,
    assert_close,
    custom_calls,
    python,
    random,
    randoms,
    selected,
)

pytestmark = [pytest.mark.blocks, pytest.mark.usefixtures("native")]
BOTH = pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])


def call(target, results, operands, steps="", axes=1, epsilon=1e-5, outside=0.0, **attributes):
    types = [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in results]
    prefix = "" if selected().name == "native" else f"{selected().name}_"
    return jax.ffi.ffi_call(f"jax_xpu_dnn_{prefix}{target}", types)(
        *operands,
        steps=steps,
        index_strides=np.zeros(0, np.int64),
        axes=np.int64(axes),
        epsilon=np.float32(epsilon),
        epsilon_outside=np.float32(outside),
        **attributes,
    )


def forward(name, x, scale, bias, *operands, residual=None, dtype=None, **options):
    """Returns y, and the sum if there is a residual."""
    extra = [] if residual is None else [residual]
    results = [(x.shape, dtype or x.dtype)] + [(x.shape, x.dtype)] * len(extra)
    flags = dict.fromkeys(("residual", "keep_sum"), bool(extra))
    return call(name, results, [x, *extra, scale, bias, *operands], **flags, **options)


def backward(name, x, scale, dy, *operands, **options):
    results = [(x.shape, x.dtype), (scale.shape, F32), (scale.shape, F32)]
    return call(f"{name}_backward", results, [x, scale, dy, *operands], **options)


def both_passes(name, x, scale, bias, dy, **options):
    return [*forward(name, x, scale, bias, **options), *backward(name, x, scale, dy, **options)]


def expected(name, x, scale, bias, dy, axes=1, epsilon=1e-5, outside=0.0):
    """y, dx, dscale and dbias."""
    x, scale, bias, dy = map(oracle.real, (x, scale, bias, dy))
    mean = functools.partial(np.mean, axis=tuple(range(-axes, 0)), keepdims=True)
    centre = (lambda v: v - mean(v)) if name == "layer_norm" else (lambda v: v)
    repeated = tuple(axis for axis in range(x.ndim) if scale.shape[axis] == 1)
    total = functools.partial(np.sum, axis=repeated, keepdims=True)
    with np.errstate(all="ignore"):
        d, g = centre(x), dy * scale
        root = np.sqrt(mean(d * d) + epsilon)
        r = 1 / (root + outside)
        dx = r * centre(g) - d * np.where(root == 0, 0, r * r * mean(g * d) / root)
        return [d * r * scale + bias, dx, total(dy * d * r), total(dy)]


def operands(shape, scale_shape=None, dtype=F32):
    """x, scale, bias and dy."""
    scale_shape = scale_shape or (*[1] * (len(shape) - 1), shape[-1])
    return randoms(shape, scale_shape, scale_shape, shape, dtype=dtype)


def check(name, cases, slack=2e-6, **options):
    """Both passes of each case, in one program."""
    selected().check(
        lambda cases: [both_passes(name, *case, **options) for case in cases],
        [cases],
        [expected(name, *case, **options) for case in cases],
        slack=slack,
    )


def on_each_isa(name, arrays, **options):
    return selected().results(functools.partial(both_passes, name, **options), *arrays).values()


def around(*sizes):
    return [size + step for size in sizes for step in (-1, 0, 1)]


@BOTH
@pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=str)
def test_lengths_around_vectors_blocks_and_pieces(name, dtype):
    lengths = [*around(4, 8, 16, 32, 64, 1024, 4096, 8192), 100, 10_000]
    check(name, [operands((3, length), dtype=dtype) for length in lengths])


@BOTH
def test_row_counts_around_vectors_blocks_and_parts(name):
    counts = [1, 2, *around(4, 8, 16, 64, 128, 1024), 2500]
    check(name, [operands((rows, 32)) for rows in counts])


def test_rows_of_one_element():
    x, scale, bias, dy = operands((70, 1))
    for y, dx, dscale, dbias in on_each_isa("layer_norm", (x, scale**0, bias, dy)):
        assert (y == bias).all() and not dx.any() and not dscale.any()
        assert_close(dbias, dy.sum(0, keepdims=True, dtype=np.float64))
    check("rms_norm", [(x, scale, bias, dy)], epsilon=1)


@pytest.mark.parametrize("length", [5, 40, 700])
def test_every_way_for_the_scale_to_repeat(length):
    shape = (3, 2, 9, 5, length)
    scale_shapes = itertools.product(*[(1, size) for size in shape[:-1]], [length])
    check("layer_norm", [operands(shape, scale_shape) for scale_shape in scale_shapes])


def test_scales_for_each_head_of_many_or_long_rows():
    shapes = [(700, 3, 48), (40, 70, 33), (2, 3, 5000), (40, 2, 9000), (128, 2, 8200)]
    check("layer_norm", [operands(shape, (1, *shape[1:])) for shape in shapes])


def test_mixed_types():
    x, scale, bias, dy = operands((9, 50))
    types = itertools.product([F32, BF16, F16], repeat=2)
    check("layer_norm", [(x.astype(a), scale.astype(b), bias, dy.astype(b)) for a, b in types])


@pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=str)
@pytest.mark.parametrize("length", [6, 75, 9001])
def test_residual_and_steps(dtype, length):
    """The kernels apply some of these steps themselves, and leave the others to the epilogue."""
    x, scale, bias, other = operands((3, length), dtype=dtype)
    total = (x.astype(F32) + other.astype(F32)).astype(dtype)
    y = expected("layer_norm", total, scale, bias, other)[0]
    dx = expected("layer_norm", x, scale, bias, other)[1]
    activations = ["relu", "silu", "gelu", "gelu_erf", "tanh"]

    def run(x, scale, bias, other):
        norm = functools.partial(forward, "layer_norm", x, scale, bias, residual=other)
        return (
            [norm(steps=step)[0] for step in activations],
            norm(other, steps="mul", dtype=F32)[0],
            [backward("layer_norm", x, scale, other, a, steps="add")[0] for a in (other, bias)],
        )

    wanted = (
        [oracle.eltwise(step, y) for step in activations],
        y * oracle.real(other),
        [dx + oracle.real(addend) for addend in (other, bias)],
    )
    selected().check(run, (x, scale, bias, other), wanted, slack=2e-6)
    with_sum = selected().results(
        lambda *a: forward("rms_norm", *a, residual=other), x, scale, bias
    )
    assert all(actual.tobytes() == total.tobytes() for _, actual in with_sum.values())


def test_a_step_that_varies_along_one_of_the_normalised_axes():
    arrays, factor = operands((4, 3, 7, 5), (1, 3, 7, 5)), random((4, 1, 7, 1))
    selected().check(
        functools.partial(forward, "layer_norm", steps="mul", axes=3),
        [*arrays[:3], factor],
        [expected("layer_norm", *arrays, axes=3)[0] * factor],
    )


@BOTH
@pytest.mark.parametrize("shape", [(40, 24), (9, 1000), (2, 8000), (2, 20_000)], ids=str)
def test_large_offsets_and_outliers_cost_no_accuracy(name, shape):
    x, *rest = operands(shape)
    outlier, ramp = x.copy(), x + np.linspace(0, 1e4, shape[1], dtype=F32)
    outlier[:, 0] = 1e4
    check(name, [(values, *rest) for values in (x + 0.65, x + 1e4, outlier, ramp)], slack=4e-6)


def test_a_row_of_a_million_elements():
    x, *rest = operands((1, 1_000_003))
    check("layer_norm", [(x + 1e4, *rest)])


@pytest.mark.parametrize("length", [3, 37, 768, 5000, 20_001])
def test_flat_rows_give_the_bias(length):
    values = np.array([0, 1, 0.1, -1e4 / 3, 1e-20 / 3, 1e19 / 7, 1e30 / 3, np.finfo(F32).min], F32)
    _, scale, bias, dy = operands((len(values), length))
    bias[:, ::2] = 0
    x = np.repeat(values[:, None], length, axis=1)
    for options in ({}, {"epsilon": 0, "outside": 1e-3}):
        wanted = expected("layer_norm", np.zeros_like(x), scale, bias, dy, **options)[1]
        for y, dx, dscale, _ in on_each_isa("layer_norm", (x, scale, bias, dy), **options):
            assert (y == bias).all() and not dscale.any()
            assert_close(dx, wanted, slack=2e-6)


@BOTH
def test_epsilon_inside_and_outside(name):
    x, *rest = operands((5, 70))
    x[2] = 0
    for epsilon, outside in ((0, 0.5), (0.25, 0.5), (2, 0)):
        check(name, [(x, *rest)], epsilon=epsilon, outside=outside)


@BOTH
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("length", [3, 37, 5000, 9000])
def test_nan_and_infinity_stay_in_their_rows(name, dtype, length):
    x, scale, bias, dy = operands((10, length), dtype=dtype)
    x[1, 0], x[3, -1], x[5, 1], dy[7, -1] = np.nan, np.inf, -np.inf, np.nan
    check(name, [(x, scale, bias, dy)])


@BOTH
def test_values_near_the_ends_of_the_range(name):
    """A sum of squares that overflows makes r zero, as in the written formula."""
    x, scale, bias, dy = operands((5, 40))
    check(name, [(x * F32.type(size), scale, bias, dy) for size in (1e-20, 1e18)])
    for y, dx, *_ in on_each_isa(name, (x * F32.type(1e20), scale, bias, dy)):
        assert (y == bias).all() and not dx.any()
    if name == "layer_norm":
        check(name, [(F32.type(2e19) + x * F32.type(1e16), scale, bias, dy)])


@BOTH
@pytest.mark.parametrize("length", [7, 32, 100, 5000])
def test_equal_rows_give_equal_bits(name, length):
    """Also beside rows that take more passes, and alone."""
    x, scale, bias, dy = operands((3, length))
    x[1] += 100
    x[2] = 0.1
    order = np.random.default_rng(0).integers(0, 3, 150)
    few, many = (on_each_isa(name, (x[i], scale, bias, dy[i])) for i in (slice(None), order))
    for (y, dx, *_), (many_y, many_dx, *_) in zip(few, many, strict=True):
        assert many_y.tobytes() == y[order].tobytes() and many_dx.tobytes() == dx[order].tobytes()


@pytest.mark.cpu_kernels("no other stores past the caches")
@pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=str)
def test_results_that_are_stored_past_the_caches(dtype):
    """They start at 32 MB, and must have the bits of small ones."""
    x, scale, bias, dy = operands((3, 2080), dtype=dtype)
    copies = 2**25 // x.nbytes + 1

    def differences(x, scale, bias, dy):
        few = both_passes("layer_norm", x, scale, bias, dy)
        many_x, many_dy = (jax.numpy.broadcast_to(a, (copies, *a.shape)) for a in (x, dy))
        many = both_passes("layer_norm", many_x, scale[None], bias[None], many_dy)
        return [(many[i] != few[i]).any() for i in (0, 1)]

    assert not np.any(list(selected().results(differences, x, scale, bias, dy).values()))


def test_gradients_of_many_rows_that_all_round_alike():
    x, scale, bias, _ = operands((1, 4))
    rows = 1_000_000
    arrays = np.repeat(x, rows, axis=0), scale, np.full((rows, 4), 0.1, F32)
    wanted = [rows * v for v in expected("layer_norm", x, scale, bias, arrays[2][:1])[2:]]
    selected().check(lambda *a: backward("layer_norm", *a)[1:], arrays, wanted, slack=1e-5)


@pytest.mark.cpu_kernels("the length of its sums in f32")
def test_the_bias_gradient_under_a_mean_is_within_a_few_roundings():
    x, scale, _, _ = operands((16_384, 32))
    dy = np.broadcast_to(np.linspace(1, 2, 32, dtype=F32) / 3, x.shape)
    wanted = len(x) * dy[:1].astype(float)
    selected().check(lambda *a: backward("layer_norm", *a)[2], (x, scale, dy), wanted, slack=1e-6)


@BOTH
def test_no_rows_give_zero_gradients(name):
    for *_, dscale, dbias in on_each_isa(name, operands((3, 0, 40), (3, 1, 40))):
        assert dscale.shape == (3, 1, 40) and not dscale.any() and not dbias.any()


@pytest.mark.cpu_kernels("auto chooses no other")
@pytest.mark.parametrize("shape", [(128, 64), (512, 16), (4096, 8)], ids=str)
def test_auto_takes_the_kernels_from_this_size_on(shape):
    for rows, calls in ((shape[0] - 1, 0), (shape[0], 1)):
        program = Backend("auto").compile(xdnn.layer_norm, np.ones((rows, shape[1]), F32))
        assert len(custom_calls(program)) == calls


@functools.cache
def digest():
    shapes = [(5000, 1, 33), (300, 3, 384), (70, 1, 5000), (3, 1, 30_001)]
    cases = [operands(shape, (1, *shape[1:])) for shape in shapes]
    results = selected().results(
        lambda cases: [both_passes("layer_norm", *c) for c in cases], cases
    )
    return hashlib.sha256(b"".join(x.tobytes() for x in jax.tree.leaves(results))).hexdigest()


@pytest.mark.cpu_kernels("no other runs on the threads of XLA")
@pytest.mark.parametrize("threads", ["1", "7"])
def test_the_same_bits_for_any_number_of_threads(threads):
    """XLA sizes its thread pool once, so each count needs a process."""
    process = python("-m", "tests.cpu.test_norms", JAX_PLATFORMS="cpu", PJRT_NPROC=threads)
    assert process.stdout.strip() == digest(), process.stderr


if __name__ == "__main__":
    with xdnn.use_backend("native"):
        print(digest())
