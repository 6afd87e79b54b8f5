import pytest


@pytest.fixture
def kernels(native):
    if not native.has_gpu_kernels or native.name == "onednn":
        pytest.skip("needs our own kernels on a SYCL device or an NVIDIA GPU")
    return native
