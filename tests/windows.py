"""Checks that an output depends on its own window alone, and equal windows give equal bits."""

import numpy as np

import jax_xpu_dnn as xdnn
from tests import oracle
from tests.cases import expected_passes
from tests.harness import F16, F32, random, randoms


def wide_passes(case):
    """The three passes and a fused layer, in f32 where they allow it: rounding would hide a lot."""

    def passes(x, w, dy, x_of_dw, dy_of_dw):
        return {
            "y": xdnn.convolution(x, w, out_dtype=F32, **case.geometry),
            "fused": xdnn.convolution(x, w, 0.3, post_ops="silu", **case.geometry),
            "dx": xdnn.deconvolution(dy, w, out_dtype=F32, **case.transposed_options),
            "dw": xdnn.convolution_backward_weights(dy_of_dw, x_of_dw, w.shape, **case.geometry)[0],
        }

    return passes


def assert_same_bits(actual, expected, label):
    bits = f"u{actual.itemsize}"
    np.testing.assert_array_equal(actual.view(bits), expected.view(bits), err_msg=label)


def _few_places(shape):
    marks = np.zeros(shape, bool)
    marks.flat[[0, marks.size // 3, -1]] = True
    return marks


def check_only_its_window_matters(backend, passes, case, dtype):
    """Huge values in a few places leave every sum that does not hold one as it was."""
    x, w, dy = randoms(case.x, case.w, case.y, dtype=dtype)
    in_x, in_dy = _few_places(case.x), _few_places(case.y)
    huge = dtype.type(6e4 if dtype == F16 else 1e15)
    far_x, far_dy = np.where(in_x, huge, x), np.where(in_dy, huge, dy)
    # With NaN as the mark, one pass of the oracle finds the sums that either operand reaches.
    marked_x, marked_dy = np.where(in_x, np.nan, 0), np.where(in_dy, np.nan, 0)
    y, dx, dw = map(np.isfinite, expected_passes(case, marked_x, np.ones(case.w), marked_dy))
    assert y.any() and dx.any()
    before = backend.results(passes, x, w, dy, x, dy)
    for label, after in backend.results(passes, far_x, w, far_dy, far_x, far_dy).items():
        for name, kept in {"y": y, "fused": y, "dx": dx, "dw": dw}.items():
            assert_same_bits(after[name][kept], before[label][name][kept], f"{name} on {label}")


def _flat_with_gaps(shape, gaps):
    """Ones for each pixel, but for a gap of zeros in the middle of each axis that has room."""
    mask = np.ones((*shape[:-1], 1))
    for axis, gap in enumerate(gaps, 1):
        if 0 < gap < shape[axis] // 2:
            np.moveaxis(mask, axis, 0)[shape[axis] // 2 :][:gap] = 0
    return mask


def _assert_equal_where_keys_are(result, keys, label):
    _, first, group = np.unique(keys.ravel(), return_index=True, return_inverse=True)
    assert len(first) < keys.size
    pixels = result.reshape(keys.size, -1)
    assert_same_bits(pixels, pixels[first[group]], label)


def check_equal_windows_give_equal_bits(backend, passes, case, dtype):
    """All pixels are alike, and gaps give inner windows the zeros that padding gives outer ones.

    In the weight gradient, it is the channels that are alike.
    """
    gaps = [max(pair) for pair in case.padding]
    x_mask, dy_mask = _flat_with_gaps(case.x, gaps), _flat_with_gaps(case.y, gaps)
    x = (x_mask * random(case.x[-1:])).astype(dtype)
    dy = (dy_mask * random(case.y[-1:])).astype(dtype)
    x_of_dw = np.broadcast_to(random(x_mask.shape, dtype), case.x)
    dy_of_dw = np.broadcast_to(random(dy_mask.shape, dtype, 1), case.y)

    # Large random integers as taps give each pattern of ones and zeros a sum of its own.
    taps = np.random.default_rng(0).integers(1 << 40, size=(*case.kernel, 1, 1)).astype(float)
    geometry = case.geometry | {"groups": 1}
    y_keys = oracle.convolution(x_mask, taps, **geometry)
    dx_keys = oracle.backward_data(dy_mask, taps, x_mask.shape, **geometry)

    args = x, random(case.w, dtype), dy, x_of_dw, dy_of_dw
    for label, results in backend.results(passes, *args).items():
        for name, keys in {"y": y_keys, "fused": y_keys, "dx": dx_keys}.items():
            _assert_equal_where_keys_are(results[name], keys, f"{name} on {label}")
        dw = results["dw"]
        assert_same_bits(dw, np.broadcast_to(dw[..., :1, :1], dw.shape), f"dw on {label}")
