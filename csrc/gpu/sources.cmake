# The kernels that compile both as SYCL and as CUDA.
set(GPU_SOURCES epilogue.cc operations.cc products.cc strips.cc tiles.cc upload.cc)
list(TRANSFORM GPU_SOURCES PREPEND "${CMAKE_CURRENT_LIST_DIR}/")
