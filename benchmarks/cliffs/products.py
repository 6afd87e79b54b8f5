"""Families of matrix products. Each function draws one problem."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.cliffs.drawing import TYPES, Draw, Problem

_PRODUCERS = {
    "(2*a)@b": lambda a, b: (2 * a) @ b,
    "a@(b*b)": lambda a, b: a @ (b * b),
    "exp(-a*a)@b": lambda a, b: jnp.exp(-a * a) @ b,
    "a@where(b>0,b,0)": lambda a, b: a @ jnp.where(b > 0, b, 0),
    "(a-mean)@b": lambda a, b: (a - a.mean(0)) @ b,
    "softmax(a)@b": lambda a, b: jax.nn.softmax(a) @ b,
    "a[::-1]@b": lambda a, b: a[::-1] @ b,
    "a[:,1:]@b[1:]": lambda a, b: a[:, 1:] @ b[1:],
    "tril(a)@b": lambda a, b: jnp.tril(a) @ b,
}
_CONSUMERS = {
    "tanh(a@b+1)": lambda a, b: jnp.tanh(a @ b + 1),
    "gelu(a@b)": lambda a, b: jax.nn.gelu(a @ b),
    "relu(a@b+b[0])": lambda a, b: jax.nn.relu(a @ b + b[0]),
    "sin(2*(a@b))": lambda a, b: jnp.sin(2 * (a @ b)),
    "sum(a@b)": lambda a, b: (a @ b).sum(),
    "sum((a@b)**2,1)": lambda a, b: ((a @ b) ** 2).sum(1),
    "max(a@b,0)": lambda a, b: (a @ b).max(0),
    "logsumexp(a@b)": lambda a, b: jax.nn.logsumexp(a @ b, 1),
    "(a@b).T": lambda a, b: (a @ b).T,
    "(a@b).T.ravel()": lambda a, b: (a @ b).T.ravel(),
    "(a@b)[0]": lambda a, b: (a @ b)[0],
}
_EINSUMS = (  # noqa: SIM905
    "bij,bjk->bik bij,bkj->bik bji,bjk->bik bij,bj->bi bi,bij->bj bi,bj->bij bi,bi->b bij,jk->bik "
    "ij,bjk->bik bij,bik->jk ijb,jkb->ikb bhid,bhjd->bhij bihd,bjhd->bhij bhij,bjhd->bihd "
    "ijk,jl->ilk ijk,il->ljk ijk,kl->lji ijkl,kl->ij ijkl,jl->ik ijk,ijl->kl ijk,jkl->il "
    "ijk,k->ij ijk,j->ik ijk,i->jk ij,ij-> ij,ij->j bi,ij,bj->b ij,jk,kl->il bij,bjk,blk->bil "
    "bchw,dc->bdhw bhwc,cd->bhwd eij,ej,ei->e"
).split()


def _sides(draw: Draw) -> tuple[int, int, int]:
    """Rows, depth and columns, of which any may be short."""
    rows, depth, columns = (
        draw.choice((1, draw.few(), draw.size(16, 512), draw.size(64, 4096), draw.size(256, 65536)))
        for _ in range(3)
    )
    return rows, max(depth, 2), columns


def matrices(draw: Draw) -> Problem:
    m, k, n = _sides(draw)
    forms = {
        "a@b": (jnp.matmul, (m, k), (k, n)),
        "a@b.T": (lambda a, b: a @ b.T, (m, k), (n, k)),
        "a.T@b": (lambda a, b: a.T @ b, (k, m), (k, n)),
        "tensordot": (lambda a, b: jnp.tensordot(a, b, (0, 1)), (k, m), (n, k)),
    }
    title, (function, *shapes) = draw.entry(forms)
    return Problem(title, function, shapes, draw.float_type(), m * k * n)


def vectors(draw: Draw) -> Problem:
    m, n = draw.size(2, 1 << 17), draw.size(2, 1 << 17)
    forms = {
        "a@v": (jnp.matmul, (m, n), (n,)),
        "v@a": (jnp.matmul, (m,), (m, n)),
        "a.T@v": (lambda a, v: a.T @ v, (m, n), (m,)),
        "a.T@(a@v)": (lambda a, v: a.T @ (a @ v), (m, n), (n,)),
        "(a*a)@v": (lambda a, v: (a * a) @ v, (m, n), (n,)),
        "vdot": (jnp.vdot, (m * n,), (m * n,)),
        "outer": (lambda u, v: u[:, None] @ v[None], (m,), (n,)),
        "kernel_sum": (lambda u, v: jnp.exp(-((u[:, None] - v) ** 2)) @ v, (m,), (n,)),
    }
    title, (function, *shapes) = draw.entry(forms)
    return Problem(title, function, shapes, draw.float_type(), 64 * m * n)


def batches(draw: Draw) -> Problem:
    batch, side = draw.size(4, 1 << 19), draw.choice((draw.few() + 1, draw.size(8, 128)))
    m, k, n = (draw.choice((side, side, draw.few(), draw.size(4, 256))) for _ in range(3))
    forms = {
        "vmap(a@b)": (jax.vmap(jnp.matmul), (batch, m, k), (batch, k, n)),
        "vmap(a@v)": (jax.vmap(jnp.matmul), (batch, m, k), (batch, k)),
        "a@b.mT": (lambda a, b: a @ b.mT, (batch, m, k), (batch, n, k)),
        "a@p@a.mT": (lambda a, p: a @ p @ a.mT, (batch, m, k), (batch, k, k)),
        "shared@b": (jnp.matmul, (m, k), (batch, k, n)),
    }
    title, (function, *shapes) = draw.entry(forms)
    return Problem(title, function, shapes, draw.float_type(), 8 * batch * m * k * n)


def points(draw: Draw) -> Problem:
    n, d, e = draw.size(1024, 1 << 20), draw.few() + 1, draw.choice((draw.few(), draw.size(8, 128)))
    forms = {
        "rotate": (lambda p, r: p @ r.T, (n, d), (d, d)),
        "rotate_columns": (lambda p, r: r @ p, (d, n), (d, d)),
        "affine": (lambda p, r, t: p @ r + t, (n, d), (d, e), (e,)),
        "gram": (lambda p: p.T @ p, (n, e)),
        "covariance": (jnp.cov, (d, n)),
        "nearest": (lambda p, c: ((c * c).sum(1) - 2 * p @ c.T).min(1), (n, d), (e, d)),
        "field": (lambda p, a, b: jnp.tanh(p @ a) @ b, (n, d), (d, e), (e, 1)),
    }
    title, (function, *shapes) = draw.entry(forms)
    return Problem(title, function, shapes, draw.float_type(), 32 * n * d * e)


def einsums(draw: Draw) -> Problem:
    formula = draw.choice(_EINSUMS)
    inputs = formula.partition("->")[0].split(",")
    sizes = {
        label: draw.choice((draw.few() + 1, draw.size(8, 128), draw.size(32, 8192)))
        for label in sorted(set("".join(inputs)))
    }
    shapes = [tuple(map(sizes.get, labels)) for labels in inputs]
    work = 4 * math.prod(sizes.values())
    return Problem(formula, lambda *xs: jnp.einsum(formula, *xs), shapes, draw.float_type(), work)


def neighbours(draw: Draw) -> Problem:
    """Operations before or after a product, which XLA may fuse with it."""
    m, k, n = _sides(draw)
    title, function = draw.entry(_PRODUCERS | _CONSUMERS)
    return Problem(title, function, [(m, k), (k, n)], draw.float_type(), m * k * n)


def casts(draw: Draw) -> Problem:
    m = draw.choice((1, 1, draw.few(), draw.size(16, 1024)))
    k, n = draw.size(16, 4096), draw.size(16, 32768)
    pairs = ["f32,bf16", "f32,bf16", "f32,f16", "f32,int8", "bf16,int8", "bf16,f32", "f64,f32"]
    computed, stored = draw.choice(pairs).split(",")
    to = TYPES[computed]
    forms = {
        "x@w.astype": (lambda x, w: x @ w.astype(to), (k, n)),
        "x@w.T.astype": (lambda x, w: x @ w.T.astype(to), (n, k)),
        "x@w.astype.T": (lambda x, w: x @ w.astype(to).T, (n, k)),
        "x@(w.astype*scale)": (lambda x, w: x @ (w.astype(to) * x[0, :, None]), (k, n)),
        "(x@w.astype).astype": (lambda x, w: (x @ w.astype(to)).astype(jnp.float16), (k, n)),
        "x@w": (jnp.matmul, (k, n)),
    }
    title, (function, shape) = draw.entry(forms)
    return Problem(title, function, [(m, k), shape], [computed, stored], m * k * n)


def wide_sums(draw: Draw) -> Problem:
    m, k, n = _sides(draw)
    batch = draw.choice(((), (), (draw.size(2, 4096),)))
    stored, total = draw.choice((("int8", jnp.int32), ("int8", jnp.int32), ("bf16", jnp.float32)))

    def multiply(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.matmul(a, b, preferred_element_type=total)

    shapes = [(*batch, m, k), (*batch, k, n)]
    return Problem("a@b,wide_sum", multiply, shapes, stored, math.prod((*batch, m, k, n)))


def loops(draw: Draw) -> Problem:
    rows, n, steps = draw.choice((1, draw.few(), draw.size(8, 4096))), draw.size(2, 1024), 10

    def recur(x: jax.Array, w: jax.Array) -> jax.Array:
        return lax.scan(lambda x, _: (jnp.tanh(x @ w.T / n), None), x, length=steps)[0]

    def iterate(v: jax.Array, a: jax.Array) -> jax.Array:
        return lax.fori_loop(0, steps, lambda _, v: a @ v / jnp.linalg.norm(v) / n, v)

    def layers(x: jax.Array, ws: jax.Array) -> jax.Array:
        return lax.scan(lambda x, w: (x + jnp.tanh(x @ w / n), None), x, ws)[0]

    forms = {
        "recurrence": (recur, (rows, n), (n, n)),
        "power_iteration": (iterate, (n,), (n, n)),
        "scanned_layers": (layers, (rows, n), (steps, n, n)),
    }
    title, (function, *shapes) = draw.entry(forms)
    return Problem(title, function, shapes, draw.float_type(), steps * (rows + 8) * n * (n + 32))


# With how often each is drawn.
FAMILIES = {
    matrices: 4,
    vectors: 3,
    batches: 3,
    points: 3,
    einsums: 5,
    neighbours: 4,
    casts: 3,
    wide_sums: 1,
    loops: 1,
}
