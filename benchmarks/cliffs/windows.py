"""Families of filters, layers and pools. Each function draws one problem."""

from __future__ import annotations

import functools
import math

import jax
import jax.numpy as jnp
import jax.scipy.signal
from jax import lax

from benchmarks.cliffs.drawing import Draw, Problem


def signals(draw: Draw) -> Problem:
    n, taps = draw.size(256, 1 << 20), draw.choice((draw.few() + 1, draw.size(8, 2048)))
    batch, mode = draw.size(2, 512), draw.choice(("full", "same", "valid"))
    convolve = functools.partial(jnp.convolve, mode=mode)
    forms = {
        "convolve": (convolve, (n,), (taps,)),
        "correlate": (functools.partial(jnp.correlate, mode=mode), (n,), (taps,)),
        "vmap(convolve)": (jax.vmap(convolve, (0, None)), (batch, n // batch + taps), (taps,)),
        "filter_bank": (jax.vmap(convolve, (None, 0)), (n // batch + taps,), (batch, taps)),
        "convolve_pairs": (jax.vmap(convolve), (batch, n // batch + taps), (batch, taps)),
    }
    title, (function, *shapes) = draw.entry(forms)
    work = 128 * (n + batch * taps) * taps
    return Problem(f"{title},{mode}", function, shapes, draw.float_type(), work)


def images(draw: Draw) -> Problem:
    """Filters of one channel."""
    h, w = draw.size(32, 1024), draw.size(32, 1024)
    k, side, mode = draw.choice((2, 3, 3, 5, 7, 11, 21)), draw.size(8, 64), "same"
    convolve = functools.partial(jax.scipy.signal.convolve2d, mode=mode)

    def separable(x: jax.Array, taps: jax.Array) -> jax.Array:
        return convolve(convolve(x, taps[None]), taps[:, None])

    def diffuse(x: jax.Array, stencil: jax.Array) -> jax.Array:
        return lax.fori_loop(0, 4, lambda _, x: x + convolve(x, stencil) / 100, x)

    forms = {
        "convolve2d": (convolve, (h, w), (k, k)),
        "correlate2d,full": (jax.scipy.signal.correlate2d, (h, w), (k, k)),
        "separable": (separable, (h, w), (k,)),
        "diffuse": (diffuse, (h, w), (3, 3)),
        "each_colour": (jax.vmap(convolve, (2, None), 2), (h, w, 3), (k, k)),
        "convolve3d": (
            functools.partial(jax.scipy.signal.convolve, mode=mode, method="direct"),
            (side,) * 3,
            (3,) * 3,
        ),
    }
    title, (function, *shapes) = draw.entry(forms)
    return Problem(title, function, shapes, draw.float_type(), 128 * h * w * k * k)


def resizes(draw: Draw) -> Problem:
    batch = draw.choice(((), (), (draw.few(),)))
    channels = draw.choice(((), (1,), (3,), (3,), (4,), (draw.size(8, 128),)))
    h, w, factor = draw.size(16, 1024), draw.size(16, 1024), draw.choice((0.25, 0.5, 0.7, 1.5, 2))
    method = draw.choice(("linear", "cubic", "lanczos3"))
    shape = (*batch, round(h * factor), round(w * factor), *channels)
    resize = functools.partial(jax.image.resize, shape=shape, method=method)
    work = math.prod(shape) * round(max(h, w) / min(factor, 1))
    title = f"resize,{method},{factor}"
    return Problem(title, resize, [(*batch, h, w, *channels)], draw.float_type(), work)


def layers(draw: Draw) -> Problem:
    rank, first = draw.choice((1, 2, 2, 2, 3)), draw.random() < 0.4
    batch, side = draw.choice((1, draw.size(1, 64))), draw.size(4, (16384, 256, 32)[rank - 1])
    c, o = (draw.choice((draw.few(), draw.few(), draw.size(8, 256))) for _ in range(2))
    k, stride = draw.choice((1, 2, 3, 3, 3, 5, 7)), draw.choice((1, 1, 1, 2, 4))
    kind = draw.choice(("dense", "dense", "dense", "dilated", "transposed", "depthwise", "grouped"))
    groups = {"depthwise": c, "grouped": draw.choice((2, 4))}.get(kind, 1)
    c, o = (1, draw.choice((c, c, 2 * c))) if kind == "depthwise" else (c, o * groups)
    space = "DHW"[-rank:]
    layout = (f"NC{space}", f"OI{space}") if first else (f"N{space}C", f"{space}IO")
    options = {"padding": draw.choice(("SAME", "VALID")) if side > 2 * k else "SAME"}
    options["dimension_numbers"] = (*layout, layout[0])
    tails = {"": lambda y: y, ",relu": lambda y: jax.nn.relu(y + 1), ",mean": lambda y: y.mean(1)}
    ending, tail = draw.entry(tails)
    dtype = draw.choice((draw.float_type(),) * 15 + ("int8",))
    options["preferred_element_type"] = jnp.int32 if dtype == "int8" else None

    def layer(x: jax.Array, w: jax.Array) -> jax.Array:
        strides, dilation = (stride,) * rank, (2 if kind == "dilated" else 1,) * rank
        if kind == "transposed":
            return tail(lax.conv_transpose(x, w, strides, **options))
        geometry = {"rhs_dilation": dilation, "feature_group_count": groups}
        return tail(lax.conv_general_dilated(x, w, strides, **geometry, **options))

    size, kernel = (side,) * rank, (k,) * rank
    shapes = [(batch, *size, c * groups), (*kernel, c, o)]
    if first:
        shapes = [(batch, c * groups, *size), (o, c, *kernel)]
    # What XLA spends, which writes out holes and the zeros between groups.
    work = batch * (side * k * (stride if kind == "transposed" else 1)) ** rank
    work *= (c * groups + 4) * (o + 4) * (4 if dtype in ("f32", "bf16") else 16)
    title = f"{kind},{layout[0]},stride={stride},{options['padding']}{ending}"
    return Problem(title, layer, shapes, dtype, work)


def pools(draw: Draw) -> Problem:
    rank, k = draw.choice((1, 2, 2, 2, 3)), draw.choice((2, 2, 3, 3, 4, 5, 7, 9, 16))
    side = draw.choice((k, *[max(k, draw.size(8, (16384, 512, 48)[rank - 1]))] * 4))
    stride, padding = draw.choice((1, 2, k, k)), draw.choice(("SAME", "VALID", "VALID"))
    batch, channels = draw.size(1, 64), draw.choice((1, draw.few(), draw.size(16, 1024)))
    before, after = draw.choice(
        (((batch,), (channels,)),) * 2 + (((batch, channels), ()), ((), ()))
    )
    name, (start, select) = draw.entry({"max": (-jnp.inf, lax.max), "min": (jnp.inf, lax.min)})

    def pool(x: jax.Array) -> jax.Array:
        window, strides = (
            (1,) * len(before) + (n,) * rank + (1,) * len(after) for n in (k, stride)
        )
        return lax.reduce_window(x, start, select, window, strides, padding)

    shape = (*before, *(side,) * rank, *after)
    title = f"{name}_pool,{'x'.join([str(k)] * rank)},after_{len(before)},stride={stride},{padding}"
    work = round(512 * math.prod(shape) * max(k / stride, 1) ** rank)
    return Problem(title, pool, [shape], draw.float_type(), work)


# With how often each is drawn.
FAMILIES = {signals: 2, images: 2, resizes: 1, layers: 6, pools: 4}
