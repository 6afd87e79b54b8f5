"""Finds for each equation the layer that it belongs to, by the name that the model gave it.

Flax linen and Keras put their layers' names into `jax.named_scope`. Flax nnx, Equinox and plain
functions do not, so there a layer is named after the path to its weights.
"""

from __future__ import annotations

import collections
import functools
import itertools
import posixpath
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from types import CodeType
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var, jaxprs_in_params

from jax_xpu_dnn import compat
from jax_xpu_dnn.primitives.chains import chain_p
from jax_xpu_dnn.transform.graph.graph import variables
from jax_xpu_dnn.transform.passes import contractions

Path = tuple[JaxprEqn, ...]  # An equation, as the last of the calls that lead to it.
Frames = tuple[tuple[CodeType, int], ...]

# The last part of a path is left out of a layer's name if it is one of these.
_PARAMETERS = frozenset("w b kernel weight bias scale gamma beta embedding".split())  # noqa: SIM905

# Their results are still weights, if their first operand is.
_VIEWS = frozenset(
    """broadcast_in_dim convert_element_type dynamic_slice reshape rev slice split squeeze
    transpose""".split()  # noqa: SIM905
)


class Weight(NamedTuple):
    """An array among the arguments. It may be data too, so the likeliest weight gives the name."""

    likelihood: int  # The number of arrays in its argument.
    layer: str

    @classmethod
    def at(cls, path: str, likelihood: int) -> Weight:
        parent, _, last = path.rpartition("/")
        return cls(likelihood, parent if parent and last in _PARAMETERS else path)


class Sources(NamedTuple):
    """What is known of a program's weights."""

    weights: Mapping[Var, Weight] = {}
    by_origin: Mapping[int, str] = {}  # For equations whose weights have since been prepared.


class _Found(NamedTuple):
    path: Path
    frames: Frames
    arrays: list[Var]  # Its operands, from before any reshapes and the like.
    weight: Weight | None


def _scope(path: Path) -> str:
    """Without what JAX adds for an `einsum` or a checkpoint, and Equinox for a layer's class."""
    # The layers in a chain have kept their own scopes.
    callers = (eqn for eqn in path[:-1] if eqn.primitive is not chain_p)
    names = (name for eqn in (*callers, path[-1]) for name in compat.scopes_of(eqn))
    added = ("checkpoint", "rematted_computation")
    return "/".join(x for x in names if not ("->" in x or x in added or x.startswith("eqx.")))


def _own_weight(eqn: JaxprEqn, weights: Mapping[Var, Weight]) -> Weight | None:
    operands = eqn.invars
    if call := contractions.call_of(eqn):
        operands = operands[: call.structure.num_leaves]
    # A whole argument is taken for the layer's input, unless a forward pass multiplies by it.
    first_whole = len(operands) if compat.is_transposed(eqn) else 1
    found = [
        weights[x]
        for position, x in enumerate(operands)
        if isinstance(x, Var)
        and x in weights
        and (position >= first_whole or weights[x].likelihood > 1)
    ]
    return max(reversed(found), key=lambda x: x.likelihood, default=None)


def _walk(
    eqns: Sequence[JaxprEqn], weights: dict[Var, Weight], callers: Path, calls: Frames
) -> Iterator[_Found]:
    viewed: dict[Var, Var] = {}
    frames = calls
    for eqn in eqns:
        operands, name = [*variables(eqn.invars)], eqn.primitive.name
        if own := compat.frames_of(eqn):  # Inside JAX's jitted functions there are none.
            frames = calls + own
        arrays = [viewed.get(x, x) for x in operands]
        yield _Found((*callers, eqn), frames, arrays, _own_weight(eqn, weights))

        if name in _VIEWS and arrays:
            viewed |= dict.fromkeys(eqn.outvars, arrays[0])
        sources = operands[:1] if name in _VIEWS else operands if name in compat.ELEMENTWISE else []
        if sources and all(x in weights for x in sources):
            weights |= dict.fromkeys(eqn.outvars, max(weights[x] for x in sources))
        for jaxpr in jaxprs_in_params(eqn.params):
            # Any operands that a nested program does not get, such as a branch's index, come first.
            pairs = zip(reversed(jaxpr.invars), reversed(eqn.invars), strict=False)
            inner = {x: weights[y] for x, y in pairs if isinstance(y, Var) and y in weights}
            yield from _walk(jaxpr.eqns, inner, (*callers, eqn), frames)


def _likeliest(weights: Collection[Weight]) -> Weight | None:
    """None unless one is likelier than all others."""
    best = [x for x in weights if x.likelihood == max(weights).likelihood]
    return best[0] if len(best) == 1 else None


def _by_weights(found: Sequence[_Found]) -> list[str]:
    """A weight gradient reads no weights. It shares its place in the code, and an operand, with
    the other passes of its layer."""
    shared = collections.defaultdict(set)
    for each in found:
        if each.weight and contractions.is_layer(each.path[-1]):
            for array in each.arrays:
                shared[each.frames, array].add(each.weight)
    names = []
    for each in found:
        arrays = each.arrays if contractions.is_layer(each.path[-1]) else []
        candidates = [each.weight, *(_likeliest(shared[each.frames, x]) for x in arrays)]
        weight = max(filter(None, candidates), key=lambda x: x.likelihood, default=None)
        names.append(weight.layer if weight else "")
    return names


def _common(names: Iterable[str]) -> str:
    return posixpath.commonpath([x.lstrip("/") for x in names])


def _by_calls(found: Sequence[_Found], names: Sequence[str]) -> list[str]:
    """An equation without a name gets what the names in the Python call that made it have in
    common. So attention lies beside its projections, and a norm's sums go with its scale."""

    def called(depth: int, position: int) -> Hashable:
        frames = found[position].frames
        return len(frames) > depth and (frames[depth - 1], frames[depth][0])

    filled = list(names)
    pending: list[tuple[Iterable[int], int]] = [(range(len(found)), 1)]
    while pending:
        positions, depth = pending.pop()
        for callee, run in itertools.groupby(positions, functools.partial(called, depth)):
            call = list(run)
            if callee and (inside := {names[i] for i in call} - {""}):
                common = _common(inside)
                for i in call:
                    filled[i] = names[i] or common
                pending.append((call, depth + 1))
    return filled


def by_origin(eqns: Sequence[JaxprEqn], weights: Mapping[Var, Weight]) -> dict[int, str]:
    """For `Sources`. The equations of a loop that is unrolled all get the origin of the loop."""
    names = collections.defaultdict(set)
    for path, name in layer_names(eqns, Sources(weights)):
        if contractions.is_layer(path[-1]):
            for eqn in path:
                names[compat.origin_of(eqn)].add(name)
    return {origin: _common(each) for origin, each in names.items()}


def layer_names(
    eqns: Sequence[JaxprEqn], sources: Sources, known: Iterable[str] = ()
) -> list[tuple[Path, str]]:
    """Every equation, before those within it, with its layer's name or "".

    The `known` layers are those of the same model in another form.
    """
    found = list(_walk(eqns, dict(sources.weights), (), ()))
    paths = [each.path for each in found]
    scopes = list(map(_scope, paths))
    names = [
        "" if scope else sources.by_origin.get(compat.origin_of(path[-1]), name)
        for path, scope, name in zip(paths, scopes, _by_weights(found), strict=True)
    ]
    # Any equation may read an argument, but that names it only if a layer has the same name.
    layers = {
        *known,
        *(x for path, x in zip(paths, names, strict=True) if contractions.is_layer(path[-1])),
    }
    names = _by_calls(found, [x if x in layers else "" for x in names])
    return [(path, scope or x) for path, scope, x in zip(paths, scopes, names, strict=True)]
