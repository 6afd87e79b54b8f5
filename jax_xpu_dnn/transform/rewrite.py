"""The passes of `accelerate`, in their order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jax_xpu_dnn.transform import nested, outermost
from jax_xpu_dnn.transform.context import Context, Pass
from jax_xpu_dnn.transform.graph.evaluator import evaluate
from jax_xpu_dnn.transform.graph.graph import Graph
from jax_xpu_dnn.transform.passes import (
    bias_gradients,
    blocks,
    contractions,
    dequantized,
    invariants,
    launches,
    layout,
    master_weights,
    normalized_inputs,
    pixel_products,
    siblings,
    splits,
)
from jax_xpu_dnn.transform.passes.epilogues import (
    activation_gradients,
    fusion,
    obstacles,
    recomputation,
    residuals,
)
from jax_xpu_dnn.transform.passes.pools_and_copies import (
    concatenations,
    gates,
    pointwise,
    pooling,
    repeats,
    sum_pools,
    sums,
    zero_padding,
)


def _rewrite_nested_programs(graph: Graph, context: Context) -> Graph:
    return nested.rewrite_programs(graph, context, run_passes)


PASSES: list[Pass] = [
    invariants.move_in,
    blocks.replace,
    repeats.replace,
    sum_pools.replace,
    dequantized.replace,
    splits.split_weights,
    siblings.join,
    contractions.replace,
    obstacles.split_rows,
    activation_gradients.replace,
    obstacles.drop_factors_of_one,
    fusion.fuse,
    residuals.fuse,
    layout.put_off_transposes,
    zero_padding.absorb,
    pointwise.replace,
    master_weights.fuse_casts,
    bias_gradients.fuse,
    recomputation.recompute,
    sums.replace,
    concatenations.replace,
    gates.replace,
    normalized_inputs.fuse,
    launches.share,
    pixel_products.replace,
    _rewrite_nested_programs,
    # After the layout, which decides what is fast. It is last because its pools are nested
    # programs with a pool inside, which would be entered without end.
    pooling.replace,
]


def run_passes(graph: Graph, context: Context) -> Graph:
    with context.requests(), outermost.tracing():
        for run_pass in PASSES:
            graph = run_pass(graph, context)
    return graph


def run_rewritten(jaxpr: Any, arguments: Sequence[Any], context: Context) -> tuple[Any, ...]:
    """The results of a jaxpr, computed by what the passes make of it."""
    return evaluate(run_passes(Graph.of(jaxpr), context), *arguments)
