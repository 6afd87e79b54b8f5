"""The function that JAX traces in place of the user's."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, jaxpr_as_fun

from jax_xpu_dnn import compat
from jax_xpu_dnn.backends import cpu, xla_options
from jax_xpu_dnn.backends.selection import Target
from jax_xpu_dnn.transform import outermost
from jax_xpu_dnn.transform.calling import placement
from jax_xpu_dnn.transform.calling.arguments import Tree
from jax_xpu_dnn.transform.calling.options import Key, Options, Selection, signature_of
from jax_xpu_dnn.transform.context import Context
from jax_xpu_dnn.transform.graph.evaluator import evaluate
from jax_xpu_dnn.transform.graph.graph import Graph, distinct
from jax_xpu_dnn.transform.memory import keeper, sizes
from jax_xpu_dnn.transform.passes import contractions
from jax_xpu_dnn.transform.rewrite import run_passes

# Each is shown the name, the equations and the target of every function, once it is rewritten.
OBSERVERS: list[Callable[[str, Sequence[JaxprEqn], Target], None]] = []


class FoundLargeError(Exception):
    """Ends a trace, once for each function, so that the call can start again with kept memory.

    A call goes straight to JAX until then, and so a small function never has its arguments
    looked at. The user's function is not traced again, since JAX has cached that.
    """


class Statics(NamedTuple):
    """The arguments of one call that `static_argnums` and `static_argnames` name."""

    values: tuple[tuple[Key, type, Any], ...]  # As for JAX, 1 and True differ by their types.

    @classmethod
    def split(
        cls, args: Sequence[Any], kwargs: dict[str, Any], static: Selection
    ) -> tuple[Statics, Tree]:
        """Those, and the other arguments."""
        given: list[tuple[Key, Any]] = [*enumerate(args), *kwargs.items()]
        found = {key: x for key, x in given if static.has(key, len(args))}
        others = (
            tuple(x for position, x in enumerate(args) if position not in found),
            {key: x for key, x in kwargs.items() if key not in found},
        )
        return cls(tuple((key, type(x), x) for key, x in found.items())), others

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls a function with the other arguments, and these in their places."""
        positional = list(args)
        for key, _, value in self.values:
            if isinstance(key, str):
                kwargs[key] = value
            else:
                positional.insert(key, value)
        return function(*positional, **kwargs)


class StandIn:
    """It has the name, the signature and the line of the user's function, for JAX's messages.

    It refers to that weakly, so that the compiled programs can go when the function does.
    """

    def __init__(self, fn: Callable[..., Any], name: str, options: Options) -> None:
        self.function, self._options = weakref.ref(fn), options
        self.__name__, self.__qualname__ = name, getattr(fn, "__qualname__", name)
        self.is_large = False  # Whether any trace so far has had enough temporaries to keep.

    @property
    def __wrapped__(self) -> Any:
        fn = self.function()
        while isinstance(fn, functools.partial):
            fn = fn.func
        return fn

    @property
    def __signature__(self) -> inspect.Signature | None:
        return signature_of(self.function())  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return repr(self.function())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        fn: Any = self.function()
        # JAX calls this without tracing it under `disable_jit`, and to find the origin of a NaN.
        if jax.config.jax_disable_jit or compat.runs_at_once():  # type: ignore[attr-defined]
            return fn(*args, **kwargs)
        static = self._options.static
        statics, others = Statics.split(args, kwargs, static)
        # A `jit` of the user's own function has JAX's errors, and shares its cache of traces.
        stock = compat.jit(fn, static_argnums=[*static.positions], static_argnames=[*static.names])
        leaves = jax.tree.leaves(others)
        with outermost.tracing():
            traced = stock.trace(*args, **kwargs)
            jaxpr = traced.jaxpr
            if len(jaxpr.invars) > len(leaves):  # Tracers that it closes over become constants.
                jaxpr = jax.make_jaxpr(lambda x: statics.call(stock, *x[0], **x[1]))(others)
        target = placement.target(jaxpr.in_avals, self._options)
        if not self.is_large and self._gains_from_kept_memory(jaxpr, target):
            self.is_large = True
            raise FoundLargeError
        graph = Graph.of(jaxpr)
        with xla_options.compiling_with(self._options.others):
            rewritten = run_passes(graph, Context(target.platform))
        for observer in OBSERVERS:
            observer(self.__name__, rewritten.eqns, target)
        # With nothing to change, the program is the very one that JAX would compile.
        run = jaxpr_as_fun(jaxpr) if rewritten is graph else functools.partial(evaluate, rewritten)
        return traced.out_tree.unflatten(run(*leaves))

    def _gains_from_kept_memory(self, jaxpr: Any, target: Target) -> bool:
        if target.platform != "cpu" or cpu.extension.error or self._options.names_devices:
            return False
        if not any(map(contractions.is_layer, distinct(jaxpr.eqns))):
            return False
        try:
            return sizes.estimate(jaxpr).need >= keeper.LEAST_NEED
        except jax.errors.InconclusiveDimensionOperation:  # An export leaves a size open.
            return False
