"""One module for each operation. `core.problem.Problem` lists what each must state."""

from jax_xpu_dnn.operations.convolution import Pass

# Of the operations that have kernels, and of their FFI targets after the prefix.
NAMES = (
    *(kind.value for kind in Pass),
    "matmul",
    "elementwise",
    "layer_norm",
    "layer_norm_backward",
    "rms_norm",
    "rms_norm_backward",
)
