"""What an array's type says of its spread over devices, and of sizes that an export leaves open."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax

_TYPICAL_BATCH = 4

_ARRAY: Any = getattr(sys.modules.get("jax._src.array"), "ArrayImpl", None)


def type_of(x: Any) -> Any:
    """`jax.typeof`, which takes ten times as long for an array on one device."""
    # The class is named, since jax 0.12 warns about its attribute in `jax.sharding`.
    is_plain = (
        not isinstance(x, jax.core.Tracer)
        and type(getattr(x, "sharding", None)).__name__ == "SingleDeviceSharding"
    )
    return (is_plain and getattr(x, "aval", None)) or jax.typeof(x)


def without_uncommitted(values: Iterable[Any]) -> Iterator[Any]:
    """Leaves out the arrays that are tied to no device. The public tests take ten times as long."""
    return (x for x in values if type(x) is not _ARRAY or x._committed)


def varying_axes(aval: Any) -> Any:
    """The axes of `shard_map` along which a value differs."""
    return aval.mat.varying


def is_partitioned(aval: Any) -> bool:
    """Whether a type spreads its array over explicit mesh axes."""
    sharding = getattr(aval, "sharding", None)
    return sharding is not None and sharding.spec != jax.P(*(None,) * aval.ndim)


def automatic_devices(aval: Any) -> int:
    """How many devices XLA may spread an array over, as far as its type tells."""
    mesh = aval.sharding.mesh
    return math.prod(mesh.shape[axis] for axis in mesh.auto_axes)


def defers_a_sum(aval: Any) -> bool:
    """Whether a type leaves a sum across devices, of its value or of its cotangent, for later."""
    return bool(aval.sharding.spec.unreduced or aval.sharding.spec.reduced)


def is_whole(aval: Any) -> bool:
    """Whether a type has known sizes, and puts all of its values on each device."""
    is_spread = is_partitioned(aval) or automatic_devices(aval) > 1 or defers_a_sum(aval)
    return not is_spread and all(isinstance(size, int) for size in aval.shape)


def known_shape(shape: Sequence[Any], values: Mapping[str, int] | None = None) -> tuple[int, ...]:
    """The shape for these values of its symbols. Without them, each is a small batch size."""

    def known(size: Any) -> int:
        with jax.enable_x64(True):  # Otherwise JAX computes it in 32 bits.
            return int(size._evaluate(values or dict.fromkeys(size._get_vars(), _TYPICAL_BATCH)))

    return tuple(known(size) if jax.export.is_symbolic_dim(size) else size for size in shape)
