"""One module for each operation. `core.call.Problem` lists what each must state."""

from jax_xpu_dnn.operations.convolution import Pass

# Of the primitives, and of the FFI targets after their prefix.
NAMES = (*(kind.value for kind in Pass), "matmul")
