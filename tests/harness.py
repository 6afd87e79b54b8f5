"""Running a function on a forced backend, and comparing its results with the expected ones."""

import contextlib
import dataclasses
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jax_xpu_dnn as xdnn
from jax_xpu_dnn.backends import cpu, request, sycl
from tests import oracle

F32, F64, BF16, F16 = map(np.dtype, (jnp.float32, jnp.float64, jnp.bfloat16, jnp.float16))
I8, U8, I32 = map(np.dtype, (np.int8, np.uint8, np.int32))


def random(shape, dtype=F32, seed=0):
    """Normal floats, or integers from the type's whole range."""
    generator = np.random.default_rng([seed, *shape])
    if jnp.issubdtype(dtype, jnp.integer):
        limits = np.iinfo(dtype)
        return generator.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    return np.asarray(generator.standard_normal(shape)).astype(dtype)


def randoms(*shapes, dtype=F32):
    return [random(shape, dtype, seed) for seed, shape in enumerate(shapes)]


def assert_close(actual, expected, label="", *, slack=None):
    """Allows one rounding to the result's type, and `slack` times the largest value for the sums.

    Integers must be equal, or within `slack` steps. NaN and infinities must match.
    """
    actual, expected = np.asarray(actual), oracle.real(expected)
    assert actual.shape == expected.shape, label
    if jnp.issubdtype(actual.dtype, jnp.floating):
        slack = (1e-12 if actual.dtype == F64 else 2e-5) if slack is None else slack
        largest = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        rtol, atol = float(jnp.finfo(actual.dtype).eps) / 2, slack * largest
    else:
        rtol, atol = 0, slack or 0
    np.testing.assert_allclose(oracle.real(actual), expected, rtol, atol, err_msg=label)


@contextlib.contextmanager
def using_isa(name):
    before = cpu.extension().current_isa()
    cpu.extension().use_isa(name)
    try:
        yield
    finally:
        cpu.extension().use_isa(before)


def without_tf32():
    """A context for bounds that count on f32 products, which a GPU rounds by default."""
    return jax.default_matmul_precision(None if jax.default_backend() == "cpu" else "highest")


@dataclasses.dataclass(frozen=True)
class Backend:
    """A named backend. Ours for the CPU runs everything on each of `isas`, or on all it can."""

    name: str
    isas: tuple[str, ...] = ()

    @property
    def has_gpu_kernels(self):
        on_gpu = jax.default_backend() != "cpu"
        return self.name in sycl.BACKENDS or (self.name == "native" and on_gpu)

    def compile(self, function, *args):
        with xdnn.use_backend(self.name):
            return jax.jit(function).lower(*args).compile()

    def results(self, function, *args):
        """The results under a label for each instruction set, from one compilation.

        All stay alive together, so that none can inherit right values from a reused buffer.
        """
        program = self.compile(function, *args)
        if self.name != "native" or jax.default_backend() != "cpu":
            return {self.name: jax.device_get(program(*args))}
        results = {}
        for isa in self.isas or cpu.extension().supported_isas():
            with using_isa(isa):
                results[isa] = jax.device_get(program(*args))
        return results

    def check(self, function, args, expected, *, dtype=None, slack=None):
        """Compares each leaf of `function(*args)` with that of `expected`."""
        for label, result in self.results(function, *args).items():
            leaves = jax.tree.leaves_with_path(result)
            for (path, actual), wanted in zip(leaves, jax.tree.leaves(expected), strict=True):
                where = f"result{jax.tree_util.keystr(path)} on {label}"
                assert dtype is None or actual.dtype == dtype, where
                assert_close(actual, wanted, where, slack=slack)

    def check_like(self, function, reference, args, *, slack=None):
        """Compares values and types with those of a function in plain JAX."""
        expected = jax.device_get(jax.jit(reference)(*args))
        types = jax.tree.map(lambda x: x.dtype, jax.eval_shape(function, *args))
        assert types == jax.tree.map(lambda x: x.dtype, expected)
        self.check(function, args, expected, slack=slack)


def selected():
    """The backend that a fixture has selected."""
    return Backend(request.requested_backend())


def custom_calls(program):
    """The lines of a compiled program that call our kernels."""
    return re.findall(r'.*custom_call_target="jax_xpu_dnn_.*', program.as_text())


def python(*args, **variables):
    """Runs a fresh interpreter in the checkout, with these environment variables."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("JAX_XPU_DNN")}
    return subprocess.run(
        [sys.executable, *args],
        env=inherited | variables,
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
        timeout=150,
    )


def with_gradients(function):
    """The result, and the gradients for all arguments under a fixed cotangent."""

    def run(*args):
        y, pullback = jax.vjp(function, *args)
        return y, pullback(random(y.shape, y.dtype, seed=99))

    return run


def through_epilogue(v, *post_ops, **fused):
    """Feeds the vector `v` unchanged to an epilogue, as the product of 1 and a row."""
    return xdnn.matmul(jnp.ones(1, v.dtype), v[None], post_ops=post_ops, **fused)
