"""What a release promises. Names and optional arguments may be added, but none may change."""

import dataclasses
import inspect
import re
import tomllib
from pathlib import Path

import jax
import numpy as np
import pytest

import jax_xpu_dnn as xdnn
from jax_xpu_dnn.backends import cpu, cuda, request, sycl
from jax_xpu_dnn.core import epilogue

ROOT = Path(__file__).parents[2]
OPERATIONS = ("convolution", "convolution_backward_data", "convolution_backward_weights", "matmul")
BLOCKS = ("attention", "layer_norm", "rms_norm", "batch_norm", "group_norm", "softmax")
OPERATIONS += (*BLOCKS, *(f"{name}_backward" for name in BLOCKS), "dequantizing_matmul")


def targets(*prefixes, operations=OPERATIONS):
    return {f"jax_xpu_dnn_{prefix}{name}" for prefix in prefixes for name in operations}


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([x.replace(annotation=x.empty) for x in parameters])


def found(pattern, *globs):
    paths = [path for glob in globs for path in ROOT.glob(glob)]
    return sorted({name for path in paths for name in re.findall(pattern, path.read_text())})


def attributes(function, *shapes, fast_math=False):
    """The names in the custom call of an operation."""
    with xdnn.use_backend("native"), xdnn.fast_math(fast_math):
        traced = jax.jit(function).trace(*(np.ones(shape, np.float32) for shape in shapes))
    text = traced.lower(lowering_platforms=("cpu",)).as_text()
    (listed,) = re.findall(r"backend_config = \{(.*?)\}", text)
    return sorted(re.findall(r"(\w+) = ", listed))


def public_api():
    for name in xdnn.__all__:
        value = getattr(xdnn, name)
        yield f"{name}{signature(value)}" if callable(value) else name
    for name in "linen", "nnx":
        module = getattr(xdnn, name)
        for layer in module.__all__:
            yield f"{name}.{layer}.__call__{signature(getattr(module, layer).__call__)}"
    yield f"Quantized.dequantize{signature(xdnn.Quantized.dequantize)}"
    (record,) = xdnn.explain(xdnn.matmul)(np.ones(2, np.float32), np.ones(2, np.float32))
    quantized = xdnn.quantize(np.ones(2, np.float32))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lists = {
        "member of Quantized": [
            name for name in dir(quantized) if not name.startswith(("_", "tree_"))
        ],
        "field of explain": [field.name for field in dataclasses.fields(record)],
        "Eltwise": [*epilogue.UNARY, *epilogue.PARAMETRIC],
        "Binary": epilogue.BINARY,
        "backend": request.BACKENDS,
        "instruction set": cpu.ISAS,
        "variable": found(r'"(JAX_XPU_DNN_\w+)"', "jax_xpu_dnn/**/*.py", "csrc/**/*.*"),
        "build option": found(r"option\((\w+) ", "CMakeLists.txt"),
        "extra": project["optional-dependencies"],
        "attribute of a convolution": attributes(xdnn.convolution, (1, 4, 2), (2, 2, 2)),
        "attribute of a convolution under fast_math": attributes(
            xdnn.convolution, (1, 4, 2), (2, 2, 2), fast_math=True
        ),
        "attribute of a matmul": attributes(xdnn.matmul, (2, 2), (2, 2)),
        "attribute of attention": attributes(xdnn.dot_product_attention, *[(2, 2, 2)] * 3),
        "attribute of a norm": attributes(xdnn.layer_norm, (2, 2)),
    }
    for kind, names in lists.items():
        yield f"{kind}: {' '.join(names)}"


def test_names_and_signatures():
    assert list(public_api()) == Path(__file__).with_name("public_api.txt").read_text().splitlines()


def test_the_cpu_targets():
    expected = targets("") | {
        f"jax_xpu_dnn_{name}" for name in ("column_sums", "concatenate", "elementwise", "max_pool")
    }
    expected |= {"jax_xpu_dnn_quantizing_matmul"}
    expected |= {"jax_xpu_dnn_convolution_chain"}
    assert set(cpu.extension().registrations()) == expected
    assert expected | targets("sycl_", "onednn_") <= set(xdnn.FFI_TARGETS)


def test_the_cuda_targets():
    if cuda.extension.error:
        pytest.skip(cuda.extension.error)
    halves = "batch_norm_statistics", *(f"normalized_{OPERATIONS[i]}" for i in (0, 2))
    expected = targets("", "workspace_", operations=OPERATIONS + halves)
    assert set(cuda.extension().registrations()) == expected


def test_the_sycl_targets():
    if sycl.extension.error:
        pytest.skip(sycl.extension.error)
    registered = {name: set(own) for name, own in sycl.extension().registrations().items()}
    assert registered == {
        "cpu": targets("sycl_", "onednn_"),
        "ONEAPI": targets("", "sycl_", "onednn_"),
    }
