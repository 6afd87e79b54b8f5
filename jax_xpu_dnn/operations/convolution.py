"""Convolution and its two gradients, channels-last. A deconvolution is the data gradient."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from jax_xpu_dnn.core.factor import Factor
from jax_xpu_dnn.core.problem import Inputs, Labels, Place, Unknown, Unmapped
from jax_xpu_dnn.core.quantized import for_copying
from jax_xpu_dnn.core.types import BYTE_TYPES, Shape, accumulator_type
from jax_xpu_dnn.operations.contraction import Contract, Contraction
from jax_xpu_dnn.operations.correlation import correlate

MAX_SPATIAL_AXES = 3
MAX_REACH = 1 << 40


def dilated_extent(kernel_size: Sequence[int], dilation: Sequence[int]) -> Shape:
    """The size of a kernel with its taps `dilation` apart."""
    return tuple(d * (k - 1) + 1 for k, d in zip(kernel_size, dilation, strict=True))


class Pass(enum.Enum):
    """Which of a convolution's three arrays is computed from the other two."""

    FORWARD = "convolution"  # (x, w) -> y
    DATA = "convolution_backward_data"  # (y, w) -> x
    WEIGHTS = "convolution_backward_weights"  # (x, y) -> w


@dataclasses.dataclass(frozen=True)
class Convolution(Contraction):
    """One pass of `y[n, p, o] = sum(x[n, p * stride + t * dilation - padding, c] * w[t, c, o])`.

    The arrays are x `[*B, N, *input_size, C]`, w `[*B, *kernel_size, C / groups, O]` and
    y `[*B, N, *output_size, O]`. The outer axes B come from `vmap`; an operand that is shared along
    one has size 1 there. `padding` is the low side's: the high side follows from the sizes.
    """

    lax_primitive: ClassVar[Any] = lax.conv_general_dilated_p

    kind: Pass
    input_size: Shape
    kernel_size: Shape
    output_size: Shape
    stride: Shape
    dilation: Shape
    padding: Shape
    groups: int

    @property
    def name(self) -> str:
        return self.kind.value

    @property
    def takes_steps(self) -> bool:
        return self.gives_images

    @property
    def gives_images(self) -> bool:
        return self.kind is not Pass.WEIGHTS

    @property
    def core_rank(self) -> int:
        """The rank of each array without its outer axes."""
        return len(self.kernel_size) + 2

    @property
    def extent(self) -> Shape:
        return dilated_extent(self.kernel_size, self.dilation)

    @property
    def reach(self) -> Shape:
        """On each axis, the farthest that strides, taps or padding go, symbolic sizes aside."""
        return tuple(
            max(abs(n) for n in (s * m, d * k, s, low) if isinstance(n, int))
            for m, k, s, d, low in zip(
                self.output_size,
                self.kernel_size,
                self.stride,
                self.dilation,
                self.padding,
                strict=True,
            )
        )

    @property
    def sparse_axes(self) -> tuple[int, ...]:
        """The axes on which padding or holes, if written out, would dwarf the arrays."""
        axes = zip(self.reach, self.input_size, self.output_size, self.kernel_size, strict=True)
        return tuple(
            axis
            for axis, (reach, n, m, k) in enumerate(axes)
            if isinstance(pairs := (n + m) * k, int) and reach > 8 * pairs + 64
        )

    @property
    def is_strided_and_dilated(self) -> bool:
        """For the data gradient of such a layer, XLA needs the stride's holes written out."""
        return max(self.stride, default=1) > 1 and max(self.dilation, default=1) > 1

    def as_pass(self, kind: Pass) -> Convolution:
        return dataclasses.replace(self, kind=kind)

    def result_shape(self, lhs: Shape, rhs: Shape) -> Shape:
        rank = self.core_rank
        outer = jnp.broadcast_shapes(lhs[:-rank], rhs[:-rank])
        if self.kind is Pass.FORWARD:
            return (*outer, lhs[-rank], *self.output_size, rhs[-1])
        if self.kind is Pass.DATA:
            return (*outer, lhs[-rank], *self.input_size, rhs[-2] * self.groups)
        return (*outer, *self.kernel_size, lhs[-1] // self.groups, rhs[-1])

    def depth(self, lhs: Shape, rhs: Shape) -> int:
        if self.kind is Pass.WEIGHTS:
            return math.prod(rhs[-self.core_rank : -1])
        return math.prod(self.kernel_size) * (lhs[-1] // self.groups)

    def summed_axes(self, side: int, rank: int) -> Shape:
        return tuple(range(rank - self.core_rank, rank - 1)) if self.kind is Pass.WEIGHTS else ()

    def bias_side(self, lhs: Shape, rhs: Shape, bias: Shape) -> int | None:
        by_feature = (*[1] * (self.core_rank - 1), self.result_shape(lhs, rhs)[-1])
        return 1 if self.gives_images and bias == by_feature else None

    def weights_shape(self, lhs: Shape, rhs: Shape) -> Shape:
        return self.result_shape(lhs, rhs) if self.kind is Pass.WEIGHTS else rhs

    def multiply_adds(self, lhs: Shape, rhs: Shape) -> int:
        """Counts taps that fall on padding too."""
        result = self.result_shape(lhs, rhs)
        x, y = {Pass.FORWARD: (lhs, result), Pass.DATA: (result, lhs)}.get(self.kind, (lhs, rhs))
        rank = self.core_rank
        outputs = math.prod(result[:-rank]) * math.prod(y[-rank:])
        return outputs * math.prod(self.kernel_size) * (x[-1] // self.groups)

    def beyond_limits(self, inputs: Inputs) -> str | None:
        if (rank := len(self.kernel_size)) > MAX_SPATIAL_AXES:
            return f"it has {rank} spatial axes, and the limit is {MAX_SPATIAL_AXES}"
        if (reach := max(self.reach, default=0)) > MAX_REACH:
            return (
                f"stride={self.stride}, dilation={self.dilation} and the low padding "
                f"{self.padding} reach position {reach}, and the limit is 2**40"
            )
        return None

    def axis_labels(self, rank: int) -> tuple[Labels, Labels, Labels]:
        batch = rank - self.core_rank
        outer, spatial = tuple(range(batch)), (None,) * len(self.kernel_size)
        channels, features = (batch + 1, batch + 2) if self.groups == 1 else (None, None)
        x, y = (*outer, batch, *spatial, channels), (*outer, batch, *spatial, features)
        w = (*outer, *spatial, channels, features)
        return {Pass.FORWARD: (x, w, y), Pass.DATA: (y, w, x), Pass.WEIGHTS: (x, y, w)}[self.kind]

    def example_labels(self, inputs: Sequence[Labels], result: Labels, *, may_sum: bool) -> Labels:
        """The outermost axis of `vmap`, and the batch."""
        batch = len(result) - self.core_rank
        return (*[label for label in result[:batch] if label is not None][:1], batch)

    def mapped(self, axes: Sequence[int | None]) -> tuple[Convolution, Sequence[Place]]:
        if all(axis is None for axis in axes):
            axes = (0, None)  # The result takes its outer axes from the factors.
        return self, [Unmapped.SHARED if axis is None else 0 for axis in axes]

    def scale_for_result(self, side: int, factor: Factor, result: Shape) -> jax.Array:
        scale, per_group = jnp.asarray(factor.scale), result[-1] // self.groups
        if side == 0 and factor.block[-1] is None:
            return scale
        if side == 1 and (self.kind is Pass.FORWARD or scale.shape[-2:] == (1, 1)):
            return scale
        scale = for_copying(scale)
        if side == 0:  # It has an entry for each group.
            return jnp.repeat(scale, per_group, -1)
        # A deconvolution's weights hold the output channel as `[channel in group, group]`.
        scale = jnp.broadcast_to(scale, (*scale.shape[:-2], per_group, self.groups))
        return scale.swapaxes(-1, -2).reshape(*scale.shape[:-2], 1, result[-1])

    def cotangent(
        self, side: int, wanted: Unknown, ct: jax.Array, other: jax.Array, contract: Contract
    ) -> jax.Array:
        if side == 1 and other.dtype in BYTE_TYPES:
            other = other.astype(ct.dtype)  # Exactly. The weight gradient takes only floats.
        kind, lhs, rhs = {
            (Pass.FORWARD, 0): (Pass.DATA, ct, other),
            (Pass.FORWARD, 1): (Pass.WEIGHTS, other, ct),
            (Pass.DATA, 0): (Pass.FORWARD, ct, other),
            (Pass.DATA, 1): (Pass.WEIGHTS, ct, other),
            (Pass.WEIGHTS, 0): (Pass.DATA, other, ct),
            (Pass.WEIGHTS, 1): (Pass.FORWARD, other, ct),
        }[self.kind, side]
        problem, outer = self.as_pass(kind), ct.shape[: -self.core_rank]
        shared = [axis for axis, size in enumerate(outer) if wanted.shape[axis] != size]
        if shared and kind is Pass.WEIGHTS:
            # Summed inside the kernel, a gradient per example never exists.
            lhs, rhs = (_fold_into_batch(x, shared, outer) for x in (lhs, rhs))
        elif shared:
            parts = contract(problem, lhs, rhs, accumulator_type(lhs.dtype, rhs.dtype))
            return parts.sum(shared, keepdims=True).astype(wanted.dtype)
        return contract(problem, lhs, rhs, wanted.dtype)

    def in_lax(self, lhs: jax.Array, rhs: jax.Array, **options: Any) -> jax.Array:
        return self.over_outer_axes(Convolution.convolve, lhs, rhs, **options)

    def over_outer_axes(
        self, convolve: Callable[..., jax.Array], lhs: jax.Array, rhs: jax.Array, **options: Any
    ) -> jax.Array:
        """Maps `convolve(self, lhs, rhs, **options)`, which takes no outer axes, over them."""
        if lhs.ndim == self.core_rank:
            return convolve(self, lhs, rhs, **options)

        def inner(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
            return self.over_outer_axes(convolve, lhs, rhs, **options)

        if rhs.shape[0] == 1:
            return jax.vmap(inner, (0, None))(lhs, rhs[0])
        if lhs.shape[0] == 1:
            return jax.vmap(inner, (None, 0))(lhs[0], rhs)
        return jax.vmap(inner)(lhs, rhs)

    def convolve(self, lhs: jax.Array, rhs: jax.Array, **options: Any) -> jax.Array:
        """Without outer axes. The gradients order theirs as JAX's own do, which is fastest."""
        rank = len(self.kernel_size)
        ones, numbers = (1,) * rank, channels_last(rank)
        images, weights = ((spec[1], spec[0], *spec[2:]) for spec in numbers[:2])
        options["sparse_axes"] = self.sparse_axes
        if self.kind is Pass.FORWARD:
            return correlate(
                lhs,
                rhs,
                self.output_size,
                stride=self.stride,
                padding=self.padding,
                input_dilation=ones,
                dilation=self.dilation,
                numbers=numbers,
                feature_group_count=self.groups,
                **options,
            )
        if self.kind is Pass.DATA:
            *kernel, channels, features = rhs.shape
            w = rhs.reshape(*kernel, channels, self.groups, -1).swapaxes(-2, -3)
            return correlate(
                lhs,
                lax.rev(w.reshape(*kernel, -1, features // self.groups), range(rank)),
                self.input_size,
                stride=ones,
                padding=tuple(e - 1 - p for e, p in zip(self.extent, self.padding, strict=True)),
                input_dilation=self.stride,
                dilation=self.dilation,
                numbers=numbers._replace(rhs_spec=weights),
                feature_group_count=self.groups,
                **options,
            )
        return correlate(
            lhs,
            rhs,
            self.kernel_size,
            stride=self.dilation,
            padding=self.padding,
            input_dilation=ones,
            dilation=self.stride,
            numbers=lax.ConvDimensionNumbers(images, images, weights),
            batch_group_count=self.groups,
            **options,
        )

    def lax_parameters(self) -> dict[str, Any]:
        """Those of the layer that the pass belongs to."""
        ones, transposed = (1,) * len(self.kernel_size), self.kind is Pass.DATA
        sizes = (self.input_size, self.output_size, self.stride, self.extent)
        return {
            "window_strides": ones if transposed else self.stride,
            "lhs_dilation": self.stride if transposed else ones,
            "rhs_dilation": self.dilation,
            "padding": tuple(
                (low, (outputs - 1) * stride + extent - inputs - low)
                for low, inputs, outputs, stride, extent in zip(self.padding, *sizes, strict=True)
            ),
            "dimension_numbers": channels_last(len(self.kernel_size)),
            "feature_group_count": self.groups,
            "batch_group_count": 1,
        }

    def geometry(self) -> dict[str, Shape | int]:
        return {
            "stride": self.stride,
            "dilation": self.dilation,
            "padding": self.padding,
            "groups": self.groups,
        }


def channels_last(rank: int) -> lax.ConvDimensionNumbers:
    """The canonical layout in lax's terms, for `rank` spatial axes."""
    activations = (0, rank + 1, *range(1, rank + 1))
    return lax.ConvDimensionNumbers(activations, (rank + 1, rank, *range(rank)), activations)


def _fold_into_batch(x: jax.Array, axes: list[int], outer: Shape) -> jax.Array:
    """Merges the outer `axes`, whose full sizes `outer` has, into the batch axis."""
    batch = len(outer)
    x = jnp.broadcast_to(x, [outer[i] if i in axes else n for i, n in enumerate(x.shape)])
    kept = [1 if i in axes else x.shape[i] for i in range(batch)]
    images = math.prod(x.shape[i] for i in (*axes, batch))
    x = jnp.moveaxis(x, axes, range(batch - len(axes), batch))
    return x.reshape(*kept, images, *x.shape[batch + 1 :])
