"""Every kernel in the table, on every instruction set, at sizes around its block's edges."""

import functools
import itertools

import jax
import numpy as np

import jax_xpu_dnn as xdnn
from jax_xpu_dnn.backends import cpu
from tests import oracle
from tests.cases import Case, check_passes
from tests.harness import BF16, F16, F32, F64, I8, U8, Backend, assert_close, random, using_isa

# The operand types that reach a kernel, by the type that it reads.
OPERANDS = {
    "f32": (F32, F32),
    "f64": (F64, F64),
    "bf16": (BF16, BF16),
    "f16": (F16, F16),
    "i16": (U8, I8),
    "i8": (U8, I8),
}


def _around(edge):
    return {max(edge - 1, 1), edge, edge + 1}


def _kernels(isa):
    with using_isa(isa.isas[0]):
        kernels = cpu.extension().microkernels()
    assert kernels
    return kernels


@functools.cache
def _products(types, sizes):
    """A compiled function, its operands and its right results. Instruction sets share many."""
    pairs = [(random((m, k), types[0]), random((k, n), types[1], 1)) for m, k, n in sizes]
    program = Backend("native").compile(lambda pairs: [xdnn.matmul(*x) for x in pairs], pairs)
    return program, pairs, [oracle.real(a) @ oracle.real(b) for a, b in pairs]


def test_products_around_each_block_edge(isa):
    for kernel in _kernels(isa):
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
    blocks = {(k["type"], k["rows"], k["depth_step"], k["columns"]) for k in _kernels(isa)}
    for operand, rows, step, columns in sorted(blocks):
        for offset in (-1, 0, 1):
            x = (2, 3, max(rows + offset, 1), 2 * step + offset)
            check_passes(isa, Case(x, columns + offset, padding=1), OPERANDS[operand][0])
