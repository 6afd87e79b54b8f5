"""Runs the installed CPU extension's handlers with no JAX, whose own binaries need AVX.

This file stands in for XLA. The layouts are those of jaxlib's `xla/ffi/api/c_api.h`, in which every
field that matters here takes 8 bytes.
"""

import ctypes
import importlib.util
import sys
import types

import numpy as np

from tests.release.layers import BYTES, BYTES_PRODUCT, LAYERS

TYPES = {"bool": 1, "int8": 2, "int32": 4, "int64": 5, "float16": 10, "float32": 11}
ARRAY, SCALAR, STRING = 1, 3, 4
EXECUTE = 3
Function = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.POINTER(ctypes.c_uint64))

_alive = []


def address(values, dtype=np.uint64):
    _alive.append(np.ascontiguousarray(values, dtype))
    return _alive[-1].ctypes.data


def sized(*fields):
    """The fields of a struct that starts with its size and an empty list of extensions."""
    return [8 * (2 + len(fields)), 0, *fields]


@Function
def create_error(args):
    print(ctypes.string_at(args[2]).decode(), file=sys.stderr)
    return 1


@Function
def count_threads(args):
    ctypes.c_int64.from_address(args[3]).value = 0


def api():
    functions = [0] * 18
    for slot, function in (0, create_error), (12, count_threads):
        functions[slot] = ctypes.cast(function, ctypes.c_void_p).value
    return address(sized(*sized(0), 0, *functions))


def buffers(arrays):
    structs = [
        address(sized(TYPES[x.dtype.name], address(x, None), x.ndim, address(x.shape)))
        for x in arrays
    ]
    return sized(len(arrays), address([1] * len(arrays), np.int32), address(structs))


def attribute(value):
    """Its kind, and the address of its struct."""
    if isinstance(value, str):
        return STRING, address([address(list(value.encode()), np.uint8), len(value)])
    if isinstance(value, list):
        return ARRAY, address([TYPES["int64"], len(value), address(value, np.int64)])
    return SCALAR, address([TYPES[np.asarray(value).dtype.name], address(value, None)])


def call(extension, target, operands, shape, dtype, steps="", **attributes):
    attributes |= {"steps": steps, "index_strides": []}
    attributes |= {"zero_points": False, "highest_precision": False}
    names = sorted(attributes)
    kinds, values = zip(*(attribute(attributes[name]) for name in names), strict=True)
    spans = [attribute(name)[1] for name in names]
    dictionary = sized(len(names), address(kinds, np.int32), address(spans), address(values))
    result = np.zeros(shape, dtype)
    frame = sized(api(), 0, EXECUTE, *buffers(operands), *buffers([result]), *dictionary)

    unwrap = ctypes.PYFUNCTYPE(Function, ctypes.py_object, ctypes.c_char_p)
    capsule = extension.registrations()[f"jax_xpu_dnn_{target}"]
    handler = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)
    assert not handler(ctypes.c_uint64.from_address(address([*frame, 0]))), target
    return result


def passes(extension, layer):
    geometry = {"stride": [layer.stride] * 2, "dilation": [1, 1], "padding": [1, 1]}
    bias = layer.bias.reshape(1, 1, 1, -1)
    for target, operands, result, steps in (
        ("convolution", [layer.x, layer.w, bias], layer.y, "add,tanh"),
        ("convolution_backward_data", [layer.dy, layer.w], layer.x, ""),
        ("convolution_backward_weights", [layer.x, layer.dy], layer.w, ""),
    ):
        arguments = target, operands, result.shape, layer.dtype, steps
        yield call(
            extension, *arguments, groups=layer.groups, fast_math=layer.fast_math, **geometry
        )


def main():
    package = types.ModuleType("jax_xpu_dnn")  # The real one would import JAX.
    package.__path__ = importlib.util.find_spec("jax_xpu_dnn").submodule_search_locations
    sys.modules["jax_xpu_dnn"] = package
    extension = importlib.import_module("jax_xpu_dnn._cpu")
    assert extension.supported_isas() == ["portable"], extension.supported_isas()

    for layer in LAYERS.values():
        layer.check(*passes(extension, layer))
    labels = {"lhs_labels": [0, 1], "rhs_labels": [1, 2], "result_labels": [0, 2]}
    product = call(extension, "matmul", BYTES, BYTES_PRODUCT.shape, np.int32, **labels)
    np.testing.assert_array_equal(product, BYTES_PRODUCT)
    print("right values from the portable kernels, without JAX")


if __name__ == "__main__":
    main()
