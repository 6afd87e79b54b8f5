"""What a pass may know about a graph, apart from its equations."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from jax.extend.core import JaxprEqn

from jax_xpu_dnn import compat
from jax_xpu_dnn.backends import request, selection, sycl
from jax_xpu_dnn.transform.graph.graph import Graph


@dataclasses.dataclass(frozen=True)
class Context:
    # Where the program is expected to run: "cpu", "cuda" or "oneapi". It may still be lowered for
    # another platform, so this may decide what is fast, but never what is right.
    platform: str
    backend: str = dataclasses.field(default_factory=request.requested_backend)
    fast_math: bool = dataclasses.field(default_factory=request.requested_fast_math)
    # False where every value must stay: under a checkpoint's policy, which chooses among them, and
    # in a JVP rule, whose tangents may meet only linear primitives.
    fuses: bool = True
    in_jvp_rule: bool = False
    in_control_flow: bool = False  # Inside a loop or a branch.
    # By jaxpr and context, so that a nested program is rewritten once, however often it is called.
    rewritten_programs: dict[Any, Any] = dataclasses.field(default_factory=dict, compare=False)

    def inside(self, eqn: JaxprEqn) -> Context:
        """That of the programs in an equation."""
        return dataclasses.replace(
            self,
            fuses=self.fuses and eqn.params.get("policy") is None,
            in_control_flow=self.in_control_flow or eqn.primitive.name in compat.CONTROL_FLOW,
        )

    @property
    def runs_on_cpu_kernels(self) -> bool:
        """Whether calls that suit our kernels are expected to run on those for the CPU."""
        return self.platform == "cpu" and self.backend in ("auto", "native")

    @property
    def runs_on_cuda_by_choice(self) -> bool:
        """Whether the program is for an NVIDIA GPU, where "auto" leaves most layers to XLA."""
        return self.platform == "cuda" and self.backend == "auto"

    @property
    def runs_on_sycl_kernels(self) -> bool:
        return selection.KERNELS.get((self.backend, self.platform)) is sycl

    @contextlib.contextmanager
    def requests(self) -> Iterator[None]:
        """Restores the user's settings. JAX traces derivative rules after their `with` blocks."""
        with request.use_backend(self.backend), request.fast_math(self.fast_math):
            yield


# A pass that finds nothing to change returns the graph that it was given.
Pass = Callable[[Graph, Context], Graph]
