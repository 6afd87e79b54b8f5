"""Importing starts nothing, and a JAX that does not fit gets a message and keeps working."""

import re
import subprocess

import jax
import jaxlib
import pytest

from jax_xpu_dnn.backends import cpu, cuda, sycl
from tests.harness import python

# The CPU extension, but each handler tells XLA that it was built for another version of the FFI.
OTHER_HEADERS = """
import ctypes, sys, types
import jax

@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
def handler(frame):
    extension = ctypes.c_void_p.from_address(frame + 8).value
    metadata = ctypes.c_void_p.from_address(extension + 24).value
    (ctypes.c_int * 2).from_address(metadata + 24)[:] = 0, int(sys.argv[1])

module = sys.modules["jax_xpu_dnn._cpu"] = types.ModuleType("_cpu")
module.registrations = lambda: {"jax_xpu_dnn_matmul": jax.ffi.pycapsule(handler)}
module.jaxlib_version = "7.7.7"
if sys.argv[2] == "after":
    jax.devices()

import jax_xpu_dnn as xdnn
a = jax.numpy.ones((128, 128))
print(xdnn.matmul(a, a)[0, 0], flush=True)
with xdnn.use_backend("native"):
    xdnn.matmul(a, a)
"""


@pytest.mark.usefixtures("nnx")
def test_importing_starts_no_backend():
    script = """
import jax_xpu_dnn, jax_xpu_dnn.linen, jax_xpu_dnn.nnx
from jax._src import xla_bridge
print(xla_bridge.backends_are_initialized(), "libsycl" in open("/proc/self/maps").read())
"""
    result = python("-c", script)
    assert result.stdout.split() == ["False", "False"], result.stderr


@pytest.mark.parametrize(("ffi_version", "when"), [(999, "before"), (0, "before"), (999, "after")])
def test_a_refused_extension_warns_and_leaves_the_work_to_xla(ffi_version, when):
    result = python("-c", OTHER_HEADERS, str(ffi_version), when)
    assert result.stdout.split() == ["128.0"], result.stderr
    reason = f"the headers of jaxlib 7.7.7, which jaxlib {jaxlib.__version__} does not accept"
    assert f"UserWarning: jax_xpu_dnn: the CPU extension was built with {reason}" in result.stderr
    assert re.search(f"ValueError: backend='native' cannot run .*{reason}", result.stderr)


@pytest.mark.parametrize("package", ["jax", "jaxlib"])
def test_an_old_release_is_refused_at_import_and_still_starts(package):
    script = f"""
import jax, {package}.version
{package}.version.__version_info__ = 0, 10, 1
try:
    import jax_xpu_dnn
except ImportError as error:
    print(error, jax.numpy.ones(3).sum())
"""
    result = python("-c", script)
    assert f"needs jax and jaxlib 0.10.2 or newer, and found jax {jax.__version__}" in result.stdout
    assert result.stdout.endswith(" 3.0\n")


@pytest.mark.parametrize("backend_module", [cpu, cuda, sycl], ids=["cpu", "cuda", "sycl"])
def test_an_extension_exports_only_its_entry_point_and_names_its_headers(backend_module):
    if error := backend_module.extension.error:
        pytest.skip(error)
    module = backend_module.extension()
    command = "nm", "--dynamic", "--defined-only", "--format=just-symbols", module.__file__
    symbols = subprocess.check_output(command, text=True).split()
    assert symbols == [f"PyInit_{module.__name__.rpartition('.')[2]}"]
    assert tuple(map(int, module.jaxlib_version.split(".")[:3])) >= (0, 10, 2)
