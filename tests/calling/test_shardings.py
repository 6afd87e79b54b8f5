"""`in_shardings` and `out_shardings`, in a process of its own that has four devices.

Some of its tests use nnx.
"""

from tests.harness import python


def test_on_four_devices():
    result = python(
        "-m",
        "pytest",
        "-q",
        "tests/calling/on_four_devices.py",
        JAX_NUM_CPU_DEVICES="4",
        JAX_PLATFORMS="cpu",
    )
    assert result.returncode == 0, result.stdout + result.stderr
