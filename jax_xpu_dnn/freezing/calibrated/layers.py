"""The layers that static int8 applies to: uint8 activations times int8 weights by feature."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from jax_xpu_dnn import primitives
from jax_xpu_dnn.backends import cpu
from jax_xpu_dnn.core.call import Call
from jax_xpu_dnn.core.epilogue import Step
from jax_xpu_dnn.core.factor import Factor
from jax_xpu_dnn.core.types import FLOAT_TYPES, Shape
from jax_xpu_dnn.freezing.calibrated.formats import Format
from jax_xpu_dnn.freezing.passes import packing, small_layers
from jax_xpu_dnn.freezing.weights import Weights
from jax_xpu_dnn.operations import packed
from jax_xpu_dnn.operations.convolution import Convolution
from jax_xpu_dnn.operations.matmul import Matmul
from jax_xpu_dnn.operations.packed import Sizes
from jax_xpu_dnn.transform.context import Context
from jax_xpu_dnn.transform.graph.graph import Graph, aval, variables

# Shorter sums, and narrower groups such as a depthwise layer's, are faster in float.
_FEWEST_TERMS = 16

# How much a layer's steps may grow, as a root mean square, to make its quads small.
_MOST_COARSENING = 1.1

_ADD = Step("add")


class Layer(NamedTuple):
    """A call in the form that `packing.canonical` gives."""

    eqn: JaxprEqn
    origin: int  # The number of its weights before any cast, move or folded scale.
    source: int  # That of the user's array which they come from.
    has_bias: bool  # As its first step.
    residual: Var | None  # What the step after that adds, if it is as large as the result.

    @property
    def call(self) -> Call:
        return self.eqn.params["call"]  # type: ignore[no-any-return]

    @property
    def sizes(self) -> Sizes:
        return Sizes.of(self.call.problem, aval(self.eqn.invars[1]).shape)  # type: ignore[arg-type]


def _is_float(x: Any) -> bool:
    return x.dtype in FLOAT_TYPES and x.dtype.itemsize <= 4


def _is_quantizable(call: Call, types: Sequence[Any], side: int, context: Context) -> bool:
    problem: Any = call.problem
    factors = call.inputs(types)
    shape = factors[side].shape
    if call.is_quantized or call.kept or not all(map(_is_float, factors)) or 0 in shape:
        return False
    if isinstance(problem, Convolution) and len(shape) > problem.core_rank:
        return False
    terms = (
        shape[-2]
        if getattr(problem, "groups", 1) > 1
        else problem.depth(*(x.shape for x in factors))
    )
    return call.out_dtype in FLOAT_TYPES and terms >= _FEWEST_TERMS


def take_all(graph: Graph, weights: Weights, context: Context) -> Graph:
    """The pass that makes a call of every such layer, so that no shape changes the model."""
    return small_layers.replace(graph, weights, context, _is_quantizable)


def find(graph: Graph, weights: Weights, context: Context) -> tuple[Graph, list[Layer]]:
    """The graph with its layers in canonical form, and those that can be quantized."""
    graph = packing.in_canonical_form(graph, weights)
    layers = []
    for eqn, _ in packing.candidates(graph, weights):
        call, types = eqn.params["call"], list(map(aval, eqn.invars))
        if not _is_quantizable(call, types, 1, context):
            continue
        added = [x for step, x in zip(call.steps[:2], eqn.invars[2:], strict=False) if step == _ADD]
        added = added if call.steps[:1] == (_ADD,) else []
        has_bias = bool(added) and weights.is_fixed(graph, added[0])
        whole = (
            x
            for x in variables(added[has_bias:][:1])
            if aval(x).shape == aval(eqn.outvars[0]).shape
        )
        residual = next(
            (x for x in whole if _is_float(aval(x)) and not weights.is_fixed(graph, x)), None
        )
        (w,) = variables(eqn.invars[1:2])
        layers.append(Layer(eqn, *weights.origins(weights.numbers(graph)[w]), has_bias, residual))
    return graph, layers


def largest_weight() -> int:
    """127, or 64 on a processor that can multiply bytes only if the weights have seven bits."""
    if jax.default_backend() != "cpu" or cpu.extension.error:
        return 127
    types = [jax.ShapeDtypeStruct((64, 64), dtype) for dtype in (np.uint8, np.int8)]
    call = Call(Matmul((0, 1), (1, 2), (0, 2)), np.dtype(np.int32), "native")
    narrow = dataclasses.replace(call, seven_bit_weights=True)
    return 127 if cpu.plan(call, types).packing == cpu.plan(narrow, types).packing else 64


def _weight_scales(real: jax.Array, largest_weight: int) -> jax.Array:
    """For `[taps, channels, groups, columns]`, the scale of each feature.

    Seven bits are multiplied faster if all quads are small. Few weights of a trained layer are near
    their largest, so slightly coarser steps usually see to that.
    """
    largest = jnp.abs(real).max((0, 1))
    scale = jnp.where(largest < 1e-30, 1, largest / largest_weight)
    if largest_weight > 64 or real.shape[1] % 4:
        return scale
    quads = packed.largest_quads(real.reshape(-1, 4, scale.size).swapaxes(1, 2))
    # Rounding adds up to 2 to a quad.
    coarser = jnp.maximum(scale, quads.reshape(scale.shape) / (packed.LARGEST_SMALL_QUAD - 2))
    return jnp.where(((coarser / scale) ** 2).mean() <= _MOST_COARSENING**2, coarser, scale)


def summed_axes(call: Call, x: Any) -> Shape:
    """Those of x's axes that the weights' `groups` and `channels` run along."""
    problem: Any = call.problem
    return (x.ndim - 1,) if isinstance(problem, Convolution) else problem.summed_axes(0, x.ndim)


def _without_clamp(result: Format, steps: tuple[Step, ...]) -> tuple[Step, ...]:
    """Leaves out what a last `relu` or `relu6` does where rounding saturates anyway."""
    if steps[-1:] == (Step("relu6"),) and (255 - result.zero_point) * result.scale < 6.001:
        steps = (*steps[:-1], Step("relu"))
    return steps[:-1] if steps[-1:] == (Step("relu"),) and result.zero_point == 0 else steps


def stored_in(
    result: Format, call: Call, operands: Sequence[Any], rank: int
) -> tuple[Call, list[Any]]:
    """The call, with a last step that rounds its result to this format."""
    steps = (*_without_clamp(result, call.steps), Step("quantize"))
    call = dataclasses.replace(call, steps=steps, out_dtype=np.dtype(np.uint8), uncast_dtype=None)
    zero_point = jnp.full((1,) * rank, result.zero_point, np.float32)
    return call, [*operands, jnp.asarray(result.scales(rank)), zero_point]


class InIntegers(NamedTuple):
    """A layer as a function of its operands, of which x is in 8 bits, and perhaps the residual."""

    call: Call
    has_bias: bool
    largest_weight: int
    x: Format
    residual: Format | None = None
    result: Format | None = None

    def __call__(self, mean: jax.Array, x: jax.Array, w: jax.Array, *others: jax.Array) -> Any:
        """`mean` is that of the real x, for each of its channels."""
        problem: Any = self.call.problem
        shape, sizes = problem.result_shape(x.shape, w.shape), Sizes.of(problem, w.shape)
        columns = (
            w.shape[-1:]
            if isinstance(problem, Convolution)
            else w.shape[len(problem.summed_axes(1, w.ndim)) :]
        )
        by_feature = (1,) * (len(shape) - len(columns)) + columns

        # The weights take over each channel's share of x's scale.
        shares, means = (
            each.reshape(sizes.groups, -1).T[..., None]
            for each in (np.broadcast_to(np.array(self.x.shares, np.float32), mean.shape), mean)
        )
        real = w.astype(np.float32).reshape(-1, *sizes[2:]) * shares
        scale = _weight_scales(real, self.largest_weight)
        rounded = jnp.round(real / scale)
        # Rounding the weights shifts each feature's mean, which the bias takes back.
        errors = (real - rounded * scale).sum(0)
        bias = (errors * means / shares).sum(0).reshape(by_feature)

        steps, operands = list(self.call.steps), list(others)
        if self.has_bias:
            bias, _ = bias + operands.pop(0), steps.pop(0)
        gain = (scale * np.float32(self.x.scale)).reshape(by_feature)
        if self.residual:
            bias -= np.float32(self.residual.zero_point * self.residual.scale)
            steps[0] = Step("sum")
            operands.insert(1, jnp.full((1,) * len(shape), self.residual.scale, np.float32))
        # If the steps are linear, they can compute in the result's units.
        result, linear = self.result, (Step("sum"),) * bool(self.residual)
        out_dtype, uncast_dtype = self.call.out_dtype, self.call.uncast_dtype
        if result and _without_clamp(result, tuple(steps)) == linear:
            units = result.scales(len(shape))
            gain, bias = gain / units, bias / units + result.zero_point
            operands[1:] = [x / units for x in operands[1:]]
            steps, result, out_dtype, uncast_dtype = list(linear), None, np.dtype(np.uint8), None
        factors = (
            Factor(values, None, jnp.full((1,) * values.ndim, zero_point, np.int32))
            for values, zero_point in (
                (x, self.x.zero_point),
                (rounded.astype(np.int8).reshape(w.shape), 0),
            )
        )
        call = dataclasses.replace(
            self.call,
            steps=(Step("mul"), _ADD, *steps),
            out_dtype=out_dtype,
            uncast_dtype=uncast_dtype,
            fast_math=False,
            seven_bit_weights=self.largest_weight <= 64,
        )
        call, operands = call.join(tuple(factors), [gain, bias, *operands])
        if result:
            call, operands = stored_in(result, call, operands, len(shape))
        return primitives.bind_all(call, *operands)
