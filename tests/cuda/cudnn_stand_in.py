"""cuDNN's attention in plain JAX, with its limits and its gaps, for machines without a GPU.

It takes nothing that cuDNN refuses. Where cuDNN promises nothing, it gives NaN. It skips whatever
its own masks hide, so that a NaN there does not show.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np

from jax_xpu_dnn import compat
from jax_xpu_dnn.backends import cuda, selection
from jax_xpu_dnn.transform.calling import placement


def _inward(fused, x):
    """[batch, the query's heads, length, depth] in f32."""
    x = x if fused.heads_first else x.swapaxes(1, 2)
    heads = fused.query.shape[2 - fused.heads_first]
    return jnp.repeat(x.astype(np.float32), heads // x.shape[1], 1)


def _outward(fused, x, like):
    x = x.reshape(x.shape[0], like.shape[2 - fused.heads_first], -1, *x.shape[2:]).sum(2)
    return (x if fused.heads_first else x.swapaxes(1, 2)).astype(like.dtype)


def _scores(fused):
    """And the keys that are read at all."""
    q, k, v = (_inward(fused, x) for x in fused[:3])
    assert q.shape[-1] == v.shape[-1] and q.shape[-1] % 8 == 0 and fused.scale > 0
    i, j = np.ogrid[: q.shape[2], : k.shape[2]]
    scores, allowed = q @ k.mT * fused.scale, (j <= i) | (not fused.is_causal)
    if fused.table is not None:
        assert fused.table.dtype == fused.query.dtype and not (i.size % 2 or j.size % 2)
        scores += fused.table
    if fused.window:
        assert fused.is_causal and fused.table is fused.key_lengths is None and i.size <= j.size
        allowed &= i - j < fused.window
    if fused.key_lengths is not None:
        assert fused.key_lengths.shape == q.shape[:1]
        allowed &= j < fused.key_lengths[:, None, None, None]
    return jnp.where(allowed, scores, -np.inf), allowed[..., -1:, :].mT


def _forward(fused):
    scores, is_read = _scores(fused)
    value = _inward(fused, fused.value)
    value = jnp.where(is_read | jnp.isfinite(value), value, 0)
    weights = jnp.exp(scores - (largest := scores.max(-1, keepdims=True)))
    total = weights.sum(-1, keepdims=True)
    return _outward(fused, weights @ value / total, fused.query), (largest + jnp.log(total))[..., 0]


def _backward(fused, result, log_sums, cotangent, *, of_table):
    q, k, v, y, dy = (_inward(fused, x) for x in (*fused[:3], result, cotangent))
    weights = jnp.exp(_scores(fused)[0] - log_sums[..., None])
    dscores = weights * (dy @ v.mT - (dy * y).sum(-1, keepdims=True))
    found = [dscores @ k * fused.scale, dscores.mT @ q * fused.scale, weights.mT @ dy]
    if fused.key_lengths is not None:
        is_written = np.arange(k.shape[2])[:, None] < fused.key_lengths[:, None, None, None]
        found[1:] = (jnp.where(is_written, x, np.nan) for x in found[1:])
    found = [_outward(fused, x, like) for x, like in zip(found, fused[:3], strict=True)]
    return found + [dscores.astype(fused.query.dtype)] * of_table


def pretend_card(patch):
    """The passes expect an H100, and programs may be lowered for one."""
    patch.setattr(compat, "cuda_card", lambda: compat.Card((9, 0), 91200))
    patch.setattr(placement, "platform", lambda *_: "cuda")
    patch.setattr(cuda, "warn_if_unusable", lambda: None)


def install(patch):
    """All but our own kernels also runs in the form that it would have on that card."""
    select = selection.select

    def as_on_cuda(call, operands, target):
        choice = select(call, operands, dataclasses.replace(target, platform="cuda"))
        return choice if choice.kernels is None else select(call, operands, target)

    assert compat.has_fused_attention()
    pretend_card(patch)
    patch.setattr(selection, "select", as_on_cuda)
    patch.setattr(compat.FusedAttention, "forward", _forward)
    patch.setattr(compat.FusedAttention, "backward", _backward)
