"""The pass that replaces whole blocks, such as a layer norm, on either side of `grad`.

    before:  c = x - x.mean(-1);  y = c * rsqrt((c * c).mean(-1) + 1e-5) * scale + bias
             ... some thirty equations that JAX wrote for dscale, dbias and dx = others + ...
    after:   y = layer_norm(x, scale, bias)
             dx_norm, dscale, dbias = layer_norm_backward(x, scale, dy);  dx = dx_norm + others

Each module of `patterns/` may list `BLOCKS`, which describe only the forward pass. Where the
program also has a block's backward pass, both are replaced, by the halves of the replacement's VJP.
A block stays as it was written if the rest of the program needs values from within it.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import importlib
import pkgutil
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Var, jaxpr_as_fun

from jax_xpu_dnn import compat
from jax_xpu_dnn.transform import patterns
from jax_xpu_dnn.transform.context import Context
from jax_xpu_dnn.transform.graph import matcher, terms
from jax_xpu_dnn.transform.graph.backward import Backward, Finder
from jax_xpu_dnn.transform.graph.evaluator import evaluate
from jax_xpu_dnn.transform.graph.graph import Atom, Graph, Replacement, aval, rebuild, variables
from jax_xpu_dnn.transform.graph.matcher import Match
from jax_xpu_dnn.transform.graph.numbering import addends
from jax_xpu_dnn.transform.passes import fusion
from jax_xpu_dnn.transform.patterns import activations
from jax_xpu_dnn.transform.patterns.block import Block, Function

T = TypeVar("T")


@functools.cache
def _blocks() -> list[Block]:
    names = (module.name for module in pkgutil.iter_modules(patterns.__path__))
    modules = (importlib.import_module(f"{patterns.__name__}.{name}") for name in sorted(names))
    return [block for module in modules for block in getattr(module, "BLOCKS", ())]


@dataclasses.dataclass(frozen=True)
class _Activated:
    """A function with an activation fused into it."""

    function: Function
    activation: activations.Activation
    context: Context

    def __call__(self, *arrays: jax.Array) -> Any:
        jaxpr = jax.make_jaxpr(lambda *xs: self.activation(self.function(*xs)))(*arrays)
        return evaluate(fusion.fuse(Graph.of(jaxpr), self.context), *arrays)[0]


class _Halves:
    """A function's VJP: `forward` gives the result and what is saved, for `backward`."""

    def __init__(self, function: Function, types: Sequence[Any]) -> None:
        traced = jax.make_jaxpr(functools.partial(jax.vjp, function), return_shape=True)
        forward, (_, pull_back) = traced(*types)
        self.forward = jaxpr_as_fun(forward)
        self.result_type, *self.saved_types = forward.out_avals
        structure: Any = jax.tree.structure(pull_back)
        backward = jax.make_jaxpr(lambda seed, *saved: structure.unflatten(saved)(seed))(
            *forward.out_avals
        )
        self._backward, self.cotangent_types = jaxpr_as_fun(backward), backward.out_avals

    def backward(self, wanted: tuple[int, ...], *seed_and_saved: jax.Array) -> list[jax.Array]:
        cotangents = self._backward(*seed_and_saved)
        return [cotangents[index] for index in wanted]


def _sum(*arrays: jax.Array) -> jax.Array:
    return functools.reduce(lax.add, arrays)


def _may_stay_in_use(match: Match) -> set[Var]:
    """The pattern's further results, and the small values within it that they follow from."""
    needed = set(variables([atom for atom in match.results[1:] if atom is not None]))
    for eqn in reversed(match.eqns):
        if eqn.outvars[0] in needed:
            needed.update(variables(eqn.invars))
    main = aval(next(iter(match.arrays.values())))
    long_axes = sum(size != 1 for size in main.shape)
    return {var for var in needed if sum(size != 1 for size in aval(var).shape) < long_axes}


def _is_self_contained(graph: Graph, match: Match, passes: Sequence[Backward]) -> bool:
    """Whether replacing a match and these backward passes would leave their equations unused."""
    region = [*match.eqns, *(eqn for backward in passes for eqn in backward.eqns)]
    inside = set(map(id, region))
    results = {match.result, *(x.value for backward in passes for x in backward.cotangents)}
    arrays = set(variables(list(match.arrays.values())))
    shared = _may_stay_in_use(match).union(variables([backward.seed for backward in passes]))

    def is_harmless(var: Var) -> bool:
        origins = terms.origins(graph.with_dead_code, var, through_rounding=False)
        sources = (source for source, _ in origins if isinstance(source, Var))
        # The gradients of a widened array's uses must be added up before they are rounded.
        return any(
            x in shared or (x in arrays and aval(x).dtype == aval(var).dtype) for x in sources
        )

    return all(
        var in results or all(id(user) in inside for user in graph.users(var)) or is_harmless(var)
        for var in (eqn.outvars[0] for eqn in region)
    )


def _result_type(function: Function, types: Sequence[Any]) -> Any:
    return jax.make_jaxpr(function)(*types).out_avals[0]


def _without(atoms: Sequence[Atom], parts: Sequence[Var]) -> Iterator[Atom]:
    """`atoms`, less one occurrence for each of `parts`."""
    pending = list(parts)
    for atom in atoms:
        if atom in pending:
            pending.remove(atom)
        else:
            yield atom


class _Plan:
    """Collects the replacements for one graph. A method that returns False has added none."""

    def __init__(self, graph: Graph, context: Context) -> None:
        self._graph, self._written, self._context = graph, graph.with_dead_code, context
        self._finder = Finder(graph)
        self._traces: dict[Hashable, Any] = {}
        self._replacements: list[Replacement] = []
        self._sums: dict[Var, list[Atom]] = {}  # The new addends of cotangents that have several.
        self.taken: set[int] = set()  # The ids of the forward equations.

    def replacements(self) -> list[Replacement]:
        sums = (Replacement(self._first([x]), _sum, parts) for x, parts in self._sums.items())
        return [*self._replacements, *sums]

    def _first(self, values: Iterable[Var]) -> JaxprEqn:
        return self._written.eqns[min(map(self._written.defined_at, values))]

    def _traced(self, trace: Callable[..., T], function: Function, match: Match) -> T:
        types, eqn = tuple(map(aval, match.arrays.values())), match.eqns[-1]
        if (key := (trace, function, types, compat.settings_key(eqn))) not in self._traces:
            with compat.settings_of(eqn):
                self._traces[key] = trace(function, types)
        return self._traces[key]  # type: ignore[no-any-return]

    def add(self, block: Block, root: Var) -> None:
        """Replaces the first match that can be, with the activation after it or else without."""
        for match in matcher.matches(self._written, block.pattern, root):
            function = block.replacement(self._written, match, self._context.platform)
            if function is not None and (
                self._add_with_activation(match, function) or self._add(match, function)
            ):
                return

    def _add_with_activation(self, match: Match, function: Function) -> bool:
        """`fusion` could not do this later, where the backward pass uses the values between."""
        found = activations.find(self._written, match.result) if self._context.fuses else None
        if found is None or not self.taken.isdisjoint(map(id, found[1])):
            return False
        longer = dataclasses.replace(match, eqns=(*match.eqns, *found[1]))
        return self._add(longer, _Activated(function, found[0], self._context))

    def _add(self, match: Match, function: Function) -> bool:
        is_alone = _is_self_contained(self._graph, match, [])
        is_added = (self._add_forward if is_alone else self._add_both_passes)(match, function)
        self.taken.update(map(id, match.eqns if is_added else ()))
        return is_added

    def _add_forward(self, match: Match, function: Function) -> bool:
        is_live = self._graph.producer(match.result) is not None
        if not is_live or self._traced(_result_type, function, match) != aval(match.result):
            return False
        self._replacements.append(Replacement(match.eqns[-1], function, [*match.arrays.values()]))
        return True

    def _add_both_passes(self, match: Match, function: Function) -> bool:
        arrays = list(match.arrays.values())
        inputs = [x for x in variables(arrays) if self._written.scalar(x) is None]
        passes = self._finder.find(match.eqns, inputs)
        if not passes or not _is_self_contained(self._graph, match, passes):
            return False
        halves = self._traced(_Halves, function, match)
        if halves.result_type != aval(match.result):
            return False
        saved = list(map(Var, halves.saved_types))
        replacements = [Replacement(match.eqns[-1], halves.forward, arrays, [match.result, *saved])]
        sums: collections.ChainMap[Var, list[Atom]] = collections.ChainMap({}, self._sums)
        for backward in passes:
            wanted = tuple(arrays.index(inputs[found.input]) for found in backward.cotangents)
            results = [Var(x.value.aval) if x.parts else x.value for x in backward.cotangents]
            if [halves.cotangent_types[index] for index in wanted] != list(map(aval, results)):
                return False
            place = self._first(found.value for found in backward.cotangents)
            pull_back = functools.partial(halves.backward, wanted)
            replacements.append(Replacement(place, pull_back, [backward.seed, *saved], results))
            for found, result in zip(backward.cotangents, results, strict=True):
                if found.parts:
                    before = sums.get(found.value) or addends(self._graph, found.value)
                    others = list(_without(before, found.parts))
                    if len(others) + len(found.parts) > len(before):
                        return False  # An equal block has taken the same addends.
                    sums[found.value] = [result, *others]
        self._replacements += replacements
        self._sums |= sums.maps[0]
        return True


def replace(graph: Graph, context: Context) -> Graph:
    # A JVP rule may scale a block's result by a tangent, and then has to stay linear in that.
    if context.in_jvp_rule:
        return graph
    # A backward pass may be all that is left of a block, so the search includes dead equations.
    written, plan = graph.with_dead_code, _Plan(graph, context)
    roots = [(block, matcher.possible_roots(written, block.pattern)) for block in _blocks()]
    for eqn in reversed(written.eqns):  # A block's later values are the roots of larger matches.
        for block, possible in roots:
            if eqn.outvars and eqn.outvars[0] in possible and id(eqn) not in plan.taken:
                plan.add(block, eqn.outvars[0])
    replacements = plan.replacements()
    return rebuild(written, replacements) if replacements else graph
