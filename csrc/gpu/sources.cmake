# The kernels that compile both as SYCL and as CUDA.
set(GPU_SOURCES device/epilogue.cc device/upload.cc general/products.cc general/strips.cc
                general/tile_loop.cc operations.cc)
list(TRANSFORM GPU_SOURCES PREPEND "${CMAKE_CURRENT_LIST_DIR}/")
