"""Fixtures that force the backend and the instruction set, so that XLA never passes for us."""

import os

import hypothesis
import jax
import numpy as np
import pytest

import jax_xpu_dnn as xdnn
from jax_xpu_dnn.backends import cpu, sycl
from tests.harness import F64, Backend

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


def pytest_configure():
    # Several test processes share a GPU, and the tolerances there leave no room for TF32.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if jax.default_backend() != "cpu":
        jax.config.update("jax_default_matmul_precision", "highest")


def pytest_addoption(parser):
    parser.addoption(
        "--backends",
        type=lambda names: names.split(","),
        help="run only the conformance suite, on these backends: for example sycl,onednn",
    )
    parser.addoption(
        "--all-blocks",
        action="store_true",
        help="on the SYCL backends, run every test of the norms, softmax and attention on each",
    )


def pytest_generate_tests(metafunc):
    named = metafunc.config.getoption("backends")
    marks = metafunc.definition.iter_markers("parametrize")
    has_own_backends = any("backend" in mark.args[0] for mark in marks)
    if "backend" in metafunc.fixturenames and not has_own_backends:
        metafunc.parametrize("backend", named or ["native", "xla"], indirect=True)
    if "native" in metafunc.fixturenames and named:
        metafunc.parametrize("native", [x for x in named if x != "xla"], indirect=True)


def pytest_collection_modifyitems(config, items):
    """With `--backends`, keeps the tests that take one, and the folders of GPU tests."""
    named = config.getoption("backends")
    on_sycl = [name for name in named or () if name in sycl.BACKENDS]

    def is_left_for_later(item):
        """Both SYCL backends have the same kernels for these, and the CPU's patterns."""
        name = _parameters(item).get("backend") or _parameters(item).get("native")
        is_first = name in on_sycl[:1] and item.path.parent.name in ("operations", "cpu")
        return name in on_sycl and item.get_closest_marker("blocks") and not is_first

    def is_wanted(item):
        if not config.getoption("all_blocks") and is_left_for_later(item):
            return False
        if item.path.parent.name == "sycl":
            return bool(on_sycl)
        if not named or (item.path.parent.name == "cuda" and "native" in named):
            return True
        return any(_parameters(item).get(name) in named for name in ("backend", "native"))

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


def _parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _selected(request):
    chosen = Backend(getattr(request, "param", "native"))
    if chosen.has_gpu_kernels:
        values = jax.tree.leaves(_parameters(request.node))
        if any(isinstance(value, np.dtype) and value == F64 for value in values):
            pytest.skip("the GPU kernels have no float64")
        if mark := request.node.get_closest_marker("cpu_kernels"):
            pytest.skip(f"only for the CPU kernels: {mark.args[0]}")
    with xdnn.use_backend(chosen.name):
        yield chosen


@pytest.fixture
def backend(request):
    """Our kernels and XLA in turn, or each of `--backends`, selected for the whole test."""
    yield from _selected(request)


@pytest.fixture
def native(request):
    """Our kernels alone, or each of `--backends`."""
    yield from _selected(request)


@pytest.fixture(params=[*cpu.ISAS, *STAND_INS])
def isa(request):
    """Our CPU kernels on each instruction set in turn."""
    name = request.param
    if name not in cpu.extension().supported_isas():
        pytest.skip(f"this {'build' if name in STAND_INS else 'processor'} lacks {name}")
    return Backend("native", (name,))


@pytest.fixture
def fast_math():
    with xdnn.fast_math():
        yield


@pytest.fixture
def nnx():
    """Flax's, which may not import on a JAX that is newer than it."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
