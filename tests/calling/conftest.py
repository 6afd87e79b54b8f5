"""How a function is called is the same on every backend, so these tests use only our own."""

import pytest

import jax_xpu_dnn as xdnn


@pytest.fixture(autouse=True)
def our_kernels():
    with xdnn.use_backend("native"):
        yield
