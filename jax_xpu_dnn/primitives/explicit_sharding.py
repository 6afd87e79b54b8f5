"""Sharding that is part of an array's type: explicit mesh axes, and `shard_map`'s varying ones.

A call on explicitly sharded operands becomes a `shard_map`. So the primitives only ever see whole
or local arrays, and JAX's own rules put the sums across devices into the derivatives.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jax_xpu_dnn import compat
from jax_xpu_dnn.core.call import Call
from jax_xpu_dnn.core.problem import Labels
from jax_xpu_dnn.primitives import partition

Bind = Callable[..., list[jax.Array]]
MeshAxes = tuple[Any, ...]


def reshard(x: jax.Array, sharding: NamedSharding) -> jax.Array:
    """Gives `x` the explicit sharding of a type, which says nothing where there is no mesh."""
    if jax.typeof(x).sharding.spec == sharding.spec:
        return x
    return _reshard(x, sharding)  # type: ignore[no-any-return]


# A type's mesh is abstract, and outside `jax.set_mesh` only `jit` finds the devices for it.
_reshard = jax.jit(jax.sharding.reshard, static_argnums=1)


def replicated(x: jax.Array) -> jax.Array:
    return reshard(x, jax.typeof(x).sharding.update(spec=PartitionSpec(*[None] * x.ndim)))


def _vary_alike(operands: Sequence[jax.Array]) -> list[jax.Array]:
    """The transpose of this cast is the sum of a replicated operand's gradient over devices."""
    varying = [compat.varying_axes(jax.typeof(x)) for x in operands]
    union = frozenset().union(*varying)
    return [
        x if names == union else lax.pcast(x, tuple(sorted(union - names, key=str)), to="varying")
        for x, names in zip(operands, varying, strict=True)
    ]


def _assign_mesh_axes(
    call: Call, operands: Sequence[jax.Array], axes: partition.Axes
) -> dict[int | None, MeshAxes]:
    """The mesh axes that split each label.

    Where operands disagree, or want one mesh axis for two labels, the earlier operand decides.
    """
    assigned: dict[int | None, MeshAxes] = {}
    for x, labels in zip(operands, axes.operands, strict=True):
        for label, entry in zip(labels, jax.typeof(x).sharding.spec, strict=True):
            if label is None or entry is None or label in assigned:
                continue
            names = entry if isinstance(entry, tuple) else (entry,)
            taken = any(name in others for others in assigned.values() for name in names)
            if not taken and (label in axes.result or partition.has_partial_sums(call, operands)):
                assigned[label] = names
    return assigned


@functools.partial(jax.jit, static_argnums=(0, 1))
def _bind_per_shard(bind: Bind, call: Call, *operands: jax.Array) -> list[jax.Array]:
    mesh = next(filter(compat.is_partitioned, map(jax.typeof, operands))).sharding.mesh
    axes = partition.axes_of(call, operands)
    assigned = _assign_mesh_axes(call, operands, axes)

    def summed(labels: Labels) -> MeshAxes:
        """The mesh axes over which the parts of a result with these labels add up."""
        return tuple(name for label in assigned if label not in labels for name in assigned[label])

    def on_shard(*parts: jax.Array) -> list[jax.Array]:
        local = list(parts)
        for axis, label in enumerate(axes.result, -len(axes.result)):
            if label is not None and label in assigned:
                length = axes.sizes[label] // math.prod(mesh.shape[n] for n in assigned[label])
                start = lax.axis_index(assigned[label]).astype(np.uint32) * length
                local = partition.shift_dropout(call, local, axis, start)
        results = bind(call.widened(local) if summed(axes.result) else call, *_vary_alike(local))
        first, *others = map(lax.psum, results, map(summed, axes.results))
        return [first.astype(call.out_dtype), *others]

    def spec(labels: Labels) -> PartitionSpec:
        return PartitionSpec(*map(assigned.get, labels))

    def placed(x: jax.Array, labels: Labels) -> jax.Array:
        return reshard(x, NamedSharding(mesh, spec(labels)))

    # These gather: JAX fails on the gradients of some nested `shard_map`s, and jaxlib crashes when
    # it fills in the sizes of an exported one.
    symbolic = any(jax.export.is_symbolic_dim(size) for x in operands for size in x.shape)
    if mesh.manual_axes or symbolic or not assigned:
        whole = bind(call, *_vary_alike([*map(replicated, operands)]))
        return [*map(placed, whole, axes.results)]
    # Naming no axes means all but those of an enclosing `vmap`, which must not be named.
    named = frozenset().union(*assigned.values()) if mesh.auto_axes else frozenset()
    mapped = jax.shard_map(
        on_shard,
        mesh=mesh,
        in_specs=tuple(map(spec, axes.operands)),
        out_specs=[*map(spec, axes.results)],
        axis_names=named,
    )
    return mapped(*map(placed, operands, axes.operands))


def apply(bind: Bind, call: Call, operands: Sequence[jax.Array]) -> list[jax.Array]:
    """Runs `bind(call, *operands)`, with operands that are unsharded and vary alike."""
    if any(compat.is_partitioned(jax.typeof(x)) for x in operands):
        return _bind_per_shard(bind, call, *operands)  # type: ignore[no-any-return]
    return bind(call, *_vary_alike(operands))
