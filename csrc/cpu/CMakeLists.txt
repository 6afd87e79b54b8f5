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
target_compile_options(cpu_backend PRIVATE ${WARNINGS} -ffp-contract=fast -fno-math-errno -fno-trapping-math)

# Only these files see an instruction set's flags.
function(add_kernels name)
  target_sources(cpu_backend PRIVATE kernels/${name}.cc)
  set_source_files_properties(kernels/${name}.cc PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

add_kernels(portable)
add_kernels(portable_grouped)
add_kernels(portable_winograd)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(AVX2 -mavx2 -mfma -mf16c -mtune=skylake)
  set(AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
  add_kernels(avx2 ${AVX2})
  add_kernels(avx2_grouped ${AVX2})
  add_kernels(avx2_winograd ${AVX2})
  add_kernels(avx512 ${AVX512})
  add_kernels(avx512_grouped ${AVX512})
  add_kernels(avx512_winograd ${AVX512})
  add_kernels(vnni ${AVX512})
  add_kernels(bf16 ${AVX512})
  add_kernels(amx ${AVX512})
endif()
if(JAX_XPU_DNN_DEVELOP)
  target_sources(cpu_backend PRIVATE ${PROJECT_SOURCE_DIR}/tests/stand_ins/stand_ins.cc)
  set_source_files_properties(isa.cc PROPERTIES COMPILE_DEFINITIONS XDNN_STAND_INS)
endif()
