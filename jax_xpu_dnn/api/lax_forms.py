"""lax's convolution and matmul in canonical form, for the drop-ins and the Flax layers.

lax itself checks the arguments and gives the result's type; only the arithmetic is ours.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_xpu_dnn.api import fusion
from jax_xpu_dnn.api.geometry import inverse
from jax_xpu_dnn.backends import request
from jax_xpu_dnn.core import arguments
from jax_xpu_dnn.core.factor import Factor
from jax_xpu_dnn.core.types import BYTE_TYPES, FLOAT_TYPES, OPERAND_TYPES, Shape
from jax_xpu_dnn.operations.contraction import Contraction
from jax_xpu_dnn.operations.convolution import Convolution, Pass, channels_last
from jax_xpu_dnn.operations.matmul import from_dimension_numbers
from jax_xpu_dnn.primitives import explicit_sharding

Contract = Callable[[Contraction, jax.Array, jax.Array], jax.Array]

_MAX_WASTE = 4096


@dataclasses.dataclass(frozen=True)
class Tail:
    """What a layer does to a product whose channels are last.

    With a `batch_shape`, the post-ops see the product's first axis unfolded to that shape.
    """

    bias: jax.Array | None = None
    post_ops: Sequence[Any] = ()
    batch_shape: Shape | None = None

    def __bool__(self) -> bool:
        return self.bias is not None or bool(self.post_ops)

    def unfold(self, x: jax.Array) -> jax.Array:
        return x if self.batch_shape is None else x.reshape(*self.batch_shape, *x.shape[1:])

    def apply(self, y: jax.Array) -> jax.Array:
        """Runs unfused, on a product that something else has computed."""
        y = y if self.bias is None else y + self.bias.reshape((1,) * (y.ndim - 1) + (-1,))
        if not self.post_ops:
            return y
        arguments.dtype("the type of a result that has post_ops", y.dtype, FLOAT_TYPES)
        return fusion.apply_post_ops(self.unfold(y), self.post_ops).reshape(y.shape)


NO_TAIL = Tail()


def why_lax_keeps(
    lhs: Any,
    rhs: Any,
    result: Any,
    precision: Any = None,
    window_strides: Shape = (),
    lhs_dilation: Shape = (),
    reduction_order: Any = None,
    **_: Any,
) -> str | None:
    """Why our primitives cannot express a lax operation with these types and options, if so."""
    # With both, we compute the outputs between the strides, or write out the holes.
    least, most = sorted(map(math.prod, (window_strides, lhs_dilation)))
    if least > 1 and most > _MAX_WASTE:
        return (
            f"it has both window_strides={window_strides} and lhs_dilation={lhs_dilation}, and "
            f"then the limit on the product of each is {_MAX_WASTE}"
        )
    if isinstance(precision, (lax.DotAlgorithm, lax.DotAlgorithmPreset)) or (
        isinstance(precision, str) and precision in lax.DotAlgorithmPreset.__members__
    ):
        return f"precision={precision} names an algorithm of XLA's"
    if reduction_order is not None:
        return f"reduction_order={reduction_order!r} names an order of XLA's"
    for operand in (lhs, rhs):
        if operand.dtype not in OPERAND_TYPES:
            return f"the kernels take no {operand.dtype} operands"
    for spec in (array.sharding.spec for array in (lhs, rhs, result)):
        if spec.unreduced or spec.reduced:
            return f"the sharding {spec} leaves a sum across devices for later"
    integers = lhs.dtype in BYTE_TYPES and rhs.dtype in BYTE_TYPES
    wraps = integers and jnp.issubdtype(result.dtype, jnp.integer) and result.dtype.itemsize <= 4
    if result.dtype not in FLOAT_TYPES and not wraps:
        return f"the kernels give no {result.dtype} result for {lhs.dtype} and {rhs.dtype}"
    return None


def _replace(
    stock: functools.partial[jax.Array],
    ours: Callable[[Contract, jax.Array, jax.Array, Shape], jax.Array],
    lhs: ArrayLike,
    rhs: ArrayLike,
    tail: Tail,
) -> jax.Array:
    """Computes `stock(lhs, rhs)` as `ours(contract, lhs, rhs, result_shape)` where that can be."""
    lhs, rhs = arguments.array("lhs", lhs), arguments.array("rhs", rhs)
    (result,) = jax.make_jaxpr(stock)(lhs, rhs).out_avals
    if reason := why_lax_keeps(jax.typeof(lhs), jax.typeof(rhs), result, **stock.keywords):
        request.require_fallback(reason)
        return tail.apply(stock(lhs, rhs))
    dtype = result.dtype if tail.bias is None else jnp.result_type(result.dtype, tail.bias)
    if tail and not (result.dtype in FLOAT_TYPES and dtype in FLOAT_TYPES):
        return tail.apply(_replace(stock, ours, lhs, rhs, NO_TAIL))
    if dtype == np.float64:
        lhs, rhs = lhs.astype(dtype), rhs.astype(dtype)

    def contract(problem: Contraction, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        product: jax.Array = fusion.run(
            problem,
            Factor(lhs),
            Factor(rhs),
            tail.bias,
            post_ops=tail.post_ops,
            # lax's integer results wrap, where our narrow ones would saturate.
            out_dtype=dtype if dtype in FLOAT_TYPES else np.int32,
            precision=stock.keywords.get("precision"),
        )
        return product.astype(dtype)

    return explicit_sharding.reshard(ours(contract, lhs, rhs, result.shape), result.sharding)


def multiply(
    lhs: ArrayLike, rhs: ArrayLike, dimension_numbers: Any, *, tail: Tail = NO_TAIL, **options: Any
) -> jax.Array:
    """`lax.dot_general`, which takes the `options`, and then `tail`."""
    stock = functools.partial(lax.dot_general, dimension_numbers=dimension_numbers, **options)

    def ours(contract: Contract, lhs: jax.Array, rhs: jax.Array, _: Shape) -> jax.Array:
        return contract(from_dimension_numbers(dimension_numbers, lhs.ndim, rhs.ndim), lhs, rhs)

    return _replace(stock, ours, lhs, rhs, tail)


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


def _with_batch_axes(contract: Contract, tail: Tail) -> Contract:
    """Makes all of a layer's batch axes but the last into outer axes of its convolution."""

    def unfolded(problem: Contraction, x: jax.Array, w: jax.Array) -> jax.Array:
        images = tail.unfold(x)
        y = contract(problem, images, jnp.expand_dims(w, range(images.ndim - x.ndim)))
        return y.reshape(x.shape[0], *y.shape[1 - x.ndim :])

    return contract if tail.batch_shape is None else unfolded


def _dilated_input_convolution(
    contract: Contract, x: jax.Array, w: jax.Array, forward: Convolution, lhs_dilation: Shape
) -> jax.Array:
    """A convolution of an input with holes is a data gradient, which never visits them."""
    dense = (
        jax.core.max_dim((n - 1) * s + 1, 0)
        for n, s in zip(forward.output_size, forward.stride, strict=True)
    )
    problem = Convolution(
        Pass.DATA,
        input_size=tuple(dense),
        kernel_size=forward.kernel_size,
        output_size=forward.input_size,
        stride=lhs_dilation,
        dilation=forward.dilation,
        padding=tuple(e - 1 - low for e, low in zip(forward.extent, forward.padding, strict=True)),
        groups=forward.groups,
    )
    y = contract(problem, x, transposed_kernel(w, forward.groups))
    strided = any(stride != 1 for stride in forward.stride)
    return lax.slice(y, (0,) * y.ndim, y.shape, (1, *forward.stride, 1)) if strided else y


def convolve(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: str | Sequence[Sequence[int]],
    *,
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    tail: Tail = NO_TAIL,
    **options: Any,
) -> jax.Array:
    """`lax.conv_general_dilated`, which takes the `options`, and then `tail`."""
    rank = max(np.ndim(lhs) - 2, 0)
    stride, holes, dilation = (
        arguments.integers_per_axis(name, 1 if value is None else value, rank, 1)
        for name, value in (
            ("window_strides", window_strides),
            ("lhs_dilation", lhs_dilation),
            ("rhs_dilation", rhs_dilation),
        )
    )
    feature_groups = arguments.integer("feature_group_count", feature_group_count, 1)
    batch_groups = arguments.integer("batch_group_count", batch_group_count, 1)
    stock = functools.partial(
        lax.conv_general_dilated,
        window_strides=stride,
        padding=padding,  # type: ignore[arg-type]
        lhs_dilation=holes,
        rhs_dilation=dilation,
        dimension_numbers=dimension_numbers,
        feature_group_count=feature_groups,
        batch_group_count=batch_groups,
        **options,
    )

    def ours(contract: Contract, lhs: jax.Array, rhs: jax.Array, shape: Shape) -> jax.Array:
        x_spec, w_spec, y_spec = lax.conv_dimension_numbers(lhs.shape, rhs.shape, dimension_numbers)
        x = lhs.transpose(x_spec[0], *x_spec[2:], x_spec[1])
        w = rhs.transpose(*w_spec[2:], w_spec[1], w_spec[0])
        size, kernel = x.shape[1:-1], w.shape[:-2]
        if batch_groups > 1:
            batch, channels = x.shape[0] // batch_groups, x.shape[-1]
            x = explicit_sharding.replicated(x).reshape(batch_groups, batch, *size, channels)
            x = jnp.moveaxis(x, 0, -2).reshape(batch, *size, batch_groups * channels)
        pads: Any = padding
        if isinstance(padding, str):
            extent = [d * (k - 1) + 1 for k, d in zip(kernel, dilation, strict=True)]
            pads = lax.padtype_to_pads(size, extent, stride, padding)
        lows: list[Any] = [low if jax.export.is_symbolic_dim(low) else int(low) for low, _ in pads]
        problem = Convolution(
            Pass.FORWARD,
            input_size=size,
            kernel_size=kernel,
            output_size=tuple(shape[axis] for axis in y_spec[2:]),
            stride=stride,
            dilation=dilation,
            padding=tuple(lows),
            groups=feature_groups * batch_groups,
        )
        contract = _with_batch_axes(contract, tail)
        if all(step == 1 for step in holes):
            y = contract(problem, x, w)
        elif tail.post_ops and any(step != 1 for step in stride):
            # Post-ops must see the strided result, so here the holes are written out.
            gaps = [(0, 0, step - 1) for step in (1, *holes, 1)]
            x = lax.pad(x, jnp.zeros((), x.dtype), gaps)
            y = contract(dataclasses.replace(problem, input_size=x.shape[1:-1]), x, w)
        else:
            y = _dilated_input_convolution(contract, x, w, problem, holes)
        return y.transpose(inverse((y_spec[0], *y_spec[2:], y_spec[1])))

    return _replace(stock, ours, lhs, rhs, tail)


def _transpose_padding(extent: int, stride: int, padding: Any) -> tuple[int, int]:
    """What lax puts around the dilated input, for the forward convolution's `padding`."""
    if not isinstance(padding, str):
        low, high = (extent - 1 - arguments.integer("padding", side) for side in padding)
        return low, high
    if padding == "valid":
        return extent - 1, max(extent, stride) - 1
    total = extent + stride - 2
    low = extent - 1 if stride >= extent else -(-total // 2)
    return low, total - low


def convolve_transposed(
    lhs: ArrayLike,
    rhs: ArrayLike,
    strides: Sequence[int],
    padding: str | Sequence[Sequence[int]],
    *,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    transpose_kernel: bool = False,
    use_consistent_padding: bool = False,
    feature_group_count: int = 1,
    **options: Any,
) -> jax.Array:
    """`lax.conv_transpose` with groups; `convolve` takes the `options`."""
    lhs, rhs = arguments.array("lhs", lhs), arguments.array("rhs", rhs)
    if lhs.ndim != rhs.ndim or lhs.ndim < 2:
        raise ValueError(
            f"lhs and rhs must have one rank, of at least 2, not shapes {lhs.shape} and {rhs.shape}"
        )
    rank = lhs.ndim - 2
    strides = arguments.integers_per_axis("strides", strides, rank, 1)
    dilation = arguments.integers_per_axis(
        "rhs_dilation", 1 if rhs_dilation is None else rhs_dilation, rank, 1
    )
    groups = arguments.integer("feature_group_count", feature_group_count, 1)
    if dimension_numbers is None:
        dimension_numbers = channels_last(rank)
    numbers = lax.conv_dimension_numbers(lhs.shape, rhs.shape, dimension_numbers)
    out_axis, in_axis, *spatial = numbers.rhs_spec

    if isinstance(padding, str) or use_consistent_padding:
        if isinstance(padding, str):
            padding = arguments.choice("padding", padding, ("same", "valid"))
        padding = [
            _transpose_padding(dilation[i] * (rhs.shape[spatial[i]] - 1) + 1, strides[i], entry)
            for i, entry in enumerate(arguments.one_per_axis("padding", padding, rank))
        ]
    if transpose_kernel:
        if rhs.shape[out_axis] % groups:
            raise ValueError(
                f"feature_group_count={groups} must divide the kernel's {rhs.shape[out_axis]} "
                "input channels"
            )
        order = (*spatial, in_axis, out_axis)
        rhs = transposed_kernel(rhs.transpose(order), groups).transpose(inverse(order))
    return convolve(
        lhs,
        rhs,
        (1,) * rank,
        padding,
        lhs_dilation=strides,
        rhs_dilation=dilation,
        dimension_numbers=numbers,
        feature_group_count=groups,
        **options,
    )
