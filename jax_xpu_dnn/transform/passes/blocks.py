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
import itertools
import pkgutil
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jax_xpu_dnn import compat
from jax_xpu_dnn.transform import patterns
from jax_xpu_dnn.transform.context import Context
from jax_xpu_dnn.transform.graph import matcher, terms
from jax_xpu_dnn.transform.graph.backward import Backward, Finder
from jax_xpu_dnn.transform.graph.backward.halves import VjpHalves
from jax_xpu_dnn.transform.graph.graph import Atom, Graph, Replacement, aval, rebuild, variables
from jax_xpu_dnn.transform.graph.matcher import Match
from jax_xpu_dnn.transform.graph.numbering import addends
from jax_xpu_dnn.transform.graph.pattern import Pattern
from jax_xpu_dnn.transform.passes import endings
from jax_xpu_dnn.transform.passes.endings import Candidate
from jax_xpu_dnn.transform.patterns import per_example
from jax_xpu_dnn.transform.patterns.attention import lost_products
from jax_xpu_dnn.transform.patterns.block import Block, Function, WithOperands

T = TypeVar("T")


@functools.cache
def _blocks() -> dict[Pattern, list[Block]]:
    blocks = collections.defaultdict(list)
    for name in sorted(module.name for module in pkgutil.iter_modules(patterns.__path__)):
        for block in getattr(importlib.import_module(f"{patterns.__name__}.{name}"), "BLOCKS", ()):
            blocks[block.pattern].append(block)
    return blocks


def _sum(*arrays: jax.Array) -> jax.Array:
    return functools.reduce(lax.add, arrays)


def _source(match: Match) -> JaxprEqn:
    """An equation of the block's own layer. The first and the last may be of its neighbours."""
    sums = (x for x in match.eqns if x.primitive.name in ("dot_general", *compat.REDUCTIONS))
    return next(sums, match.eqns[-1])


def _may_stay_in_use(match: Match, call: WithOperands) -> set[Var]:
    """The pattern's further results, and the small values within it that they follow from."""
    further = [atom for atom in match.results[1:] if atom is not None]
    needed = {*variables(further), *call.statistics}
    for eqn in reversed(match.eqns):
        if eqn.outvars[0] in needed:
            needed.update(variables(eqn.invars))
    main = aval(next(iter(match.arrays.values())))
    long_axes = sum(size != 1 for size in main.shape)
    return {var for var in needed if sum(size != 1 for size in aval(var).shape) < long_axes}


def _is_self_contained(graph: Graph, candidate: Candidate, passes: Sequence[Backward]) -> bool:
    """Whether replacing a match and these backward passes would leave their equations unused."""
    match = candidate.match
    region = [*match.eqns, *(eqn for backward in passes for eqn in backward.eqns)]
    inside = set(map(id, region))
    results = {match.result, *(x.value for backward in passes for x in backward.cotangents)}
    arrays = set(variables(list(match.arrays.values())))
    seeds = variables([backward.seed for backward in passes])
    shared = _may_stay_in_use(*candidate).union(results, seeds)
    masks = {eqn.outvars[0] for eqn in match.eqns if aval(eqn.outvars[0]).dtype == np.bool_}

    def is_harmless(var: Var) -> bool:
        origins = terms.origins(graph.with_dead_code, var, through_rounding=False)
        sources = (source for source, _ in origins if isinstance(source, Var))
        # The gradients of a widened array's uses must be added up before they are rounded.
        return var in masks or any(
            x in shared or (x in arrays and aval(x).dtype == aval(var).dtype) for x in sources
        )

    return all(
        var in results or all(id(user) in inside for user in graph.users(var)) or is_harmless(var)
        for var in (eqn.outvars[0] for eqn in region)
    )


def _result_types(function: Function, types: Sequence[Any]) -> list[Any]:
    return list(jax.make_jaxpr(function)(*types).out_avals)


def _may_have_gradient(graph: Graph, array: Var) -> bool:
    return jnp.issubdtype(aval(array).dtype, np.floating) and graph.scalar(array) is None


def _without(atoms: Sequence[Atom], parts: Sequence[Var]) -> Iterator[Atom]:
    """`atoms`, less one occurrence for each of `parts`."""
    pending = list(parts)
    for atom in atoms:
        if atom in pending:
            pending.remove(atom)
        else:
            yield atom


@dataclasses.dataclass(frozen=True)
class _WithFixed:
    """A function whose operands at these places get no gradient."""

    function: Function
    places: tuple[int, ...]

    def __call__(self, *operands: jax.Array) -> Any:
        places = enumerate(operands)
        return self.function(*(lax.stop_gradient(x) if i in self.places else x for i, x in places))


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

    def _traced(self, trace: Callable[..., T], match: Match, call: WithOperands) -> T:
        types, eqn = tuple(map(aval, call.operands)), match.eqns[-1]
        if (key := (trace, call.function, types, compat.settings_key(eqn))) not in self._traces:
            with compat.settings_of(eqn):
                self._traces[key] = trace(call.function, types)
        return self._traces[key]  # type: ignore[no-any-return]

    def add(self, pattern: Pattern, root: Var) -> None:
        """Replaces the first match that can be, with as much of what follows it as can be."""
        blocks = _blocks()[pattern]
        searches = itertools.tee(matcher.matches(self._written, pattern, root), len(blocks))
        for block, matches in zip(blocks, searches, strict=True):
            for match in matches:
                candidates = list(enumerate(self._candidates(block, match)))
                for length, candidate in reversed(candidates):
                    with_copies = functools.partial(self._with_copies, block, match, length)
                    if self._add(candidate, with_copies):
                        self.taken.update(map(id, candidate.match.eqns))
                        return

    def _candidates(self, block: Block, match: Match) -> list[Candidate]:
        """The match itself, and ever longer ones."""
        call = block.replacement(self._written, match, self._context.platform)
        if call is None:
            return []
        if not isinstance(call, WithOperands):
            call = WithOperands(call, [*match.arrays.values()])
        plain = Candidate(match, call)
        return [plain, *endings.extensions(self._written, plain, self._context, self.taken)]

    def _with_copies(
        self, block: Block, match: Match, length: int, spread: dict[Var, Var]
    ) -> Candidate | None:
        """The candidate of this length, with a copy for each example of some of its arrays."""
        candidates = self._candidates(block, per_example.with_copies(match, spread))
        return candidates[length] if length < len(candidates) else None

    def _add(
        self, candidate: Candidate, with_copies: Callable[[dict[Var, Var]], Candidate | None]
    ) -> bool:
        match, is_alone = candidate.match, _is_self_contained(self._graph, candidate, [])
        # The backward pass of a softmax with a rule reads only its result.
        is_read = len(self._graph.users(match.result)) > 1
        if is_alone and not (is_read and compat.is_softmax_call(match.eqns[-1])):
            return self._add_forward(*candidate)
        arrays = dict.fromkeys(variables(list(match.arrays.values())))
        inputs = [x for x in arrays if _may_have_gradient(self._written, x)]
        for is_mapped in False, True:
            passes = self._finder.find(match.eqns, inputs, is_mapped=is_mapped)
            if not passes or not _is_self_contained(self._graph, candidate, passes):
                continue
            spread = per_example.copies(inputs, passes)
            chosen = with_copies(spread) if spread else candidate
            if chosen is None or chosen.match.result is not match.result:
                return False
            # They are dead code if this fails.
            self._replacements += per_example.replacements(match.eqns[-1], spread)
            return self._add_both_passes(*chosen, [spread.get(x, x) for x in inputs], passes)
        return is_alone and self._add_forward(*candidate)

    def _add_forward(self, match: Match, call: WithOperands) -> bool:
        is_live = self._graph.producer(match.result) is not None
        results = [match.result, *call.statistics]
        if not is_live or self._traced(_result_types, match, call) != list(map(aval, results)):
            return False
        self._replacements.append(
            Replacement(match.eqns[-1], call.function, call.operands, results, _source(match))
        )
        return True

    def _add_both_passes(
        self,
        match: Match,
        call: WithOperands,
        inputs: Sequence[Var],
        passes: Sequence[Backward],
    ) -> bool:
        varied = {inputs[found.input] for backward in passes for found in backward.cotangents}
        if fixed := [x for x in variables(call.costly) if x not in varied]:
            places = tuple(map(call.operands.index, fixed))
            call = dataclasses.replace(call, function=_WithFixed(call.function, places))
        halves, results = self._traced(VjpHalves, match, call), [match.result, *call.statistics]
        if list(halves.result_types) != list(map(aval, results)):
            return False
        operands, saved = list(call.operands), list(map(Var, halves.saved_types))
        source, results = _source(match), [*results, *saved]
        replacements = [Replacement(match.eqns[-1], halves.forward, operands, results, source)]
        sums: collections.ChainMap[Var, list[Atom]] = collections.ChainMap({}, self._sums)
        for backward in passes:
            differentiated = [inputs[found.input] for found in backward.cotangents]
            # An array with two roles has one cotangent, which two operands could not share.
            if any(operands.count(array) != 1 for array in differentiated):
                return False
            wanted = tuple(map(operands.index, differentiated))
            results = [Var(x.value.aval) if x.parts else x.value for x in backward.cotangents]
            if [halves.cotangent_types[index] for index in wanted] != list(map(aval, results)):
                return False
            place = self._first(found.value for found in backward.cotangents)
            pull_back = functools.partial(halves.backward, wanted)
            replacements.append(
                Replacement(place, pull_back, [backward.seed, *saved], results, source)
            )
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
    whole = lost_products.restored(graph)
    written, plan = whole.with_dead_code, _Plan(whole, context)
    roots = {pattern: matcher.possible_roots(written, pattern) for pattern in _blocks()}
    for eqn in reversed(written.eqns):  # A block's later values are the roots of larger matches.
        for pattern, possible in roots.items():
            if eqn.outvars and eqn.outvars[0] in possible and id(eqn) not in plan.taken:
                plan.add(pattern, eqn.outvars[0])
    replacements = plan.replacements()
    return rebuild(written, replacements) if replacements else graph
