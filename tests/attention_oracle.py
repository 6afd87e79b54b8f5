"""Attention and its gradients in float64 NumPy, with the arguments of `api.attention.attend`."""

import numpy as np

from tests.oracle import real


def _summed_to(x, shape):
    return x.sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)


def _product(a, b):
    """A library's product may leave out a factor of 0, and with it a NaN."""
    return (
        a @ b if np.isfinite(a).all() and np.isfinite(b).all() else np.einsum("...ik,...kj", a, b)
    )


def _allowed(queries, keys, mask, window, query_lengths, key_lengths):
    i, j = np.ogrid[:queries, :keys]
    left, right = (np.inf if side is None else side for side in window)
    allowed = (i - left <= j) & (j <= i + right) & (True if mask is None else mask)
    for index, lengths in (i, query_lengths), (j, key_lengths):
        if lengths is not None:
            allowed = allowed & (index < np.asarray(lengths)[..., None, None])
    return allowed


class Attention:
    """The terms of the definition. Its arrays have their length as the last axis but one."""

    @np.errstate(all="ignore")
    def __init__(
        self,
        query,
        key,
        value,
        bias=None,
        *,
        length_axis,
        scale,
        mask=None,
        fill=-np.inf,
        window=(None, None),
        query_lengths=None,
        key_lengths=None,
        keep=None,
        keep_scale=1.0,
        bias_after_mask=False,
    ):
        self._length_axis, self.scale, self.bias = length_axis, scale, bias
        self.q, self.k, self.v = q, k, v = [*map(self.inward, (query, key, value))]
        self.allowed = _allowed(q.shape[-2], k.shape[-2], mask, window, query_lengths, key_lengths)
        self.biased = True if bias_after_mask else self.allowed
        self.keep = 1.0 if keep is None else keep * keep_scale
        scores = np.where(self.allowed, scale * _product(q, k.mT), fill)
        scores = np.where(self.biased, scores + (0 if bias is None else real(bias)), scores)
        weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
        self.weights = weights / weights.sum(-1, keepdims=True)
        self.output = _product(self.weights * self.keep, v)

    def inward(self, x):
        return np.moveaxis(real(x), self._length_axis, -2)

    def outward(self, x):
        return np.moveaxis(x, -2, self._length_axis)

    def as_inputs(self, for_q, for_k, for_v, for_scores):
        """Sums each array over the axes that its input is shared along, and lays it out so."""
        found = for_q, _summed_to(for_k, self.k.shape), _summed_to(for_v, self.v.shape)
        if self.bias is None:
            return tuple(map(self.outward, found))
        for_bias = _summed_to(np.where(self.biased, for_scores, 0), self.bias.shape)
        return *map(self.outward, found), for_bias

    @np.errstate(all="ignore")
    def inner_gradients(self, dy):
        """Those of the weights and of the scores, before any mask."""
        dweights = _product(dy, self.v.mT) * self.keep
        mean = (self.weights * dweights).sum(-1, keepdims=True)
        return dweights, self.weights * (dweights - mean)

    @np.errstate(all="ignore")
    def pullback(self, cotangent):
        dy = self.inward(cotangent)
        _, dscores = self.inner_gradients(dy)
        dproducts = self.scale * np.where(self.allowed, dscores, 0)
        return self.as_inputs(
            _product(dproducts, self.k),
            _product(dproducts.mT, self.q),
            _product((self.weights * self.keep).mT, dy),
            dscores,
        )


def attention(*arrays, **options):
    """The output, and a function from its cotangent to those of the three or four arrays."""
    terms = Attention(*arrays, **options)
    return terms.outward(terms.output), terms.pullback
