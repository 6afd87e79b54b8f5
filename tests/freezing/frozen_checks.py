"""What the tests of `freeze` share."""

import jax
import numpy as np

import jax_xpu_dnn as xdnn
from tests.transform.checks import assert_same, equations


def check(fn, weights, *args, tolerance=2e-5, **options):
    """Compares the frozen function with stock JAX, and returns it."""
    frozen = xdnn.freeze(fn, weights, **options)
    assert_same(frozen(*args), jax.jit(fn)(weights, *args), tolerance)
    return frozen


def primitives_in(frozen, *args):
    """The names of all that runs in a call."""
    return {eqn.primitive.name for eqn in equations(frozen, *args)}


def stored_arrays(frozen, *args):
    """The prepared weights that a call reads."""
    jaxpr = jax.make_jaxpr(frozen)(*args)
    return [*jaxpr.consts, *jaxpr.eqns[-1].params["jaxpr"].consts]


def assert_identical(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def calibrated(fn, weights, *items, **options):
    return xdnn.freeze(fn, weights, quantize="int8", calibration=items, **options)


def error(actual, expected):
    return np.linalg.norm(np.float64(actual) - expected) / np.linalg.norm(np.float64(expected))
