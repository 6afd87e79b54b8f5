"""Fixtures that force the backend and the instruction set, so that XLA never passes for us."""

import hypothesis
import jax
import pytest

import jax_xpu_dnn as xdnn
from jax_xpu_dnn.backends import cpu
from tests.harness import Backend

STAND_INS = ("emulated_avx512_vnni", "emulated_avx512_bf16", "emulated_amx")

# Every run draws the same examples. `--hypothesis-profile=search` looks for new failures.
hypothesis.settings.register_profile(
    "seeded",
    max_examples=10,
    derandomize=True,
    deadline=None,
    report_multiple_bugs=False,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.register_profile(
    "search", hypothesis.settings.get_profile("seeded"), max_examples=300, derandomize=False
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(params=["native", "xla"])
def backend(request):
    """Each backend in turn, selected for the whole test. A new backend joins the suite here."""
    with xdnn.use_backend(request.param):
        yield Backend(request.param)


@pytest.fixture
def native():
    """Our kernels alone."""
    with xdnn.use_backend("native"):
        yield Backend("native")


@pytest.fixture(params=[*cpu.ISAS, *STAND_INS])
def isa(request):
    """Our CPU kernels on each instruction set in turn."""
    name = request.param
    if name not in cpu.extension().supported_isas():
        pytest.skip(f"this {'build' if name in STAND_INS else 'processor'} lacks {name}")
    return Backend("native", (name,))


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
