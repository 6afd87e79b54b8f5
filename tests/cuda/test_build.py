import os
import subprocess
import sys
from pathlib import Path


def test_asking_for_cuda_without_nvcc_fails_with_the_reason(tmp_path):
    options = "-DJAX_XPU_DNN_CUDA=ON", f"-DPython_EXECUTABLE={sys.executable}"
    result = subprocess.run(
        [sys.executable, "-m", "cmake", "-S", Path(__file__).parents[2], "-B", tmp_path, *options],
        env=os.environ | {"CUDACXX": str(tmp_path / "missing")},
        capture_output=True,
        text=True,
    )
    assert result.returncode != 0
    assert "JAX_XPU_DNN_CUDA=ON needs nvcc" in result.stderr
