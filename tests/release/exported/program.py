"""A saved program: what it was exported from, its arguments, and its right results.

Its file fixes its function and its arguments' types, so those must never change.
"""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from tests import oracle
from tests.harness import F32, F64, I8, assert_close, random


@dataclasses.dataclass(frozen=True)
class Program:
    function: Callable
    arguments: list
    definition: Callable  # The same results in float64 NumPy, as a list.
    targets: str  # The FFI targets that it calls, less their prefix.
    exact: bool = False  # No sum or step rounds.
    symbolic_batch: bool = False  # The first axis of the first argument.
    folder: str = "format_1"

    def path(self, name):
        return Path(__file__).with_name(self.folder) / f"{name}.jaxexport"

    @property
    def needs_x64(self):
        return self.arguments[0].dtype == F64

    def check(self, results, arguments, label=""):
        expected = self.definition(*map(oracle.real, arguments))
        for index, pair in enumerate(zip(jax.tree.leaves(results), expected, strict=True)):
            if self.exact:
                np.testing.assert_array_equal(*pair, f"result {index} {label}")
            else:
                assert_close(*pair, f"result {index} {label}")


def small_integers(*shapes, dtype=F32):
    return [(random(shape, I8, seed) % 7 - 3).astype(dtype) for seed, shape in enumerate(shapes)]
