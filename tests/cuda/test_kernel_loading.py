"""When the kernels are loaded, and what happens where they cannot or must not run."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from jax_xpu_dnn.backends import cuda
from tests.cases import three_passes
from tests.cuda.test_lowering import lowered, our_calls
from tests.cuda.test_tuned_kernels import LAYERS


def output_of(program, *args, **environment):
    command, root = [sys.executable, "-c", program, *args], Path(__file__).parents[2]
    result = subprocess.run(
        command, capture_output=True, text=True, cwd=root, env=os.environ | environment
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def test_every_target_has_a_handler_that_loads_the_kernels(extension):
    for stages in cuda.extension().registrations().values():
        assert set(stages) == {"initialize", "execute"}


def test_the_kernels_of_every_folder_are_listed(extension):
    kernels = cuda.extension().inventory()["kernels"]
    for name in ("DepthwiseGradient", "Toeplitz", "PackWeights", "AddParts", "3gpu", "probe"):
        assert any(name in kernel for kernel in kernels), name


BEHIND_A_BRANCH = """
import sys, jax, numpy as np, jax_xpu_dnn as xdnn
from jax_xpu_dnn.backends import cuda
layer = lambda x: xdnn.convolution(x, x[0, :3, None], padding=1, groups=8)
program = jax.jit(lambda taken, x: jax.lax.cond(taken, layer, lambda x: x, x))
args = False, np.ones((1, 9, 8), np.float32)
with xdnn.use_backend("native"):
    if sys.argv[1] == "plain":
        allowed = [jax.export.DisabledSafetyCheck.custom_call(x) for x in xdnn.FFI_TARGETS]
        program = jax.export.export(program, disabled_checks=allowed)(*args).call
    before = cuda.extension().inventory()["devices"]
    program(*args).block_until_ready()
print(before, cuda.extension().inventory()["devices"])
"""


@pytest.mark.parametrize("target", ["plain", "workspace"])
def test_a_program_loads_the_kernels_before_it_reaches_one(gpu, target):
    assert output_of(BEHIND_A_BRANCH, target) == "[] [0]"


def test_the_probe_finds_a_card_without_usable_code(gpu):
    """Together, these variables make the driver ignore both machine code and PTX."""
    program = "from jax_xpu_dnn import _cuda; print(_cuda.device_error([0]))"
    hidden = {"CUDA_FORCE_PTX_JIT": "1", "CUDA_DISABLE_PTX_JIT": "1", "JAX_PLATFORMS": "cpu"}
    assert "no code that GPU 0 can run" in output_of(program, **hidden)
    assert cuda.extension().device_error([0]) == ""


def test_auto_falls_back_if_the_probe_fails(extension, monkeypatch, request):
    for cached in (cuda.load_error, cuda.warn_if_unusable):
        cached.cache_clear()
        request.addfinalizer(cached.cache_clear)
    monkeypatch.setattr(cuda.extension(), "device_error", lambda devices: "no code for GPU 0")
    _, case = LAYERS["3x3"]
    shapes = case.x, case.w, case.y
    with pytest.warns(UserWarning, match="leaves all work on this GPU to XLA: no code for GPU 0"):
        assert not our_calls(lowered(three_passes(case), shapes))
    with pytest.raises(ValueError, match="no code for GPU 0"):
        lowered(three_passes(case), shapes, backend="native")


WITHOUT_TF32 = """
from tests.cuda.test_lowering import BF16, F32, LAYERS, lowered, our_calls, three_passes
for name, dtype in ("stem", F32), ("stem", BF16), ("3x3", F32):
    _, case = LAYERS[name]
    print(len(our_calls(lowered(three_passes(case), (case.x, case.w, case.y), dtype))))
"""


def test_nvidias_variable_forbids_tf32(extension):
    assert output_of(WITHOUT_TF32, NVIDIA_TF32_OVERRIDE="0").split() == ["0", "3", "3"]
