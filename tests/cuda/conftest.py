import jax
import pytest

import jax_xpu_dnn as xdnn
from jax_xpu_dnn.backends import cuda
from tests.cuda import cudnn_stand_in


@pytest.fixture
def extension():
    if error := cuda.load_error():
        pytest.skip(error)


@pytest.fixture
def gpu(request):
    """Our kernels on an NVIDIA GPU, at the default precision, which allows TF32."""
    if "NVIDIA" not in jax.devices()[0].device_kind:
        pytest.skip("needs an NVIDIA GPU")
    request.getfixturevalue("extension")
    with jax.default_matmul_precision("default"):
        yield


@pytest.fixture
def auto_on_cuda(monkeypatch):
    """What "auto" does on an NVIDIA GPU. Without one, it runs on the CPU with cuDNN's stand-in."""
    if "NVIDIA" not in jax.devices()[0].device_kind:
        cudnn_stand_in.install(monkeypatch)
    with xdnn.use_backend("auto"):
        yield
