cmake_minimum_required(VERSION 3.20...3.31)
project(jax_xpu_dnn LANGUAGES CXX)

option(JAX_XPU_DNN_DEVELOP "Make warnings errors, and add the tests' stand-in kernels" OFF)
option(JAX_XPU_DNN_SYCL "Also build the extension for Intel GPUs" OFF)
option(JAX_XPU_DNN_CUDA "Also build the extension for NVIDIA GPUs" OFF)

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
ask_python(JAXLIB_VERSION "import jaxlib.version; print(jaxlib.version.__version__)")
find_package(nanobind CONFIG REQUIRED)

set(WARNINGS -Wall -Wextra $<$<BOOL:${JAX_XPU_DNN_DEVELOP}>:-Werror>)

include(csrc/ffi/sources.cmake)
add_library(ffi STATIC ${FFI_SOURCES})
target_include_directories(ffi PUBLIC csrc)
target_include_directories(ffi SYSTEM PUBLIC "${JAXLIB_DIR}/include")
target_compile_options(ffi PRIVATE ${WARNINGS})

# A module exports its entry point alone, so that none of its code, nanobind's or CUDA's included,
# can be taken for another library's copy.
function(add_extension name)
  nanobind_add_module(${name} STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${ARGN})
  target_compile_options(${name} PRIVATE ${WARNINGS})
  target_compile_definitions(${name} PRIVATE XDNN_JAXLIB_VERSION="${JAXLIB_VERSION}")
  target_link_libraries(${name} PRIVATE ffi)
  file(CONFIGURE OUTPUT ${name}.map CONTENT "{ global: PyInit_${name}; local: *; };")
  target_link_options(${name} PRIVATE LINKER:--version-script=${CMAKE_CURRENT_BINARY_DIR}/${name}.map)
endfunction()

add_subdirectory(csrc/cpu)
add_extension(_cpu NOSTRIP
  csrc/ffi/platforms/cpu_handlers.cc
  csrc/ffi/platforms/cpu_module.cc)
target_link_libraries(_cpu PRIVATE cpu_backend)
install(TARGETS _cpu LIBRARY DESTINATION jax_xpu_dnn)

if(JAX_XPU_DNN_SYCL)
  add_subdirectory(csrc/sycl)
endif()
if(JAX_XPU_DNN_CUDA)
  add_subdirectory(csrc/cuda)
endif()
