# What the handlers of every platform share.
set(FFI_SOURCES
  decode/attention.cc
  decode/channel_norm.cc
  decode/contraction.cc
  decode/convolution.cc
  decode/convolution_chain.cc
  decode/cpu_contraction.cc
  decode/matmul.cc
  decode/norm.cc
  decode/normalized_input.cc
  decode/problem.cc
  decode/quantized_matmul.cc
  frame.cc)
list(TRANSFORM FFI_SOURCES PREPEND "${CMAKE_CURRENT_LIST_DIR}/")
