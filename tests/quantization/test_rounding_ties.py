"""A quotient that lies halfway between two integers is quantized to the even one."""

import jax
import numpy as np
import pytest

import jax_xpu_dnn as xdnn
from tests.harness import F32, F64, through_epilogue

# Most have no exact reciprocal, but each times any half-integer below is exact.
SCALES = np.concatenate([np.arange(1, 130), np.arange(4001, 4100, 7) / 2**30]).astype(F32)
HALVES = np.arange(-127.5, 127, dtype=F32)
EVEN = np.round(HALVES)


def test_the_smallest_case():
    assert xdnn.quantize(np.full(8, 91.0), scale=14.0).values.tolist() == [6] * 8


@pytest.mark.parametrize(
    ("wrap", "dtype"),
    [(lambda f: f, F32), (jax.jit, F32), (jax.jit, F64)],
    ids=["eager", "jit", "f64"],
)
def test_quantize(wrap, dtype):
    x, scales = (SCALES[:, None] * HALVES).astype(dtype), SCALES[:, None].astype(dtype)
    with jax.enable_x64(dtype == F64):
        traced = wrap(lambda x, scale: xdnn.quantize(x, scale=scale).values)
        assert (traced(x, scales) == EVEN).all()
        assert (wrap(lambda x: xdnn.quantize(x, scale=scales).values)(x) == EVEN).all()
        assert all((traced(row, s) == EVEN).all() for row, s in zip(x, scales[:, 0], strict=True))
        assert (wrap(lambda x: xdnn.quantize(x, scale=14.0).values)(x[13]) == EVEN).all()


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_computed_scales_and_zero_points(wrap):
    signed = wrap(lambda x: xdnn.quantize(x, axis=0))(
        SCALES[:, None] * np.array([*HALVES[1:], 127], F32)
    )
    np.testing.assert_array_equal(signed.scale[:, 0], SCALES)
    assert (signed.values[:, :-1] == EVEN[1:]).all()
    ends = SCALES[:, None] * np.array([-6.5, 248.5], F32)
    unsigned = wrap(lambda x: xdnn.quantize(x, np.uint8, axis=0))(ends)
    np.testing.assert_array_equal(unsigned.scale[:, 0], SCALES)
    assert (unsigned.zero_point == 6).all()


def test_the_neighbours_of_ties_round_as_a_true_division_has_them():
    scales = np.random.default_rng(0).uniform(1e-3, 50, (200, 1)).astype(F32)
    ties = scales * HALVES
    x = np.stack([np.nextafter(ties, -np.inf), ties, np.nextafter(ties, np.inf)])
    values = jax.jit(lambda x, scale: xdnn.quantize(x, scale=scale).values)(x, scales)
    np.testing.assert_array_equal(values, np.round(x / scales))


def test_out_scale(backend):
    def requantized(x, scales):
        return (
            jax.vmap(lambda v, s: through_epilogue(v, out_scale=s).values)(x, scales),
            through_epilogue(x[13], out_scale=scales[13]).values,
            through_epilogue(x[13], out_scale=14.0).values,
            xdnn.convolution(
                x.T[None], np.ones((1, 1, len(x)), F32), groups=len(x), out_scale=SCALES
            )
            .values[0]
            .T,
        )

    x = SCALES[:, None] * HALVES
    everywhere = np.broadcast_to(EVEN, x.shape)
    backend.check(requantized, (x, SCALES), (everywhere, EVEN, EVEN, everywhere))
