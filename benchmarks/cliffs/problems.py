"""The list of problems: some fixed ones, then those that a seed draws."""

from __future__ import annotations

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import jax.scipy.signal
from jax import lax

from benchmarks.cliffs import products, windows
from benchmarks.cliffs.drawing import AROUND_GRAD, FORWARD, ORDERS, TYPES, Draw, Problem

_FAMILIES = products.FAMILIES | windows.FAMILIES

# So that a call takes from microseconds to a few tenths of a second.
_MULTIPLY_ADDS = range(1 << 17, 1 << 30)
_MOST_ELEMENTS = 1 << 24


def _logits(x: jax.Array, w: jax.Array) -> jax.Array:
    return x @ w.T.astype(jnp.float32)


def _global_pool(x: jax.Array) -> jax.Array:
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 7, 7, 1), (1, 1, 1, 1), "VALID")


_blur = functools.partial(jax.scipy.signal.convolve2d, mode="same")
_halve = functools.partial(jax.image.resize, shape=(256, 256, 3), method="linear")

# Each of these once took several times as long as under `jax.jit`.
_FIXED = (
    Problem("vmap(a@v)", jax.vmap(jnp.matmul), [(100000, 3, 3), (100000, 3)]),
    Problem("a@a", lambda a: a @ a, [(400000, 3, 3)]),
    Problem("x@w.T.astype", _logits, [(1, 768), (50257, 768)], ["f32", "bf16"]),
    Problem("global_max_pool", _global_pool, [(32, 7, 7, 512)], order=AROUND_GRAD),
    Problem("a@v", jnp.matmul, [(4096, 4096), (4096,)], "f64"),
    Problem("convolve2d", _blur, [(512, 512), (5, 5)], "f64"),
    Problem("rotate", lambda p, r: p @ r.T, [(262144, 3), (3, 3)]),
    Problem("resize,linear,0.5", _halve, [(512, 512, 3)]),
)


def _fits(problem: Problem) -> bool:
    if problem.multiply_adds not in _MULTIPLY_ADDS:
        return False
    types = (TYPES[name] for name in problem.operand_types)
    with jax.enable_x64(True):
        operands = list(map(jax.ShapeDtypeStruct, problem.shapes, types))
        result = jax.eval_shape(problem.function, *operands)
    return all(0 < math.prod(x.shape) <= _MOST_ELEMENTS for x in (*operands, result))


def _drawn(seed: int, index: int) -> Problem:
    draw = Draw(f"{seed}/{index}")
    (family,) = draw.choices(list(_FAMILIES), list(_FAMILIES.values()))
    while not _fits(problem := family(draw)):
        pass
    is_real = problem.operand_types[0] != "int8"
    order = draw.choices(ORDERS, (2, 1, 1))[0] if is_real else FORWARD
    # A constant is written into the program, so a large one is slow to compile.
    may_be_constant = len(problem.shapes) > 1 and math.prod(problem.shapes[1]) <= 1 << 18
    constant = 1 if may_be_constant and draw.random() < 0.15 else None
    number = f"{index} {family.__name__}"
    return dataclasses.replace(problem, order=order, constant=constant, number=number)


def draw_problems(seed: int, count: int) -> list[Problem]:
    """A problem depends on the seed and its own number, not on the count."""
    return [*_FIXED, *(_drawn(seed, index) for index in range(count))]
