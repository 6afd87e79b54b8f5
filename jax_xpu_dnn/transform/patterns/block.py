"""What a module of this folder lists in `BLOCKS`, to have the pass `blocks` replace a pattern."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import jax

from jax_xpu_dnn.transform.graph.graph import Graph
from jax_xpu_dnn.transform.graph.matcher import Match, Pattern

# Computes a match's result from its arrays, differentiably. Equal ones are traced only once.
Function = Callable[..., jax.Array]


@dataclasses.dataclass(frozen=True)
class Block:
    # Besides its result, only the small values that it returns may have users outside it.
    pattern: Pattern
    # Given the platform too. None leaves the match as it was written.
    replacement: Callable[[Graph, Match, str], Function | None]
