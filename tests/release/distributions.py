"""What the files in dist/ hold. `make test-wheels` builds them, and runs this under pytest."""

import re
import subprocess
import tarfile
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def output(*command):
    return subprocess.check_output(command, cwd=ROOT, text=True)


def sources(*paths):
    listed = output("git", "ls-files", "--cached", "--others", "--exclude-standard", *paths)
    return {name for name in listed.splitlines() if (ROOT / name).exists()}


@pytest.fixture(params=["cp311-cp311", "cp312-abi3"])
def wheel(request):
    (path,) = ROOT.glob(f"dist/*-{request.param}-manylinux_*.whl")
    return path


def test_a_wheel_holds_the_sources_and_one_extension(wheel):
    names = [x.filename for x in zipfile.ZipFile(wheel).infolist() if not x.is_dir()]
    files = {name for name in names if ".dist-info/" not in name}
    (extension,) = files - sources("jax_xpu_dnn")
    assert extension.startswith("jax_xpu_dnn/_cpu.")
    assert extension.endswith(".abi3.so") == ("abi3" in wheel.name)
    assert files >= sources("jax_xpu_dnn") | {"jax_xpu_dnn/py.typed"}


def test_the_extension_has_one_export_and_no_stand_ins_or_search_path(wheel, tmp_path):
    zipfile.ZipFile(wheel).extractall(tmp_path)
    (extension,) = tmp_path.rglob("*.so")
    exports = output("nm", "--dynamic", "--defined-only", "--format=just-symbols", extension)
    assert exports.split() == ["PyInit__cpu"]
    assert b"emulated" not in extension.read_bytes().lower()
    assert "PATH)" not in output("readelf", "--dynamic", extension)


def test_the_extension_has_the_headers_of_the_oldest_supported_jaxlib(wheel, tmp_path):
    zipfile.ZipFile(wheel).extractall(tmp_path)
    (extension,) = tmp_path.rglob("*.so")
    # The module's `jaxlib_version`. It cannot be imported here, since it may be for another Python.
    versions = re.findall(rb"(?<=\0)\d+\.\d+\.\d+(?=\0)", extension.read_bytes())
    assert versions == [b"0.10.2"]


def test_auditwheel_agrees_with_the_tag(wheel):
    report = " ".join(output("auditwheel", "show", wheel).split())
    tag = report.partition('is consistent with the following platform tag: "')[2].partition('"')[0]
    assert tag.startswith("manylinux_") and tag in wheel.name, report


def test_the_sdist_holds_the_sources_alone():
    (path,) = ROOT.glob("dist/*.tar.gz")
    with tarfile.open(path) as archive:
        files = {name.partition("/")[2] for name in archive.getnames()}
    assert files == sources(":!.ci") | {"PKG-INFO"}
