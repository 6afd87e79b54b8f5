"""Attention and softmax, in many spellings."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.fuzz.whole.scope import block


def _softmax(scope, x, axis=-1):
    if scope.chance(0.7):
        return jax.nn.softmax(x, axis)
    scope.note("by hand")
    e = jnp.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def _with_rounded_totals(scope, weights, scores):
    """In the definition, rounds a softmax's sums over a row, forward and backward.

    Otherwise a row's gradients add up to exactly zero under any noise, and the queries' gradient
    seems exact where all keys are alike.
    """
    if scope.noise is None:
        return weights
    # It is 1, and has the derivative of the logarithm of the softmax's denominator.
    change = lax.stop_gradient(weights) * (scores - lax.stop_gradient(scores))
    total = 1 + change.sum(-1, keepdims=True)
    return weights * scope.child("totals").approximate(total) / total


@block(2)
def softmax(scope, x):
    axis = scope.rng.choice([x.ndim - 1, scope.rng.randrange(1, x.ndim)])
    form = scope.rng.choice(["plain", "scaled", "where", "log"])
    scope.note(form, axis=axis)
    if form == "where":
        y = jax.nn.softmax(x, axis, where=scope.mask(x.shape[1:]))
    elif form == "log":
        y = jax.nn.log_softmax(x, axis)
    else:
        y = _softmax(scope, scope.rounded(x * -0.75) if form == "scaled" else x, axis)
    return scope.approximate(y)


def _some_axes(scope, shape):
    """The shape of an array that broadcasts to this one."""
    return tuple(size if scope.chance(0.6) else 1 for size in shape)


def _mask(scope, shape):
    """For scores of [batch, heads, queries, keys]. A row may have every key masked."""
    rows, columns = jnp.arange(shape[2])[:, None], jnp.arange(shape[3])
    shift = scope.rng.randint(-1, 2)
    lengths = scope.mask((shape[0], 1, 1, shape[3])).sum(-1, keepdims=True)
    masks = {
        "causal": jnp.tri(*shape[2:], shift, dtype=bool),
        "window": abs(rows - columns) <= shift + 1,
        "key lengths": columns < lengths,
        "query lengths": rows <= lengths,
        "given": scope.mask(_some_axes(scope, shape)),
    }
    first, second = scope.rng.choices(list(masks), k=2)
    is_union = scope.chance(0.1)
    scope.note(f"{first} {'or' if is_union else 'and'} {second}", shift=shift)
    return masks[first] | masks[second] if is_union else masks[first] & masks[second]


def _scores(scope, scores):
    for step in scope.rng.sample(["bias", "mask", "mask", "scale", "cap"], scope.rng.randint(0, 3)):
        scope.note(step)
        if step == "bias":
            bias = scope.offsets(_some_axes(scope, scores.shape))
            scores = scope.rounded(scores + scope.broadcast(bias, scores))
        elif step == "mask":
            # A later step would round the minimum, or a large fill, where float64 does not.
            scores = jnp.where(_mask(scope, scores.shape), scores, scope.rng.choice([-4.0, -32.0]))
        elif step == "scale":
            scores = scores * 0.5
        elif scope.chance(0.3):
            scores = scope.approximate(4 * jnp.tanh(scores / 4))
    return scores


def _weights(scope, scores):
    form = scope.rng.choice(["plain", "plain", "minimum", "hidden", "where", "zeroed"])
    scope.note(softmax=form)
    mask = None if form == "plain" else _mask(scope, scores.shape)
    if form == "where":
        weights = jax.nn.softmax(scores, where=mask)
    elif form == "zeroed":
        weights = jnp.where(mask, _softmax(scope, jnp.where(mask, scores, -np.inf)), 0)
    elif form == "hidden":
        weights = _softmax(scope, jnp.where(mask, -1e9, scores))
    elif form == "minimum":
        weights = _softmax(scope, jnp.where(mask, scores, float(jnp.finfo(scope.dtype).min)))
    else:
        weights = _softmax(scope, scores)
    weights = scope.approximate(_with_rounded_totals(scope, weights, scores))
    if scope.chance(0.08):
        scope.outputs.append(weights)
    if scope.chance(0.7):
        return weights
    scope.note("dropout")
    keep = scope.mask(_some_axes(scope, weights.shape))
    if scope.chance(0.5):
        return jnp.where(keep, weights / 0.5, 0)
    return weights * (keep.astype(weights.dtype) / 0.5)


def _by_hand(scope, q, k, v):
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], 2) for x in (k, v))
    root = math.sqrt(q.shape[-1])
    if scope.chance(0.5):
        scores = scope.summed(jnp.einsum("bqhd,bkhd->bhqk", q, k) / root)
        return jnp.einsum("bhqk,bkhd->bqhd", _weights(scope, _scores(scope, scores)), v)
    scope.note("heads first")
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    scores = scope.summed(scope.rounded(q / root) @ k.mT)
    return (_weights(scope, _scores(scope, scores)) @ v).swapaxes(1, 2)


def _by_jax(scope, q, k, v):
    shape = len(q), q.shape[2], q.shape[1], k.shape[1]
    lengths = scope.mask((len(q), k.shape[1])).sum(-1, dtype=np.int32)
    options = {
        "bias": scope.offsets(_some_axes(scope, shape)),
        "mask": scope.mask(_some_axes(scope, shape)),
        "is_causal": True,
        "query_seq_lengths": lengths,
        "key_value_seq_lengths": lengths,
        "local_window_size": (scope.rng.randint(0, 3), scope.rng.randint(0, 3)),
    }
    chosen = scope.rng.sample(list(options), scope.rng.randint(0, 3))
    scope.note("jax.nn", *chosen)
    y = jax.nn.dot_product_attention(q, k, v, **{name: options[name] for name in chosen})
    if "bias" in chosen:
        # The weights are hidden, so even ones stand for them. A row's output scales as they do.
        bias = jnp.broadcast_to(options["bias"], shape)
        rows = _with_rounded_totals(scope, jnp.ones(shape) / shape[3], bias).sum(-1, keepdims=True)
        y = y if scope.noise is None else y * rows.swapaxes(1, 2)
    return scope.approximate(y)


def _has_few_tokens(scope, x):
    return x.ndim >= 3 and x.size // (len(x) * scope.channels(x)) <= 150


@block(7, applies=_has_few_tokens)
def attention(scope, x):
    rng, channels = scope.rng, scope.channels(x)
    last = jnp.moveaxis(x, scope.channel_axis(x), -1)
    tokens = last.reshape(len(x), -1, channels)
    others = rng.choice([tokens, tokens, tokens[:, ::2]])
    key_heads, groups, width = rng.choice([1, 2, 3]), rng.choice([1, 1, 2]), rng.choice([2, 4, 8])
    scope.note(key_heads=key_heads, groups=groups, width=width, keys=others.shape[1])

    def projected(tokens, heads):
        w = scope.weights((channels, heads, width), channels)
        return scope.summed(jnp.einsum("btc,chd->bthd", tokens, w))

    q, k = projected(tokens, key_heads * groups), projected(others, key_heads)
    v = k if scope.chance(0.1) else projected(others, key_heads)
    mixed = (_by_jax if scope.chance(0.3) else _by_hand)(scope, q, k, v)
    w = scope.weights((*q.shape[2:], channels), q.shape[2] * width)
    y = scope.summed(jnp.einsum("bqhd,hdc->bqc", scope.summed(mixed), w))
    return jnp.moveaxis(y.reshape(last.shape), -1, scope.channel_axis(x))
