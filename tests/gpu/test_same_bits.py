"""The norms, softmax and attention give the same bits every time, forward and backward."""

import jax
import numpy as np
import pytest

import jax_xpu_dnn as xdnn
from jax_xpu_dnn.api.softmax import softmax
from tests.harness import custom_calls, randoms, with_gradients

pytestmark = pytest.mark.blocks

# Each function, and its operands' shapes. Many work-groups share every long sum.
OPERATIONS = {
    "layer_norm": (xdnn.layer_norm, [(700, 90), (90,), (90,)]),
    "rms_norm_of_long_rows": (xdnn.rms_norm, [(70, 1500), (1500,)]),
    "batch_norm": (lambda *x: xdnn.batch_norm(*x)[0], [(4, 21, 23, 10), (10,), (10,)]),
    "group_norm": (lambda *x: xdnn.group_norm(*x, groups=3), [(4, 21, 23, 12), (12,), (12,)]),
    "softmax": (lambda x: softmax(x, scale=1.0, out_dtype=x.dtype, recognised=False), [(70, 197)]),
    "attention": (
        lambda *x: xdnn.dot_product_attention(*x, is_causal=True),
        [(2, 130, 4, 16), (2, 130, 2, 16), (2, 130, 2, 16), (1, 1, 130, 130)],
    ),
}


def bits(results):
    return [np.asarray(result).tobytes() for result in jax.tree.leaves(results)]


@pytest.mark.parametrize("name", OPERATIONS)
def test_results_repeat(kernels, name):
    """Between the runs, one on NaN leaves other values in the workspace."""
    function, shapes = OPERATIONS[name]
    operands = randoms(*shapes)
    program = kernels.compile(with_gradients(function), *operands)
    assert len(custom_calls(program)) >= 2
    first = program(*operands)
    assert all(np.isfinite(result).all() for result in jax.tree.leaves(first))
    for _ in range(5):
        jax.block_until_ready(program(*(np.full_like(x, np.nan) for x in operands)))
        assert bits(program(*operands)) == bits(first)
