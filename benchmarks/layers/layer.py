"""One row of a table of layers, and that layer in each framework."""

from __future__ import annotations

import argparse
import csv
import dataclasses
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import jax_xpu_dnn as xdnn
from benchmarks import common
from models import timing

Shape = tuple[int, ...]

# Which of y, dx and dw a run computes.
Wanted = tuple[bool, bool, bool]
TRAINING: Wanted = (True, True, True)
PASSES = {
    "forward": (True, False, False),
    "data": (False, True, False),
    "weights": (False, False, True),
}


@dataclasses.dataclass(frozen=True)
class Layer:
    name: str
    batch: int
    spatial: Shape
    in_channels: int
    out_channels: int
    kernel: int
    stride: int
    dilation: int
    groups: int
    transposed: int

    @property
    def padding(self) -> int:
        if self.transposed or self.kernel == self.stride:
            return (self.kernel - self.stride) // 2
        return self.dilation * (self.kernel - 1) // 2

    @property
    def geometry(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in ("stride", "padding", "dilation", "groups")}

    @property
    def shapes(self) -> tuple[Shape, Shape, Shape]:
        """Of x, w and y, channels-last."""
        x = (self.batch, *self.spatial, self.in_channels)
        taps = (self.kernel,) * len(self.spatial)
        if self.transposed:
            w = (*taps, self.out_channels // self.groups, self.in_channels)
            return x, w, xdnn.deconvolution_output_shape(x, w, **self.geometry)
        w = (*taps, self.in_channels // self.groups, self.out_channels)
        return x, w, xdnn.convolution_output_shape(x, w, **self.geometry)

    @property
    def operations(self) -> int:
        """Of one pass, computed directly."""
        x, w, y = self.shapes
        return 2 * math.prod((x if self.transposed else y)[:-1]) * math.prod(w)

    @property
    def elements(self) -> int:
        """That one pass reads or writes."""
        return sum(map(math.prod, self.shapes))

    def operands(self, dtype: Any) -> list[jax.Array]:
        """x, w and dy."""
        return [common.normal(shape, dtype, seed) for seed, shape in enumerate(self.shapes)]

    def ours(self, x: Any, w: Any, bias: Any = None, **fused: Any) -> Any:
        operation = xdnn.deconvolution if self.transposed else xdnn.convolution
        return operation(x, w, bias, **self.geometry, **fused)

    def stock(self, x: jax.Array, w: jax.Array) -> jax.Array:
        """As Flax's layers call lax."""
        rank = len(self.spatial)
        axes = "DHW"[-rank:]
        ones, strides, padding = (1,) * rank, (self.stride,) * rank, self.padding
        if self.transposed:
            *taps, per_group, _ = w.shape
            w = jnp.flip(w, range(rank)).reshape(*taps, per_group, self.groups, -1)
            w = w.swapaxes(-1, -3).reshape(*taps, -1, self.out_channels)
            padding = self.dilation * (self.kernel - 1) - padding
        return lax.conv_general_dilated(
            x,
            w,
            window_strides=ones if self.transposed else strides,
            padding=[(padding, padding)] * rank,
            lhs_dilation=strides if self.transposed else ones,
            rhs_dilation=(self.dilation,) * rank,
            dimension_numbers=(f"N{axes}C", f"{axes}IO", f"N{axes}C"),
            feature_group_count=self.groups,
        )


def add_file_option(parser: argparse.ArgumentParser) -> None:
    default = Path(__file__).with_name("cpu.csv")
    parser.add_argument("--file", type=Path, default=default, help="the table of layers")


def parse_options(description: str | None, argv: Sequence[str] | None) -> argparse.Namespace:
    """For a table of layers in one type, without a choice of peers."""
    parser = common.parser(description, peers=False)
    add_file_option(parser)
    parser.add_argument("--dtype", choices=common.DTYPES, default="f32")
    return parser.parse_args(argv)


def read(options: argparse.Namespace, keep: Callable[[Layer], bool] | None = None) -> list[Layer]:
    layers = []
    for row in csv.DictReader(options.file.read_text().splitlines()):
        name, spatial = row.pop("name"), tuple(map(int, row.pop("spatial").split("x")))
        layers.append(Layer(name, spatial=spatial, **{key: int(n) for key, n in row.items()}))
    return common.select(list(filter(keep, layers)), options.rows)


def passes(forward: Callable[..., jax.Array], wanted: Wanted) -> Callable[..., list[jax.Array]]:
    """A function of x, w and dy. The compiler drops the passes that are not wanted."""

    def run(x: jax.Array, w: jax.Array, dy: jax.Array) -> list[jax.Array]:
        y, pullback = jax.vjp(forward, x, w)
        return [result for result, keep in zip((y, *pullback(dy)), wanted, strict=True) if keep]

    return run


def in_torch(
    layer: Layer,
    operands: list[jax.Array],
    wanted: Wanted,
    to_torch: Callable[[jax.Array], Any] = common.to_torch,
    fastest: Callable[[list[timing.Run]], timing.Run] = timing.fastest,
) -> timing.Run:
    """The passes without autograd's overhead, in the quicker of PyTorch's memory formats.

    A 1-D layer runs as 2-D with height 1, since only that has a channels-last format. The results
    are views with our order of axes.
    """
    torch = common.torch()
    lifted = len(layer.spatial) == 1
    rank = len(layer.spatial) + lifted
    x, w, dy = map(to_torch, operands)
    if lifted:
        x, w, dy = x[:, None], w[None], dy[:, None]
    tensors = x.movedim(-1, 1), w.movedim((-1, -2), (0, 1)), dy.movedim(-1, 1)

    def per_axis(value: int, neutral: int) -> list[int]:
        return [neutral] * lifted + [value] * len(layer.spatial)

    geometry = (
        per_axis(layer.stride, 1),
        per_axis(layer.padding, 0),
        per_axis(layer.dilation, 1),
        bool(layer.transposed),
        [0] * rank,
        layer.groups,
    )

    def variant(memory_format: Any) -> timing.Run:
        x, w, dy = (tensor.contiguous(memory_format=memory_format) for tensor in tensors)

        def run() -> list[Any]:
            results = []
            if wanted[0]:
                results.append(torch.convolution(x, w, None, *geometry).movedim(1, -1))
            if any(wanted[1:]):
                mask = [*wanted[1:], False]
                dx, dw, _ = torch.ops.aten.convolution_backward(dy, x, w, None, *geometry, mask)
                results += [dx.movedim(1, -1)] if wanted[1] else []
                results += [dw.movedim((0, 1), (-1, -2))] if wanted[2] else []
            return results

        return run

    channels_last = torch.channels_last_3d if rank == 3 else torch.channels_last
    return fastest([variant(channels_last), variant(torch.contiguous_format)])
