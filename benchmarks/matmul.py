"""Matrix products of transformers in each type, beside stock JAX and PyTorch."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

import jax_xpu_dnn as xdnn
from benchmarks import common
from models import timing


@dataclasses.dataclass(frozen=True)
class Product:
    name: str
    rows: int
    depth: int
    columns: int
    batch: tuple[int, ...] = ()
    transpose_b: bool = False

    def operands(self, dtype: Any) -> tuple[jax.Array, jax.Array]:
        b = (self.columns, self.depth) if self.transpose_b else (self.depth, self.columns)
        return (
            common.normal((*self.batch, self.rows, self.depth), dtype),
            common.normal((*self.batch, *b), dtype, seed=1),
        )

    def oriented(self, b: Any) -> Any:
        return b.mT if self.transpose_b else b


PRODUCTS = (
    Product("bert_qkv", 512, 768, 2304),
    Product("bert_up", 512, 768, 3072),
    Product("bert_down", 512, 3072, 768),
    Product("vit_projection", 1576, 384, 384),
    Product("llama_prefill", 128, 4096, 4096, transpose_b=True),
    Product("decode_batch1", 1, 4096, 4096),
    Product("decode_batch1_transposed", 1, 4096, 4096, transpose_b=True),
    Product("decode_batch8", 8, 4096, 4096),
    Product("decode_batch32", 32, 4096, 4096),
    Product("attention_scores", 197, 64, 197, (8, 12), transpose_b=True),
    Product("attention_values", 197, 197, 64, (8, 12)),
)


@dataclasses.dataclass(frozen=True)
class Job:
    """One product for each contender. PyTorch has a list of ways, which may be empty."""

    operands: Sequence[Any]
    ours: Callable[..., jax.Array]
    stock: Callable[..., jax.Array]
    in_torch: Callable[[], list[timing.Run]]
    tolerance: float
    is_frozen: bool = False  # Whether our second operand is the weights of `freeze`.


def _weight_orders(product: Product, b: jax.Array) -> list[Any]:
    """PyTorch gets a weight matrix in both orders, as a model could store either."""
    tensor = product.oriented(common.to_torch(b))
    return [tensor] if product.batch else [tensor.contiguous(), tensor.mT.contiguous().mT]


def _bare(dtype: Any, product: Product) -> Job:
    a, b = product.operands(dtype)
    return Job(
        (a, b),
        functools.partial(xdnn.matmul, transpose_b=product.transpose_b),
        lambda a, b: a @ product.oriented(b),
        lambda: [
            functools.partial(common.to_torch(a).matmul, w) for w in _weight_orders(product, b)
        ],
        common.tolerance(dtype),
    )


def _with_gelu(product: Product) -> Job:
    a, b = product.operands(jnp.float32)
    a, bias = a / math.sqrt(product.depth), common.normal((product.columns,))

    def in_torch() -> list[timing.Run]:
        x, shift, layers = common.to_torch(a), common.to_torch(bias), common.torch().nn.functional

        def run(w: Any) -> Any:
            v = (x @ w).add_(shift) if product.batch else layers.linear(x, w.mT, shift)
            return layers.gelu(v, approximate="tanh")

        return [functools.partial(run, w) for w in _weight_orders(product, b)]

    return Job(
        (a, b, bias),
        functools.partial(xdnn.matmul, transpose_b=product.transpose_b, post_ops="gelu"),
        lambda a, b, bias: jax.nn.gelu(a @ product.oriented(b) + bias),
        in_torch,
        common.tolerance(jnp.float32),
    )


def _int8(product: Product) -> Job:
    a, b = (xdnn.quantize(x).values for x in product.operands(jnp.float32))

    def in_torch() -> list[timing.Run]:
        weights = [] if product.batch else _weight_orders(product, b)
        return [functools.partial(common.torch()._int_mm, common.to_torch(a), w) for w in weights]

    return Job(
        (a, b),
        functools.partial(xdnn.matmul, transpose_b=product.transpose_b),
        lambda a, b: jnp.matmul(a, product.oriented(b), preferred_element_type=jnp.int32),
        in_torch,
        tolerance=0,
    )


def _frozen_int8(product: Product) -> Job:
    return dataclasses.replace(_int8(product), is_frozen=True)


def _weight_only(product: Product) -> Job:
    a, b = product.operands(jnp.float32)
    b = xdnn.quantize(b, axis=-2 if product.transpose_b else -1)

    def in_torch() -> list[timing.Run]:
        x, scale = common.to_torch(a), common.to_torch(b.scale.ravel())
        w = product.oriented(common.to_torch(b.values)).mT.contiguous()
        ways = [lambda: (x @ w.float().mT).mul_(scale)]
        if not product.batch and product.rows <= 16:
            ways.append(lambda: common.torch()._weight_int8pack_mm(x, w, scale))
        return ways

    return Job(
        (a, b),
        functools.partial(xdnn.matmul, transpose_b=product.transpose_b),
        lambda a, b: a @ product.oriented(b.values).astype(a.dtype) * b.scale.ravel(),
        in_torch,
        common.tolerance(jnp.float32),
    )


KINDS = {
    "f32": ("f32", functools.partial(_bare, jnp.float32)),
    "gelu": ("f32 with bias and GELU", _with_gelu),
    "bf16": ("bf16", functools.partial(_bare, jnp.bfloat16)),
    "int8": ("int8 to int32", _int8),
    "frozen-int8": ("int8 to int32, with frozen weights", _frozen_int8),
    "weight-only": ("f32 with int8 weights", _weight_only),
}


def _ours(job: Job, backend: str) -> timing.Run:
    if not job.is_frozen:
        return common.compiled(job.ours, *job.operands, backend=backend)

    def layer(b: jax.Array, a: jax.Array) -> jax.Array:
        with xdnn.use_backend(backend):
            return job.ours(a, b)

    a, b = job.operands
    return functools.partial(xdnn.freeze(layer, b), a)


def _times(name: str, job: Job, options: argparse.Namespace) -> dict[str, float]:
    runs = {"ours": _ours(job, options.backend)}
    if "jax" in options.peers:
        runs["jax"] = common.compiled(job.stock, *job.operands)
    if "torch" in options.peers and (ways := job.in_torch()):
        runs["torch"] = timing.fastest(ways)
    for peer in runs.keys() - {"ours"}:
        common.check_agreement(
            f"{name}, against {peer}", runs["ours"](), runs[peer](), job.tolerance
        )
    return timing.measure(runs, options.seconds)


def _table(kind: str, products: Sequence[Product], options: argparse.Namespace) -> None:
    title, describe = KINDS[kind]
    common.heading(f"Matmul, {title}, in milliseconds", options)
    header = ["product", "ours", *map(common.PEERS.get, options.peers), "speed-up", "GOP/s"]
    table = timing.Table(header, (product.name for product in products))
    ratios = {}
    for product in products:
        times = _times(product.name, describe(product), options)
        ours = times.pop("ours")
        cells = [timing.milliseconds(times[x]) if x in times else "-" for x in options.peers]
        if times:
            ratios[product.name] = min(times.values()) / ours
        ratio = f"{ratios[product.name]:.2f}" if times else "-"
        operations = 2 * math.prod((*product.batch, product.rows, product.depth, product.columns))
        rate = f"{operations / ours / 1e9:.0f}"
        table.row(product.name, timing.milliseconds(ours), *cells, ratio, rate)
    if ratios:
        timing.summary("Speed-up over the better peer", ratios)


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--cube", type=int, metavar="N", help="only an N by N by N product")
    options = parser.parse_args(argv)
    products = [Product(f"cube_{n}", n, n, n)] if (n := options.cube) else PRODUCTS
    for kind in options.kinds:
        _table(kind, common.select(products, options.rows), options)


if __name__ == "__main__":
    main()
