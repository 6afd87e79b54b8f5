"""Programs lowered for CUDA, which needs no GPU."""

import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jax_xpu_dnn as xdnn
from jax_xpu_dnn.backends import cuda
from tests.cases import Case, three_passes
from tests.cuda.test_tuned_kernels import LAYERS
from tests.harness import BF16, F16, F32, I8


def lowered(function, shapes, dtype=BF16, backend="auto"):
    args = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    with xdnn.use_backend(backend), jax.default_matmul_precision("default"):
        return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def our_calls(text):
    return re.findall(r"custom_call @jax_xpu_dnn_(\w+)", text)


@pytest.mark.parametrize("name", LAYERS)
def test_auto_gives_these_layers_to_our_kernels(extension, name):
    _, case = LAYERS[name]
    text = lowered(three_passes(case), (case.x, case.w, case.y))
    passes = "", "_backward_data", "_backward_weights"
    assert our_calls(text) == [f"workspace_convolution{suffix}" for suffix in passes]


@pytest.mark.parametrize("name", ["add", "sub", "mul", "div", "max"])
def test_a_batch_norm_takes_no_second_pass(extension, name):
    """A maximum does, which shows as a workspace for the sums in f32."""
    shapes = (2, 8, 8, 32), (3, 3, 1, 32), (32,)

    def layer(x, w, values):
        steps = [xdnn.Binary(step, values) for step in (name, "mul", "add")]
        return xdnn.convolution(x, w, values, groups=32, padding=1, post_ops=[*steps, "relu"])

    (workspace,) = re.findall(r"tensor<(\d+)xui8>", lowered(layer, shapes))
    assert (int(workspace) >= 4 * np.prod(shapes[0])) == (name == "max")


def test_a_narrow_layer_with_a_bias_and_an_activation_has_a_gradient(extension):
    def loss(x, w, bias):
        return xdnn.convolution(x, w, bias, padding=1, post_ops="silu").sum()

    text = lowered(jax.value_and_grad(loss), ((2, 8, 8, 3), (3, 3, 3, 8), (8,)))
    assert our_calls(text) == ["workspace_convolution", "workspace_convolution_backward_data"]


@pytest.mark.parametrize("groups", [1, 2])
def test_auto_leaves_dense_work_to_xla_in_its_own_type(extension, groups):
    case = Case((2, 16, 16, 256), 256, stride=2, padding=1, groups=groups)
    text = lowered(three_passes(case), (case.x, case.w, case.y))
    convolutions = re.findall(r"stablehlo.convolution.*", text)
    assert len(convolutions) == 3 and not our_calls(text)
    assert not any("f32" in line for line in convolutions)
    assert "pad = [[1, 1], [1, 1]]" in convolutions[0]


@pytest.mark.parametrize("dtype", [F32, BF16, I8], ids=str)
def test_native_takes_a_matmul_that_auto_leaves(extension, dtype):
    shapes = (100, 300), (300, 70)
    assert our_calls(lowered(xdnn.matmul, shapes, dtype, "native")) == ["workspace_matmul"]
    assert not our_calls(lowered(xdnn.matmul, shapes, dtype))


def test_more_tiles_than_32_bits_count_are_left_to_xla(extension):
    pads = (4096, 4096), (4096, 4096), (1, 1)
    case = Case((1, 1, 1, 1 << 18, 8), 8, padding=pads, dilation=(4096, 4096, 1), groups=8)
    assert not our_calls(lowered(three_passes(case), (case.x, case.w, case.y)))


@pytest.mark.parametrize(("dtype", "sums"), [(F16, "f32"), (BF16, "bf16")], ids=str)
def test_sums_that_a_step_scales_back_do_not_overflow_f16(extension, dtype, sums):
    def scaled(a, b):
        return xdnn.matmul(a, b, post_ops=[xdnn.Binary("mul", 1 / 256)])

    text = lowered(scaled, ((64, 512), (512, 64)), dtype)
    assert re.search(f"dot_general.*-> tensor<64x64x{sums}>", text)


def test_an_int8_matmul_reaches_xla_as_it_is(extension, monkeypatch):
    monkeypatch.delenv("XLA_FLAGS", raising=False)
    text = lowered(xdnn.matmul, ((64, 512), (512, 64)), I8)
    assert re.search(r"dot_general.*\(tensor<64x512xi8>, tensor<512x64xi8>\) -> \S+xi32>", text)


def test_an_int8_matmul_avoids_kernels_that_xla_has_not_checked(extension, monkeypatch):
    jax.devices()  # XLA has read its flags.
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_autotune_level=0")
    text = lowered(lambda a, b: xdnn.matmul(a, b), ((64, 512), (512, 64)), I8)  # Not yet cached.
    assert re.search(r"dot_general.*\(tensor<64x512xf64>, tensor<512x64xf64>\)", text)


def test_native_refuses_float64(extension, x64):
    with pytest.raises(ValueError, match="no float64"):
        lowered(xdnn.matmul, ((4, 4), (4, 4)), np.float64, "native")


WITHOUT_THE_EXTENSION = """
import sys, warnings
sys.modules["jax_xpu_dnn._cuda"] = None
from tests.cuda.test_lowering import LAYERS, lowered, our_calls, three_passes
warnings.simplefilter("always")
for _, case in (LAYERS["3x3"], LAYERS["stem"]):
    assert not our_calls(lowered(three_passes(case), (case.x, case.w, case.y)))
lowered(three_passes(case), (case.x, case.w, case.y), backend="native")
"""


def test_without_the_extension_auto_warns_once_and_native_raises():
    command = [sys.executable, "-c", WITHOUT_THE_EXTENSION]
    errors = subprocess.run(
        command, capture_output=True, text=True, cwd=Path(__file__).parents[2]
    ).stderr
    assert len(re.findall("UserWarning: .*JAX_XPU_DNN_CUDA=ON", errors)) == 1
    assert re.search("ValueError: backend='native' cannot run .*JAX_XPU_DNN_CUDA=ON", errors)


@pytest.mark.parametrize(
    ("case", "dtype", "kernel"),
    [
        (Case((8, 28, 28, 64), 64, padding=1), BF16, "bf16 tensor-core"),
        (Case((8, 28, 28, 64), 64, padding=1), I8, "int8 tensor-core"),
        (Case((8, 28, 28, 96), 96, kernel=7, groups=96), I8, "strips"),
    ],
)
def test_only_dense_layers_get_tiles_on_tensor_cores(extension, monkeypatch, case, dtype, kernel):
    plans, plan = [], cuda.plan
    monkeypatch.setattr(cuda, "plan", lambda *args: plans.append(plan(*args)) or plans[-1])
    lowered(lambda x, w: xdnn.convolution(x, w, **case.options), (case.x, case.w), dtype, "native")
    assert kernel in plans[-1].kernel
