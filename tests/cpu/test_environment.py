"""Choosing the backend and the instruction set, and what a fresh process does."""

import os

import jax
import pytest

import jax_xpu_dnn as xdnn
from jax_xpu_dnn.backends import cpu
from tests.harness import Backend, custom_calls, python, randoms, using_isa

INFO = ("-m", "jax_xpu_dnn", "info")


def test_use_backend_is_part_of_the_cache_key_and_nests():
    layer, args = jax.jit(lambda x, w: xdnn.convolution(x, w)), randoms((1, 4, 2), (2, 2, 2))

    def count():
        return len(custom_calls(layer.lower(*args).compile()))

    with xdnn.use_backend("native"):
        assert count() == 1
        with xdnn.use_backend("xla"):
            assert count() == 0
        assert count() == 1


def test_use_backend_inside_a_trace_also_holds_for_the_gradient():
    def loss(a, b):
        with xdnn.use_backend("native"):
            c = xdnn.matmul(a, b)
        return xdnn.matmul(c, c).sum()

    program = Backend("xla").compile(jax.grad(loss, (0, 1)), *randoms((3, 3), (3, 3)))
    assert len(custom_calls(program)) == 3


def test_auto_leaves_only_tiny_operations_to_xla():
    for shapes, count in (([(1, 3, 2), (2, 2, 2)], 0), ([(2, 16, 16, 32), (3, 3, 32, 32)], 1)):
        assert (
            len(custom_calls(Backend("auto").compile(xdnn.convolution, *randoms(*shapes)))) == count
        )


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="these are the rules for a processor")
@pytest.mark.parametrize(
    ("a", "b", "dtype", "backend"),
    [
        ((8, 256), (256, 256), "float32", "xla"),
        ((64, 512), (512, 512), "float32", "native"),
        ((1, 640), (640, 1024), "float32", "xla"),
        ((1, 641), (641, 1024), "float32", "native"),
        ((1, 640), (640, 1024), "bfloat16", "native"),
        ((8, 64), (64, 64), "int8", "native"),
        ((4096, 1), (1, 4096), "float32", "xla"),
    ],
)
def test_auto_takes_a_matmul_sooner_where_xla_is_slow(a, b, dtype, backend):
    with xdnn.use_backend("auto"):
        (record,) = xdnn.explain(xdnn.matmul)(*(jax.ShapeDtypeStruct(x, dtype) for x in (a, b)))
    assert record.backend == backend


@pytest.mark.parametrize("name", ["sycl", "onednn"])
def test_a_backend_that_is_not_built_raises_with_the_command_that_builds_it(name):
    script = """
import sys
sys.modules["jax_xpu_dnn._sycl"] = None
import jax_xpu_dnn as xdnn
xdnn.matmul([[1.0]], [[1.0]])
"""
    error = python("-c", script, JAX_XPU_DNN_BACKEND=name).stderr.splitlines()[-1]
    assert error.startswith(f"RuntimeError: backend={name!r} cannot run")
    assert "JAX_XPU_DNN_SYCL=ON" in error


def test_auto_leaves_the_oneapi_platform_to_xla():
    with xdnn.use_backend("auto"):
        traced = jax.jit(xdnn.convolution).trace(*randoms((2, 16, 16, 32), (3, 3, 32, 32)))
    assert "@jax_xpu_dnn" in traced.lower(lowering_platforms=("cpu",)).as_text()
    assert "@jax_xpu_dnn" not in traced.lower(lowering_platforms=("oneapi",)).as_text()


def test_info_names_the_best_kernels_and_each_backend():
    report = python(*INFO).stdout
    best = [isa for isa in cpu.ISAS if isa in cpu.extension().supported_isas()][-1]
    assert f"kernels for {best} " in report
    assert all(name in report for name in ("auto", "native", "xla", "sycl", "onednn"))


def test_variables_set_the_default_backend_and_cap_the_kernels():
    script = """
import jax, jax_xpu_dnn as xdnn
a = jax.numpy.ones((2, 2))
print("jax_xpu_dnn_matmul" in jax.jit(xdnn.matmul).lower(a, a).as_text(), xdnn.matmul(a, a).sum())
print(xdnn.backends.cpu.extension().current_isa())
"""
    result = python("-c", script, JAX_XPU_DNN_BACKEND="native", JAX_XPU_DNN_MAX_ISA="portable")
    assert result.stdout.split() == ["True", "8.0", "portable"], result.stderr


@pytest.mark.parametrize("cap", cpu.ISAS)
def test_a_cap_selects_the_best_supported_set_up_to_it(cap):
    extension, allowed = cpu.extension(), [cap]
    while parent := extension.isa_parents()[allowed[-1]]:
        allowed.append(parent)
    best = [isa for isa in extension.supported_isas() if isa in allowed][-1]
    with using_isa("portable"):
        extension.cap_isa(cap)
        assert extension.current_isa() == best


@pytest.mark.parametrize("variable", ["JAX_XPU_DNN_BACKEND", "JAX_XPU_DNN_MAX_ISA"])
def test_an_unknown_value_of_a_variable_is_an_error(variable):
    result = python(*INFO, **{variable: "fastest"})
    assert result.returncode != 0
    assert f"{variable}='fastest'" in result.stderr


def test_results_have_the_same_bits_on_one_core_and_on_all():
    if not hasattr(os, "sched_getaffinity") or len(os.sched_getaffinity(0)) < 2:
        pytest.skip("this machine lacks a second core, or a way to pin a process")
    script = """
import hashlib, os, sys
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
import functools, jax, jax_xpu_dnn as xdnn
from tests.harness import BF16, F32, randoms, with_gradients
conv = functools.partial(xdnn.convolution, padding=1)
for function, *shapes in (
    (conv, (4, 30, 30, 64), (3, 3, 64, 64)),
    (conv, (4, 60, 60, 3), (3, 3, 3, 20)),
    (conv, (1, 5, 5, 600), (3, 3, 600, 40)),
    (functools.partial(conv, groups=40), (4, 50, 50, 40), (3, 3, 1, 40)),
    (functools.partial(conv, groups=8), (4, 30, 30, 64), (3, 3, 8, 64)),
    (xdnn.matmul, (20, 30000), (30000, 24)),
    (xdnn.matmul, (1, 3000), (3000, 700)),
):
    for dtype in (F32, BF16):
        results = jax.jit(with_gradients(function))(*randoms(*shapes, dtype=dtype))
        print(hashlib.sha256(b"".join(x.tobytes() for x in jax.tree.leaves(results))).hexdigest())
"""
    one, every = (python("-c", script, n, JAX_XPU_DNN_BACKEND="native") for n in ("1", "4096"))
    assert len(one.stdout.split()) == 14, one.stderr
    assert one.stdout == every.stdout, every.stderr
