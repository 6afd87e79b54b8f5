// jax_xpu_dnn._cpu: the handlers, and what Python may know about the kernels behind them.
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "cpu/isa.h"
#include "cpu/operations.h"
#include "ffi/cpu_handlers.h"
#include "ffi/decode.h"

namespace xdnn {
namespace {

namespace nb = nanobind;
using List = std::vector<std::int64_t>;
// The NumPy type name and the shape of lhs, rhs and the result.
using Types = std::vector<std::pair<std::string, List>>;

// In the order of DType.
constexpr std::string_view kTypeNames[] = {"float32", "float64", "bfloat16", "float16", "int8",
                                           "uint8",   "int16",   "int32",    "uint32"};

Call call_without_data(const Types& types) {
  const auto array = [&](int i) {
    const auto* name = std::find(std::begin(kTypeNames), std::end(kTypeNames), types.at(i).first);
    return Array{nullptr, DType(name - kTypeNames), types[i].second};
  };
  return {{array(0), array(1)}, {array(2)}, "", {}, false, false};
}

std::string convolution_kernel(int pass, const Types& types, const List& stride,
                               const List& dilation, const List& padding, Index groups,
                               bool highest_precision) {
  Convolution problem =
      decode_convolution(Pass(pass), call_without_data(types), stride, dilation, padding, groups);
  problem.highest_precision = highest_precision;
  return (problem.pass == Pass::kWeights ? cpu::weight_gradient_kernel
                                         : cpu::convolve_kernel)(problem);
}

std::string matmul_kernel(const Types& types, const List& lhs, const List& rhs,
                          const List& result) {
  return cpu::matmul_kernel(decode_matmul(call_without_data(types), lhs, rhs, result));
}

nb::dict registrations() {
  nb::dict capsules;
  for (const auto& [name, handler] : cpu_handlers())
    capsules[name.c_str()] = nb::capsule(reinterpret_cast<void*>(handler));
  return capsules;
}

std::vector<std::string_view> supported_isas() {
  std::vector<std::string_view> names;
  for (const cpu::Isa& isa : cpu::supported_isas()) names.push_back(isa.name);
  return names;
}

nb::list microkernels() {
  nb::list table;
  for (const cpu::Microkernel* kernel : cpu::current_isa().microkernels) {
    nb::dict row;
    row["name"] = kernel->name;
    row["type"] = kTypeNames[int(kernel->a_type)];
    row["rows"] = kernel->rows;
    row["columns"] = kernel->columns;
    row["depth_step"] = kernel->depth_step;
    table.append(row);
  }
  return table;
}

}  // namespace
}  // namespace xdnn

NB_MODULE(_cpu, module) {
  module.def("registrations", xdnn::registrations);
  module.def("supported_isas", xdnn::supported_isas);
  module.def("current_isa", [] { return xdnn::cpu::current_isa().name; });
  module.def("use_isa", xdnn::cpu::use_isa);
  module.def("microkernels", xdnn::microkernels);
  module.def("convolution_kernel", xdnn::convolution_kernel);
  module.def("matmul_kernel", xdnn::matmul_kernel);
}
