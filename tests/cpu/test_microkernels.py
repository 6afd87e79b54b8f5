"""Every kernel in the table, on every instruction set, at sizes around its block's edges."""

import functools
import itertools
import re

import jax
import numpy as np

import jax_xpu_dnn as xdnn
from jax_xpu_dnn.backends import cpu
from tests import oracle
from tests.cases import Case, check_passes
from tests.harness import BF16, F32, F64, I8, U8, Backend, assert_close, random, using_isa

# The operand types that reach a kernel, by the type that it reads.
OPERANDS = {
    "float32": (F32, F32),
    "float64": (F64, F64),
    "bfloat16": (BF16, BF16),
    "int16": (U8, I8),
    "uint8": (U8, I8),
    "int8": (I8, I8),
}


def _around(edge):
    return {max(edge - 1, 1), edge, edge + 1}


def _kernels(isa):
    """A stand-in's table repeats the portable kernels, which have their own turn.

    Those for narrow groups have test_narrow_groups.py, and only `freeze` reaches those for int7.
    """
    (name,) = isa.isas
    with using_isa("portable"):
        repeated = [] if name in cpu.ISAS else cpu.extension().microkernels()
    with using_isa(name):
        kernels = [kernel for kernel in cpu.extension().microkernels() if kernel not in repeated]
    assert kernels
    return [kernel for kernel in kernels if not re.search("groups|int7", kernel["name"])]


@functools.cache
def _products(types, sizes):
    """A compiled function, its operands and its right results. Instruction sets share many."""
    pairs = [(random((m, k), types[0]), random((k, n), types[1], 1)) for m, k, n in sizes]
    program = Backend("native").compile(lambda pairs: [xdnn.matmul(*x) for x in pairs], pairs)
    return program, pairs, [oracle.real(a) @ oracle.real(b) for a, b in pairs]


def test_products_around_each_block_edge(isa):
    for kernel in (kernel for kernel in _kernels(isa) if "depthwise" not in kernel["name"]):
        rows, step, columns = kernel["rows"], kernel["depth_step"], kernel["columns"]
        edges = itertools.product(_around(rows), _around(step), _around(columns))
        # Few rows may go to the matrix-vector kernel, so each tail also follows full blocks.
        tails = [(2 * rows + m, 2 * step + m, columns + m) for m in range(1, rows + 1)]
        narrow = [(3 * rows, 3 * step, n) for n in range(1, columns, 5)]
        sizes = (*sorted(edges), *tails, *narrow)
        types = OPERANDS[kernel["type"]]
        with jax.enable_x64(F64 in types), using_isa(isa.isas[0]):
            program, pairs, expected = _products(types, sizes)
            for size, actual, wanted in zip(sizes, program(pairs), expected, strict=True):
                assert_close(np.asarray(actual), wanted, f"{kernel['name']} at {size}")


def test_convolutions_around_each_block_edge(isa):
    for kernel in _kernels(isa):
        for offset in (-1, 0, 1):
            features = max(kernel["columns"] + offset, 1)
            groups = features if "depthwise" in kernel["name"] else 1
            channels = groups if groups > 1 else 2 * kernel["depth_step"] + offset
            x = (1, 2 * kernel["rows"] + offset, channels)
            case = Case(x, features, padding=1, groups=groups)
            check_passes(isa, case, OPERANDS[kernel["type"]][0])
