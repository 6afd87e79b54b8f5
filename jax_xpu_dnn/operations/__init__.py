"""One module for each operation. `core.problem.Problem` lists what each must state."""

from jax_xpu_dnn.operations.convolution import Pass

# Of the operations that have kernels, and of their FFI targets after the prefix.
NAMES = (
    *(kind.value for kind in Pass),
    "matmul",
    "dequantizing_matmul",
    "quantizing_matmul",
    "column_sums",
    "concatenate",
    "elementwise",
    "max_pool",
    "attention",
    "attention_backward",
    "layer_norm",
    "layer_norm_backward",
    "rms_norm",
    "rms_norm_backward",
    "batch_norm",
    "batch_norm_backward",
    "batch_norm_statistics",
    "normalized_convolution",
    "normalized_convolution_backward_weights",
    "group_norm",
    "group_norm_backward",
    "softmax",
    "softmax_backward",
)
