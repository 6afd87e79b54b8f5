include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  unset(CMAKE_CUDA_COMPILER CACHE)
  message(FATAL_ERROR "JAX_XPU_DNN_CUDA=ON needs nvcc, from the CUDA toolkit 12 or later, and none "
                      "was found. Put it on the PATH, or set CUDACXX to its path.")
endif()
include(architectures.cmake)
enable_language(CUDA)
set(CMAKE_CUDA_STANDARD 20)
# CMake 3.25.1, as in Debian 12, does not know this flag.
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

include(../gpu/sources.cmake)
list(APPEND GPU_SOURCES ${GPU_LAYER_SOURCES})
set_source_files_properties(${GPU_SOURCES} PROPERTIES LANGUAGE CUDA)
add_library(cuda_backend STATIC ${GPU_SOURCES}
  depthwise/depthwise.cu
  depthwise/depthwise_gradient.cu
  loading.cu
  narrow/folding.cu
  narrow/narrow.cu
  narrow/narrow_gradient.cu
  narrow/supergroups.cu
  norm/channel_norm.cu
  norm/row_norm.cu
  norm/slabs.cu
  operations.cu
  shared/output.cu
  shared/partial_sums.cu
  shared/tiling.cu
  sliding/channels.cu
  sliding/channels_gradient.cu
  sliding/groups.cu
  sliding/groups_gradient.cu
  tiles/tensor_core_tiles.cu
  toeplitz/planes.cu
  toeplitz/toeplitz.cu
  toeplitz/toeplitz_gradient.cu)
# The activations that these have inline divide within 2 ulp, and so need no subroutine.
set_source_files_properties(depthwise/depthwise.cu narrow/narrow.cu sliding/channels.cu
                            sliding/groups.cu toeplitz/toeplitz.cu
                            PROPERTIES COMPILE_OPTIONS -prec-div=false)
# The norms divide once for each row or channel, where 2 ulp are enough too.
set_source_files_properties(norm/channel_norm.cu norm/row_norm.cu
                            PROPERTIES COMPILE_OPTIONS -prec-div=false)
target_include_directories(cuda_backend PUBLIC ..)
target_link_options(cuda_backend INTERFACE LINKER:--wrap=__cudaRegisterFunction)  # See loading.cu.
# Plans are aggregates that are filled in step by step, and the host compiler has no `unroll`.
target_compile_options(cuda_backend PRIVATE --expt-relaxed-constexpr -Xfatbin=-compress-all
  -Xcompiler=-Wall,-Wextra,-Wno-missing-field-initializers,-Wno-unknown-pragmas
  $<$<BOOL:${JAX_XPU_DNN_DEVELOP}>:-Werror=all-warnings>)

add_extension(_cuda ../ffi/platforms/cuda_module.cc)
target_link_libraries(_cuda PRIVATE cuda_backend)
install(TARGETS _cuda LIBRARY DESTINATION jax_xpu_dnn COMPONENT cuda)
