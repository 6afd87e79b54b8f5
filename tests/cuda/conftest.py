import jax
import pytest

from jax_xpu_dnn.backends import cuda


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
