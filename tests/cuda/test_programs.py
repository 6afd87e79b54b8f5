"""Our calls inside whole programs on an NVIDIA GPU, and what is left to XLA there."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_xpu_dnn as xdnn
from tests import oracle
from tests.cases import Case, expected_passes, three_passes
from tests.cuda.test_tuned_kernels import LAYERS, ONE_OF_EACH, operands
from tests.harness import BF16, F32, Backend, assert_close, custom_calls, random

pytestmark = pytest.mark.usefixtures("gpu")

DENSE = Case((2, 16, 16, 32), 48, kernel=4, stride=2, padding=1)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_command_buffer_replays_the_calls_on_new_buffers(name, tmp_path):
    _, case = LAYERS[name]
    options = {
        "xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL",
        "xla_gpu_graph_min_graph_size": 1,
        "xla_dump_to": str(tmp_path),
    }
    args = operands(case, BF16)
    program = jax.jit(three_passes(case)).lower(*args).compile(options)
    assert len(custom_calls(program)) == 3
    thunks = "".join(path.read_text() for path in tmp_path.glob("*thunk_sequence*"))
    assert "CommandBuffer" in thunks

    expected, held = expected_passes(case, *args), []
    for factor in (1, 2, 4, 8):
        results = program(args[0] * BF16.type(factor), args[1], args[2])
        # These take whatever memory the call has given back, and must stay as they are.
        held += [jnp.ones(size) for size in (1 << 10, 1 << 16, 1 << 20)]
        for actual, wanted, scale in zip(results, expected, (factor, 1, factor), strict=True):
            assert_close(actual, wanted * scale)
    assert all((x == 1).all() for x in held)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_an_exported_program_borrows_its_scratch_memory(name):
    _, case = LAYERS[name]
    args = operands(case, BF16)
    passes = "convolution", "convolution_backward_data", "convolution_backward_weights"
    allowed = [jax.export.DisabledSafetyCheck.custom_call(f"jax_xpu_dnn_{x}") for x in passes]
    as_tuple = jax.jit(lambda *x: tuple(three_passes(case)(*x)))
    with xdnn.use_backend("native"):
        exported = jax.export.export(as_tuple, disabled_checks=allowed)(*args)
    results = jax.export.deserialize(exported.serialize()).call(*args)
    jax.tree.map(assert_close, results, tuple(expected_passes(case, *args)))


def test_a_workspace_that_is_too_small_is_an_error():
    attributes = {"steps": "", "zero_points": False, "highest_precision": False}
    attributes |= {"index_strides": np.zeros(0, np.int64), "groups": np.int64(8)}
    attributes |= dict.fromkeys(("stride", "dilation", "padding"), np.ones(1, np.int64))
    results = np.ones((3, 1, 8), F32), np.ones(16, np.uint8)
    call = jax.ffi.ffi_call("jax_xpu_dnn_workspace_convolution_backward_weights", results)
    x = np.ones((2, 9, 8), F32)
    with pytest.raises(Exception, match="the workspace is too small"):
        jax.block_until_ready(call(x, x, **attributes))


def test_dense_passes_reach_cudnn_without_copies():
    args = operands(DENSE, BF16)
    text = Backend("auto").compile(three_passes(DENSE), *args).as_text()
    kinds = re.findall(r'custom_call_target="__cudnn\$conv(\w+)"', text)
    assert sorted(kinds) == ["BackwardFilter", "BackwardInput", "Forward"]
    assert " pad(" not in text
    Backend("auto").check(three_passes(DENSE), args, expected_passes(DENSE, *args), slack=4e-3)


def test_a_transposed_convolution_reaches_cudnn_as_a_data_gradient():
    _, w, dy = operands(DENSE, BF16)
    flax_kernel = w[::-1, ::-1].swapaxes(-1, -2)

    def up(x, kernel):
        return xdnn.conv_transpose(x, kernel, (2, 2), "SAME")

    assert "__cudnn$convBackwardInput" in Backend("auto").compile(up, dy, flax_kernel).as_text()
    expected = oracle.backward_data(dy, w, DENSE.x, **DENSE.geometry)
    Backend("auto").check(up, (dy, flax_kernel), expected, slack=4e-3)


def test_highest_precision_rounds_a_dense_layer_once():
    x, w, _ = operands(DENSE, BF16)
    bias = random(DENSE.y[-1:], BF16)

    def layer(x, w, bias):
        return xdnn.convolution(x, w, bias, precision="highest", **DENSE.geometry)

    expected = oracle.convolution(x, w, **DENSE.geometry) + oracle.real(bias)
    Backend("auto").check(layer, (x, w, bias), expected)
