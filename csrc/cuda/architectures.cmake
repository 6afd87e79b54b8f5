# Chooses the GPUs to compile for, unless CMAKE_CUDA_ARCHITECTURES or CUDAARCHS names them.
if(DEFINED CMAKE_CUDA_ARCHITECTURES OR DEFINED ENV{CUDAARCHS})
  return()
endif()

if(JAX_XPU_DNN_DEVELOP)
  # Each kind takes minutes. So only this machine's cards, or else the oldest, whose code has the
  # fewest instructions to choose from.
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE cards ERROR_QUIET)
  string(REPLACE "." "" cards "${cards}")
  string(REGEX MATCHALL "[89][0-9]\n|1[0-9][0-9]\n" architectures "${cards}")
  list(TRANSFORM architectures REPLACE "\n" "-real")
  list(REMOVE_DUPLICATES architectures)
  if(NOT architectures)
    set(architectures 80-real)
  endif()
else()
  # Machine code also serves the later cards of its major version, and the driver compiles the PTX
  # of 9.0 for any others. Toolkits before 12.8 do not know Blackwell.
  set(architectures 80-real 90)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known ERROR_QUIET)
  foreach(blackwell 100 120)
    if(known MATCHES "sm_${blackwell}")
      list(APPEND architectures ${blackwell}-real)
    endif()
  endforeach()
endif()
set(CMAKE_CUDA_ARCHITECTURES ${architectures} CACHE STRING "The GPUs to compile for")
