// What the Python modules of every platform share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "ffi/decode.h"
#include "ffi/handlers.h"

namespace xdnn {

namespace nb = nanobind;

using List = std::vector<std::int64_t>;
// The NumPy type name and the shape of each array.
using Types = std::vector<std::pair<std::string, List>>;

// In the order of DType.
inline constexpr std::string_view kTypeNames[] = {
    "float32", "float64", "bfloat16", "float16", "int8", "uint8", "int16", "int32", "uint32"};

inline std::vector<Array> arrays(const Types& types) {
  std::vector<Array> list;
  for (const auto& [name, shape] : types)
    list.push_back({nullptr, DType(std::ranges::find(kTypeNames, name) - kTypeNames), shape});
  return list;
}

// From the types of lhs, rhs and the result, and then of the zero points if there are any.
inline Call call_without_data(const Types& types) {
  std::vector<Array> operands = arrays(types);
  const Array result = operands.at(2);
  operands.erase(operands.begin() + 2);
  return {operands, {result}, "", {}, operands.size() > 2, false};
}

// Defines convolution_kernel and matmul_kernel, which say what would run a problem of given types
// and shapes. `name` takes a Convolution and a Matmul, both without data or steps.
template <class Name>
void define_kernel_names(nb::module_& module, Name name) {
  module.def("convolution_kernel", [name](int pass, const Types& types, const List& stride,
                                          const List& dilation, const List& padding, Index groups,
                                          bool highest_precision, bool fast_math) {
    Convolution problem =
        decode_convolution(Pass(pass), call_without_data(types), stride, dilation, padding, groups);
    problem.highest_precision = highest_precision;
    problem.fast_math = fast_math;
    return name(problem);
  });
  module.def("matmul_kernel",
             [name](const Types& types, const List& lhs, const List& rhs, const List& result) {
               return name(decode_matmul(call_without_data(types), lhs, rhs, result));
             });
}

// Defines `registrations`, which gives the handlers, and `jaxlib_version`: whose headers they have.
template <class Registrations>
void define_handlers(nb::module_& module, Registrations registrations) {
  module.def("registrations", registrations);
  module.attr("jaxlib_version") = XDNN_JAXLIB_VERSION;
}

inline nb::dict capsules(const Handlers& handlers) {
  nb::dict named;
  for (const auto& [name, handler] : handlers)
    named[name.c_str()] = nb::capsule(reinterpret_cast<void*>(handler));
  return named;
}

}  // namespace xdnn
