"""Translates an equation of lax's convolution or matmul into a call of our primitives.

The drop-ins, the Flax layers and `accelerate` all come here. lax has checked the arguments by then,
and has given the result its type.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jax_xpu_dnn import compat
from jax_xpu_dnn.api import fusion
from jax_xpu_dnn.api.layer_epilogue import NO_EPILOGUE, LayerEpilogue
from jax_xpu_dnn.core.factor import Factor
from jax_xpu_dnn.core.permutations import inverse, permuted
from jax_xpu_dnn.core.types import BYTE_TYPES, FLOAT_TYPES, OPERAND_TYPES, Shape
from jax_xpu_dnn.operations.contraction import Contraction
from jax_xpu_dnn.operations.convolution import Convolution, Pass
from jax_xpu_dnn.operations.matmul import from_dimension_numbers
from jax_xpu_dnn.primitives import explicit_sharding

_MAX_WASTE = 4096


@dataclasses.dataclass(frozen=True)
class Equation:
    """lax's convolution or matmul without its variables, so that equal layers compare equal."""

    name: str
    types: tuple[Any, ...]  # Of lhs, rhs and the result.
    settings: tuple[tuple[str, Any], ...]
    unknown_settings: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, eqn: JaxprEqn, **overrides: Any) -> Equation:
        return cls(
            eqn.primitive.name,
            tuple(atom.aval for atom in (*eqn.invars, *eqn.outvars)),
            tuple((eqn.params | overrides).items()),
            tuple(compat.unknown_parameters(eqn).items()),
        )

    @functools.cached_property
    def params(self) -> dict[str, Any]:
        return dict(self.settings)

    @property
    def result(self) -> Any:
        return self.types[2]

    def result_dtype(self, epilogue: LayerEpilogue) -> Any:
        dtype = self.result.dtype
        return dtype if epilogue.bias is None else jnp.result_type(dtype, epilogue.bias)

    def contract(
        self,
        problem: Contraction,
        lhs: jax.Array,
        rhs: jax.Array,
        epilogue: LayerEpilogue = NO_EPILOGUE,
    ) -> jax.Array:
        """Runs a problem with this equation's precision, for a result of its element type."""
        dtype = self.result_dtype(epilogue)
        product: jax.Array = fusion.run(
            problem,
            Factor(lhs),
            Factor(rhs),
            epilogue.bias,
            post_ops=epilogue.post_ops,
            # lax's integer results wrap, where our narrow ones would saturate.
            out_dtype=dtype if dtype in FLOAT_TYPES else np.int32,
            precision=self.params["precision"],
        )
        return product.astype(dtype)


def why_lax_keeps(equation: Equation) -> str | None:
    """Why our primitives cannot express an equation, if they cannot."""
    if unknown := equation.unknown_settings:
        settings = " and ".join(f"{name}={value!r}" for name, value in unknown)
        return f"it has {settings}, which only lax knows how to honour"
    (lhs, rhs, result), precision = equation.types, equation.params["precision"]
    strides, holes = (equation.params.get(name, ()) for name in ("window_strides", "lhs_dilation"))
    # With both, we compute the outputs between the strides, or write out the holes.
    least, most = sorted(map(math.prod, (strides, holes)))
    if least > 1 and most > _MAX_WASTE:
        return (
            f"it has both window_strides={strides} and lhs_dilation={holes}, and "
            f"then the limit on the product of each is {_MAX_WASTE}"
        )
    if isinstance(precision, (lax.DotAlgorithm, lax.DotAlgorithmPreset)) or (
        isinstance(precision, str) and precision in lax.DotAlgorithmPreset.__members__
    ):
        return f"precision={precision} names an algorithm of XLA's"
    for operand in (lhs, rhs):
        if operand.dtype not in OPERAND_TYPES:
            return f"the kernels take no {operand.dtype} operands"
    for array in equation.types:
        if compat.defers_a_sum(array):
            return f"the sharding {array.sharding.spec} leaves a sum across devices for later"
    integers = lhs.dtype in BYTE_TYPES and rhs.dtype in BYTE_TYPES
    wraps = integers and jnp.issubdtype(result.dtype, jnp.integer) and result.dtype.itemsize <= 4
    if result.dtype not in FLOAT_TYPES and not wraps:
        return f"the kernels give no {result.dtype} result for {lhs.dtype} and {rhs.dtype}"
    return None


def swap_channels(w: jax.Array, groups: int) -> jax.Array:
    """Turns `[*K, A / groups, B]` into `[*K, B / groups, A]`."""
    *kernel, per_group, features = w.shape
    if groups == 1:
        return w.swapaxes(-1, -2)
    w = explicit_sharding.replicated(w).reshape(*kernel, per_group, groups, features // groups)
    return w.swapaxes(-1, -3).reshape(*kernel, features // groups, groups * per_group)


def transposed_kernel(w: jax.Array, groups: int) -> jax.Array:
    """The kernel of the transposed convolution: flipped in space, with its channels swapped."""
    return swap_channels(lax.rev(w, range(w.ndim - 2)), groups)


def activations_to_channels_last(spec: Sequence[int]) -> Shape:
    """The permutation of an array with lax's `spec` to `[N, *spatial, C]`."""
    return (spec[0], *spec[2:], spec[1])


def kernel_to_channels_last(spec: Sequence[int]) -> Shape:
    """The permutation of a kernel with lax's `spec` to `[*K, C, O]`."""
    return (*spec[2:], spec[1], spec[0])


def _as_data_gradient(forward: Convolution, lhs_dilation: Shape) -> Convolution:
    """A convolution of an input with holes is a data gradient, which never visits them.

    The result has stride 1, and takes the transposed kernel.
    """
    dense = (
        jax.core.max_dim((n - 1) * s + 1, 0)
        for n, s in zip(forward.output_size, forward.stride, strict=True)
    )
    return Convolution(
        Pass.DATA,
        input_size=tuple(dense),
        kernel_size=forward.kernel_size,
        output_size=forward.input_size,
        stride=lhs_dilation,
        dilation=forward.dilation,
        padding=tuple(e - 1 - low for e, low in zip(forward.extent, forward.padding, strict=True)),
        groups=forward.groups,
    )


def _convolve(
    equation: Equation, lhs: jax.Array, rhs: jax.Array, epilogue: LayerEpilogue
) -> jax.Array:
    params = equation.params
    x_spec, w_spec, y_spec = params["dimension_numbers"]
    stride, holes = params["window_strides"], params["lhs_dilation"]
    x = lhs.transpose(activations_to_channels_last(x_spec))
    w = rhs.transpose(kernel_to_channels_last(w_spec))
    size, batch_groups = x.shape[1:-1], params["batch_group_count"]
    if batch_groups > 1:
        batch, channels = x.shape[0] // batch_groups, x.shape[-1]
        x = explicit_sharding.replicated(x).reshape(batch_groups, batch, *size, channels)
        x = jnp.moveaxis(x, 0, -2).reshape(batch, *size, batch_groups * channels)
    problem = Convolution(
        Pass.FORWARD,
        input_size=size,
        kernel_size=w.shape[:-2],
        output_size=permuted(equation.result.shape, y_spec[2:]),
        stride=_integers(stride),
        dilation=_integers(params["rhs_dilation"]),
        padding=_integers(low for low, _ in params["padding"]),
        groups=int(params["feature_group_count"] * batch_groups),
    )

    def contract(problem: Convolution, x: jax.Array, w: jax.Array) -> jax.Array:
        if epilogue.batch_shape is None:
            return equation.contract(problem, x, w, epilogue)
        # All of the layer's batch axes but the last become outer axes of the convolution.
        images = epilogue.unfold(x)
        w = jnp.expand_dims(w, range(images.ndim - x.ndim))
        y = equation.contract(problem, images, w, epilogue)
        return y.reshape(x.shape[0], *y.shape[1 - x.ndim :])

    is_strided = any(step != 1 for step in stride)
    if all(step == 1 for step in holes):
        y = contract(problem, x, w)
    elif epilogue.post_ops and is_strided:
        # Post-ops must see the strided result, so here the holes are written out.
        x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, step - 1) for step in (1, *holes, 1)])
        y = contract(dataclasses.replace(problem, input_size=x.shape[1:-1]), x, w)
    else:
        gradient = _as_data_gradient(problem, _integers(holes))
        y = contract(gradient, x, transposed_kernel(w, problem.groups))
        y = lax.slice(y, (0,) * y.ndim, y.shape, (1, *stride, 1)) if is_strided else y
    return y.transpose(inverse(activations_to_channels_last(y_spec)))


def _integers(sizes: Iterable[Any]) -> tuple[Any, ...]:
    """lax keeps NumPy's integers as it was given them."""
    return tuple(n if jax.export.is_symbolic_dim(n) else int(n) for n in sizes)


def translate(
    equation: Equation, lhs: jax.Array, rhs: jax.Array, epilogue: LayerEpilogue = NO_EPILOGUE
) -> jax.Array:
    """The result of an equation that lax need not keep, followed by `epilogue`."""
    dtype = equation.result_dtype(epilogue)
    if epilogue and not (equation.result.dtype in FLOAT_TYPES and dtype in FLOAT_TYPES):
        return epilogue.apply(translate(equation, lhs, rhs))
    if dtype == np.float64:
        lhs, rhs = lhs.astype(dtype), rhs.astype(dtype)
    if equation.name == "dot_general":
        problem = from_dimension_numbers(equation.params["dimension_numbers"], lhs.ndim, rhs.ndim)
        result = equation.contract(problem, lhs, rhs, epilogue)
    else:
        result = _convolve(equation, lhs, rhs, epilogue)
    return explicit_sharding.reshard(result, equation.result.sharding)
