"""Where `jax.jit` will run a program, as far as its arguments and options tell."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import backend

from jax_xpu_dnn import compat
from jax_xpu_dnn.backends.selection import Target
from jax_xpu_dnn.transform.calling.options import Options


@functools.cache
def _platforms() -> dict[Any, str]:
    """By client. JAX calls CUDA, ROCm and oneAPI devices all "gpu", but lowers by these names."""
    return {client: name for name, client in backend.backends().items()}


def _shardings(values: Iterable[Any]) -> Iterator[Any]:
    """Those that tie a program to devices. An uncommitted array follows the program instead."""
    for value in compat.without_uncommitted(values):
        if isinstance(value, jax.core.Tracer):
            continue
        if type(value) is jax.ShapeDtypeStruct or (
            isinstance(value, jax.Array) and value.committed
        ):
            value = value.sharding
        if isinstance(value, jax.sharding.Sharding):
            yield value


def _client(leaves: Sequence[Any], options: Options) -> Any:
    for sharding in _shardings(itertools.chain(options.shardings, leaves)):
        if not isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
            return next(iter(sharding.device_set)).client
    place = options.others.get("device") or options.others.get("backend")
    place = place or jax.config.jax_default_device  # type: ignore[attr-defined]
    return place.client if isinstance(place, jax.Device) else backend.get_backend(place)


def platform(leaves: Sequence[Any], options: Options) -> str:
    """That of the devices of the arguments' leaves. For tracers, that of the default device."""
    platforms = _platforms()
    if len(platforms) == 1:  # This runs in every call, and there is nothing to look for.
        (name,) = platforms.values()
        return name
    client = _client(leaves, options)
    return platforms.get(client) or client.platform


def target(leaves: Sequence[Any], options: Options) -> Target:
    counts = (x.num_devices for x in _shardings(itertools.chain(options.shardings, leaves)))
    return Target(platform(leaves, options), max(1, jax.sharding.get_abstract_mesh().size, *counts))
