# The kernels that compile both as SYCL and as CUDA.
set(GPU_SOURCES device/epilogue.cc device/upload.cc general/column_steps.cc general/plan.cc general/products.cc
                general/reach.cc general/register_tiles.cc general/strips.cc general/tile_loop.cc
                operations.cc)
list(TRANSFORM GPU_SOURCES PREPEND "${CMAKE_CURRENT_LIST_DIR}/")

# Those of layers.h.
set(GPU_LAYER_SOURCES attention/backward.cc attention/forward.cc norm/channel_norm.cc norm/norm.cc
                      norm/softmax.cc quantized/dequantizing_matmul.cc)
list(TRANSFORM GPU_LAYER_SOURCES PREPEND "${CMAKE_CURRENT_LIST_DIR}/")
