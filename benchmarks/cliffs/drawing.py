"""What a problem is, and the random choices that the families of problems share."""

from __future__ import annotations

import dataclasses
import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

Shape = tuple[int, ...]

TYPES = {
    "f32": jnp.float32,
    "f64": jnp.float64,
    "bf16": jnp.bfloat16,
    "f16": jnp.float16,
    "int8": jnp.int8,
}

# Where `accelerate` stands: around the function, around its gradient, or inside the gradient.
FORWARD, AROUND_GRAD, INSIDE_GRAD = ORDERS = ("forward", "accelerate(grad)", "grad(accelerate)")


@dataclasses.dataclass(frozen=True)
class Problem:
    """A function of arrays with these shapes. One type's name stands for all the operands."""

    title: str
    function: Callable[..., jax.Array]
    shapes: Sequence[Shape]
    types: str | Sequence[str] = "f32"
    multiply_adds: int = 0
    order: str = FORWARD
    constant: int | None = None  # The operand that the function closes over.
    number: str = "fixed"

    @property
    def operand_types(self) -> list[str]:
        return [self.types] * len(self.shapes) if isinstance(self.types, str) else [*self.types]

    @property
    def name(self) -> str:
        shapes = ("x".join(map(str, shape)) or "()" for shape in self.shapes)
        types = ",".join(dict.fromkeys(self.operand_types))
        constant = "" if self.constant is None else f" constant={self.constant}"
        return f"{self.number} {self.title} {' '.join(shapes)} {types}{constant} {self.order}"


class Draw(random.Random):
    def size(self, low: int, high: int) -> int:
        """Even on a logarithmic scale, and a power of two about half of the time."""
        exponent = self.uniform(math.log2(low), math.log2(high))
        size = 2 ** round(exponent) if self.random() < 0.5 else round(2**exponent)
        return min(max(size, low), high)

    def few(self) -> int:
        return self.choice((1, 2, 3, 3, 4, 4, 5, 6, 8, 9, 12, 16))

    def float_type(self) -> str:
        return self.choices(("f32", "f64", "bf16", "f16"), (12, 5, 3, 1))[0]

    def entry(self, table: dict[str, Any]) -> tuple[str, Any]:
        return self.choice(list(table.items()))
