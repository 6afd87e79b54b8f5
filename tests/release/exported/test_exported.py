"""Programs that earlier releases exported still load, and give the right values."""

import re

import jax
import numpy as np
import pytest

from jax_xpu_dnn.backends import cpu
from jax_xpu_dnn.backends.ffi import CHAIN_TARGET
from tests import oracle
from tests.freezing import saved_model
from tests.harness import Backend, random
from tests.release.exported.contractions import SAME
from tests.release.exported.programs import PROGRAMS

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu", reason="needs a processor as JAX's default device"
)


def load(name):
    return jax.export.deserialize(bytearray(PROGRAMS[name].path(name).read_bytes()))


def results(name, *arguments):
    """By instruction set."""
    return Backend("native").results(load(name).call, *arguments)


@pytest.mark.parametrize("name", PROGRAMS)
def test_values(name):
    program = PROGRAMS[name]
    called = set(re.findall(r"custom_call @jax_xpu_dnn_(\w+)", load(name).mlir_module()))
    assert called == set(program.targets.split())
    with jax.enable_x64(program.needs_x64):
        for isa, own in results(name, *program.arguments).items():
            program.check(own, program.arguments, f"on {isa}")


def test_every_target_and_every_file_has_a_program():
    targets = {f"jax_xpu_dnn_{x}" for program in PROGRAMS.values() for x in program.targets.split()}
    # An export takes a chain apart, so only a saved frozen model has that target.
    assert (
        CHAIN_TARGET.encode() in (saved_model.FOLDER / "version_1_blocks.safetensors").read_bytes()
    )
    assert targets | {CHAIN_TARGET} == set(cpu.extension().registrations())
    paths = {program.path(name) for name, program in PROGRAMS.items()}
    assert paths == set(next(iter(paths)).parents[1].glob("format_*/*"))


@pytest.mark.parametrize("batch", [1, 5])
def test_other_batch_sizes(batch):
    program = PROGRAMS["symbolic_batch"]
    x, *weights = program.arguments
    arguments = [random((batch, *x.shape[1:])).round(), *weights]
    for isa, own in results("symbolic_batch", *arguments).items():
        program.check(own, arguments, f"on {isa}")


def test_an_output_of_a_former_winograd_layer_depends_on_its_window_alone():
    x, w, dy = (random(each.shape) for each in PROGRAMS["three_by_three"].arguments)
    x[:, 3:10, 3:10] = dy[:, 3:10, 3:10] = 0
    x[0, 13, 13] = 1e20
    outside = np.ones(x.shape[:-1], bool)
    outside[0, 12:15, 12:15] = False
    expected = oracle.convolution(x, w, **SAME)[outside]
    for isa, (y, dx, _) in results("three_by_three", x, w, dy).items():
        assert not y[:, 4:9, 4:9].any() and not dx[:, 4:9, 4:9].any(), isa
        np.testing.assert_allclose(y[outside], expected, atol=1e-3, err_msg=isa)
