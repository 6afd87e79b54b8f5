"""What a module of this folder lists in `BLOCKS`, to have the pass `blocks` replace a pattern."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import Var

from jax_xpu_dnn.transform.graph.graph import Atom, Graph
from jax_xpu_dnn.transform.graph.matcher import Match
from jax_xpu_dnn.transform.graph.pattern import Pattern
from jax_xpu_dnn.transform.patterns.activations import Activation
from jax_xpu_dnn.transform.patterns.clips import Clip

# Computes a match's result from its arrays, differentiably. Equal ones are traced only once.
Function = Callable[..., Any]


class Absorbing(abc.ABC):
    """A function whose kernels also do what follows it, and differentiate that.

    The methods are called in their order, each at most once. None means that the kernels cannot.
    """

    @abc.abstractmethod
    def __call__(self, *arrays: Any) -> Any: ...

    @abc.abstractmethod
    def with_residual(self) -> Absorbing | None:
        """It adds one more operand, which has the type of the result."""

    @abc.abstractmethod
    def with_activation(self, activation: Activation | Clip) -> Absorbing | None: ...

    @abc.abstractmethod
    def rounded_to(self, dtype: np.dtype[Any]) -> Absorbing | None: ...


@dataclasses.dataclass(frozen=True)
class WithOperands:
    """A function of other values than just a match's arrays.

    The `operands` include every array of the match that can have a gradient. If there are
    `statistics`, which are small values within the match, the function returns those after its
    result, and their other users read them from it. `costly` are the operands whose gradient
    makes the backward pass slower, even where it is then dropped.
    """

    function: Function
    operands: Sequence[Atom]
    statistics: Sequence[Var] = ()
    costly: Sequence[Atom] = ()


@dataclasses.dataclass(frozen=True)
class Block:
    # Besides its result, only the small values that it returns may have users outside it.
    # Blocks that share a pattern share its search.
    pattern: Pattern
    # Given the platform too. None leaves the match as it was written.
    replacement: Callable[[Graph, Match, str], Function | WithOperands | None]
