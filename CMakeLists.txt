cmake_minimum_required(VERSION 3.20...3.31)
project(jax_xpu_dnn LANGUAGES CXX)

option(JAX_XPU_DNN_DEVELOP "Make warnings errors, and add the tests' stand-in kernels" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Threads REQUIRED)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})

function(ask_python variable code)
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "${code}" OUTPUT_VARIABLE answer
                  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} "${answer}" PARENT_SCOPE)
endfunction()
ask_python(nanobind_ROOT "import nanobind; print(nanobind.cmake_dir())")
ask_python(JAXLIB_DIR "import jaxlib; print(jaxlib.__path__[0])")
find_package(nanobind CONFIG REQUIRED)

set(WARNINGS -Wall -Wextra $<$<BOOL:${JAX_XPU_DNN_DEVELOP}>:-Werror>)

add_library(cpu_backend STATIC
  csrc/cpu/convolution.cc
  csrc/cpu/isa.cc
  csrc/cpu/matmul.cc
  csrc/cpu/matrices.cc
  csrc/cpu/memory.cc
  csrc/cpu/multiplier.cc
  csrc/cpu/output.cc
  csrc/cpu/packing.cc
  csrc/cpu/phase.cc
  csrc/cpu/regions.cc
  csrc/cpu/threads.cc
  csrc/cpu/weight_gradient.cc
  csrc/cpu/window.cc)
target_include_directories(cpu_backend PUBLIC csrc)
target_link_libraries(cpu_backend PUBLIC Threads::Threads)
target_compile_options(cpu_backend PRIVATE ${WARNINGS} -ffp-contract=fast -fno-math-errno -fno-trapping-math)

# Only these files see an instruction set's flags.
function(add_kernels name)
  target_sources(cpu_backend PRIVATE csrc/cpu/kernels/${name}.cc)
  set_source_files_properties(csrc/cpu/kernels/${name}.cc PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(AVX2 -mavx2 -mfma -mf16c -mtune=skylake)
  set(AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
  add_kernels(avx2 ${AVX2})
  add_kernels(avx512 ${AVX512})
  add_kernels(vnni ${AVX512})
  add_kernels(bf16 ${AVX512})
  add_kernels(amx ${AVX512})
endif()
if(JAX_XPU_DNN_DEVELOP)
  target_sources(cpu_backend PRIVATE tests/stand_ins/stand_ins.cc)
  set_source_files_properties(csrc/cpu/isa.cc PROPERTIES COMPILE_DEFINITIONS XDNN_STAND_INS)
endif()

nanobind_add_module(_cpu STABLE_ABI NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS
  csrc/ffi/cpu_handlers.cc
  csrc/ffi/cpu_module.cc
  csrc/ffi/decode.cc)
target_include_directories(_cpu SYSTEM PRIVATE "${JAXLIB_DIR}/include")
target_compile_options(_cpu PRIVATE ${WARNINGS})
target_link_libraries(_cpu PRIVATE cpu_backend)
install(TARGETS _cpu LIBRARY DESTINATION jax_xpu_dnn)
