add_library(cpu_backend STATIC
  convolution.cc
  filters.cc
  isa.cc
  matmul.cc
  matrices.cc
  memory.cc
  multiplier.cc
  output.cc
  packing.cc
  phase.cc
  regions.cc
  scaling.cc
  threads.cc
  weight_gradient.cc
  window.cc
  winograd/convolution.cc
  winograd/costs.cc
  winograd/patches.cc
  winograd/tiling.cc
  winograd/weight_gradient.cc)
target_include_directories(cpu_backend PUBLIC ..)
target_link_libraries(cpu_backend PUBLIC Threads::Threads)
# Every height of a tile must fuse the same multiply-adds, or the bits depend on the thread count.
# With `fast`, Clang leaves that to its optimizer; GCC before 14 fuses nothing with `on`.
target_compile_options(cpu_backend PRIVATE ${WARNINGS}
  -ffp-contract=$<IF:$<CXX_COMPILER_ID:GNU>,fast,on> -fno-math-errno -fno-trapping-math)

# Only these files see an instruction set's flags.
function(add_kernels name)
  target_sources(cpu_backend PRIVATE kernels/${name}.cc)
  set_source_files_properties(kernels/${name}.cc PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

add_kernels(portable)
add_kernels(portable_grouped)
add_kernels(portable_winograd)
# tests/native leaves out what a slow, instrumented build would never run.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT WITHOUT_AVX2)
  set(AVX2 -mavx2 -mfma -mf16c -mtune=skylake)
  set_property(SOURCE isa.cc APPEND PROPERTY COMPILE_DEFINITIONS XDNN_AVX2)
  add_kernels(avx2 ${AVX2})
  add_kernels(avx2_grouped ${AVX2})
  add_kernels(avx2_winograd ${AVX2})
endif()
if(AVX2 AND NOT WITHOUT_AVX512)
  set(AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
  set_property(SOURCE isa.cc APPEND PROPERTY COMPILE_DEFINITIONS XDNN_AVX512)
  add_kernels(avx512 ${AVX512})
  add_kernels(avx512_grouped ${AVX512})
  add_kernels(avx512_winograd ${AVX512})
  add_kernels(vnni ${AVX512})
  add_kernels(bf16 ${AVX512})
  add_kernels(amx ${AVX512})
endif()
if(JAX_XPU_DNN_DEVELOP)
  target_sources(cpu_backend PRIVATE ../../tests/stand_ins/stand_ins.cc)
  set_property(SOURCE isa.cc APPEND PROPERTY COMPILE_DEFINITIONS XDNN_STAND_INS)
endif()
