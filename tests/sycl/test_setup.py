"""Finding the runtime and the device, the refusals, export and several devices."""

import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import jax_xpu_dnn as xdnn
from jax_xpu_dnn.backends import sycl
from tests.harness import F64, assert_close, python, randoms

PRODUCT = "import jax_xpu_dnn as xdnn; xdnn.matmul([[1.0]], [[1.0]])"


def test_importing_the_package_loads_no_runtime():
    script = "import jax_xpu_dnn; print(open('/proc/self/maps').read())"
    loaded = python("-c", script, JAX_PLATFORMS="cpu").stdout
    assert "/_sycl." in loaded and "libjax_xpu_dnn_sycl" not in loaded and "libdnnl" not in loaded


def test_info_names_the_device():
    report = python("-m", "jax_xpu_dnn", "info").stdout
    assert sycl.extension().devices()[0] in report and "oneDNN 3." in report


@pytest.mark.parametrize("selector", ["opencl:fpga", "nonsense"])
def test_a_selector_without_a_device_gives_one_message(selector):
    result = python("-c", PRODUCT, JAX_XPU_DNN_BACKEND="sycl", ONEAPI_DEVICE_SELECTOR=selector)
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1] == (
        "RuntimeError: backend='sycl' cannot run: "
        f"no SYCL device matches ONEAPI_DEVICE_SELECTOR={selector!r}"
    )


def test_a_library_that_does_not_load_gives_one_message_and_spares_the_cpu(tmp_path):
    package = Path(xdnn.__file__).parent
    shutil.copytree(package, tmp_path / package.name, ignore=shutil.ignore_patterns("libjax*"))
    script = f"""
import sys; sys.path.insert(0, {str(tmp_path)!r})
{PRODUCT}
print("done")
with xdnn.use_backend("onednn"):
    xdnn.matmul([[1.0]], [[1.0]])
"""
    result = python("-c", script, JAX_XPU_DNN_BACKEND="native", JAX_PLATFORMS="cpu")
    assert result.stdout == "done\n"
    assert "the SYCL runtime did not load" in result.stderr.splitlines()[-1]


def test_float64_is_refused(backend, x64):
    with pytest.raises(ValueError, match=f"backend='{backend.name}' cannot run matmul.*float64"):
        xdnn.matmul(*randoms((2, 2), (2, 2), dtype=F64))


@pytest.mark.parametrize(
    ("name", "target"), [("native", ""), ("sycl", "sycl_"), ("onednn", "onednn_")]
)
def test_lowering_for_oneapi_names_a_registered_target(name, target):
    with xdnn.use_backend(name):
        traced = jax.jit(xdnn.matmul).trace(*randoms((2, 2), (2, 2)))
        program = traced.lower(lowering_platforms=("oneapi",)).as_text()
    assert f"@jax_xpu_dnn_{target}matmul(" in program
    assert f"jax_xpu_dnn_{target}matmul" in sycl.extension().registrations()["ONEAPI"]


def test_an_exported_program_runs_in_a_new_process(backend, tmp_path):
    a, b = randoms((5, 6), (6, 7))
    allowed = jax.export.DisabledSafetyCheck.custom_call(f"jax_xpu_dnn_{backend.name}_matmul")
    program = jax.export.export(jax.jit(lambda: xdnn.matmul(a, b)), disabled_checks=[allowed])()
    (tmp_path / "program").write_bytes(program.serialize())
    script = """
import pathlib, sys, jax, jax_xpu_dnn
print(*jax.export.deserialize(bytearray(pathlib.Path(sys.argv[1]).read_bytes())).call().ravel())
"""
    result = python("-c", script, tmp_path / "program")
    assert_close(np.float32(result.stdout.split()), (a @ b).ravel(), result.stderr)


def test_a_sharded_batch_is_not_gathered(backend):
    script = """
import jax, jax_xpu_dnn as xdnn
from tests import oracle
from tests.cases import Case
from tests.harness import assert_close, randoms
case = Case((4, 6, 6, 8), 8)
x, w = randoms(case.x, case.w)
split = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "data"), jax.P("data"))
program = jax.jit(xdnn.convolution).lower(jax.device_put(x, split), w).compile()
assert "all-gather" not in program.as_text()
assert_close(program(jax.device_put(x, split), w), oracle.convolution(x, w, **case.geometry))
"""
    variables = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    result = python("-c", script, JAX_XPU_DNN_BACKEND=backend.name, **variables)
    assert result.returncode == 0, result.stderr
