"""Attention on cuDNN's fused kernels, which JAX ships with its CUDA plugin.

To `select` this is one more form in lax, chosen when a call is lowered. So `vmap`, sharding and
derivatives of any order are those of our primitives, and never meet cuDNN's limits.

`limits` says which calls it takes. `masks` and `biases` keep the meaning of each kind of mask,
`folding` brings the arrays into cuDNN's four axes, and `passes` joins them.
"""

from jax_xpu_dnn.backends.cudnn.limits import obstacle, serves
from jax_xpu_dnn.backends.cudnn.passes import evaluate

__all__ = ["evaluate", "obstacle", "serves"]
