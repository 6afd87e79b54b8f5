add_library(cpu_backend STATIC
  attention/attention.cc
  attention/backward.cc
  attention/forward.cc
  attention/gradient_tiles.cc
  attention/plan.cc
  attention/products.cc
  attention/scores.cc
  attention/sparsity.cc
  column_sums.cc
  concatenation.cc
  max_pool.cc
  convolution/chain.cc
  convolution/convolution.cc
  convolution/filters.cc
  convolution/phase.cc
  convolution/pointwise.cc
  convolution/regions.cc
  convolution/sliding/lines.cc
  convolution/sliding/operations.cc
  convolution/weight_gradient.cc
  convolution/window.cc
  convolution/winograd/convolution.cc
  convolution/winograd/costs.cc
  convolution/winograd/patches.cc
  convolution/winograd/tiling.cc
  convolution/winograd/weight_gradient.cc
  elementwise.cc
  gemm/bias_gradient.cc
  gemm/kernel_choice.cc
  gemm/multiplier.cc
  gemm/output.cc
  gemm/packed_weights.cc
  gemm/packing.cc
  gemm/whole_chains.cc
  isa/isa.cc
  isa/table.cc
  matmul/in_place.cc
  matmul/matmul.cc
  matmul/matmul_plan.cc
  matmul/matrices.cc
  norm/channel_norm.cc
  norm/norm.cc
  norm/softmax.cc
  quantized/dequantizer.cc
  quantized/dequantizing_matmul.cc
  quantized/quantizing_matmul.cc
  runtime/lookahead.cc
  runtime/memory.cc
  runtime/threads.cc)
target_include_directories(cpu_backend PUBLIC .. PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(cpu_backend PUBLIC Threads::Threads)
# Every height of a tile must fuse the same multiply-adds, or the bits depend on the thread count.
# With `fast`, Clang leaves that to its optimizer; GCC before 14 fuses nothing with `on`.
set(CPU_OPTIONS ${WARNINGS}
  -ffp-contract=$<IF:$<CXX_COMPILER_ID:GNU>,fast,on> -fno-math-errno -fno-trapping-math)
target_compile_options(cpu_backend PRIVATE ${CPU_OPTIONS})

# Compiles the kernels of one row of isa/table.cc. No other file sees an instruction set's flags.
function(add_isa name)
  cmake_parse_arguments(PARSE_ARGV 1 ISA "" "" "SOURCES;FLAGS")
  add_library(isa_${name} OBJECT ${ISA_SOURCES})
  target_include_directories(isa_${name} PRIVATE ..)
  target_compile_definitions(isa_${name} PRIVATE XDNN_ISA=${name})
  target_compile_options(isa_${name} PRIVATE ${CPU_OPTIONS} ${ISA_FLAGS})
  target_sources(cpu_backend PRIVATE $<TARGET_OBJECTS:isa_${name}>)
  set(BUILT_ISAS "${BUILT_ISAS} X(${name})" PARENT_SCOPE)
endfunction()

# What each width of vectors compiles.
set(VECTOR_KERNELS kernels/vector_kernels.cc kernels/grouped_kernels.cc kernels/winograd_transforms.cc
  kernels/attention/attention_kernels.cc kernels/column_sums.cc kernels/max_pool.cc
  kernels/depthwise_kernels.cc kernels/quantized/quantized_kernels.cc
  kernels/rows/channel_norm.cc kernels/rows/norm.cc kernels/rows/softmax.cc)

add_isa(portable SOURCES ${VECTOR_KERNELS})
# tests/native leaves out what a slow, instrumented build would never run.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT WITHOUT_AVX2)
  set(AVX2 -mavx2 -mfma -mf16c -mtune=skylake)
  add_isa(avx2 SOURCES ${VECTOR_KERNELS} FLAGS ${AVX2})
endif()
if(AVX2 AND NOT WITHOUT_AVX512)
  set(AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
  add_isa(avx512 SOURCES ${VECTOR_KERNELS} FLAGS ${AVX512})
  add_isa(avx512_vnni SOURCES isa/x86/avx512_vnni.cc isa/x86/avx512_vnni_groups.cc FLAGS ${AVX512})
  add_isa(avx512_bf16 SOURCES isa/x86/avx512_bf16.cc FLAGS ${AVX512})
  add_isa(amx SOURCES isa/x86/amx.cc FLAGS ${AVX512})
endif()
if(JAX_XPU_DNN_DEVELOP)
  target_sources(cpu_backend PRIVATE ../../tests/stand_ins/stand_ins.cc)
  string(APPEND BUILT_ISAS " X(emulated_avx512_vnni) X(emulated_avx512_bf16) X(emulated_amx)")
  set_property(SOURCE isa/table.cc APPEND PROPERTY COMPILE_DEFINITIONS XDNN_STAND_INS)
endif()
file(CONFIGURE OUTPUT built_isas.h CONTENT "#define XDNN_BUILT_ISAS(X)${BUILT_ISAS}\n")
