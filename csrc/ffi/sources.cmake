# What the handlers of every platform share.
set(FFI_SOURCES
  decode/contraction.cc
  decode/convolution.cc
  decode/matmul.cc
  decode/norm.cc
  decode/problem.cc
  frame.cc)
list(TRANSFORM FFI_SOURCES PREPEND "${CMAKE_CURRENT_LIST_DIR}/")
