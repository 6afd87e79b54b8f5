// jax_xpu_dnn._cpu: the handlers, and what Python may know about the kernels behind them.
#include "cpu/isa/isa.h"
#include "ffi/module.h"
#include "ffi/platforms/cpu_handlers.h"

namespace xdnn {
namespace {

std::vector<std::string_view> supported_isas() {
  std::vector<std::string_view> names;
  for (const cpu::Isa& isa : cpu::supported_isas()) names.push_back(isa.name);
  return names;
}

// Each set's parent, by name: also of the sets that this CPU or build lacks.
nb::dict isa_parents() {
  nb::dict parents;
  for (const cpu::IsaDefinition& row : cpu::isa_table()) {
    if (!row.stand_in)
      parents[nb::cast(row.name)] = row.parent.empty() ? nb::none() : nb::cast(row.parent);
  }
  return parents;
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
  xdnn::define_handlers(module, [] { return xdnn::capsules(xdnn::cpu_handlers()); });
  module.def("isa_parents", xdnn::isa_parents);
  module.def("supported_isas", xdnn::supported_isas);
  module.def("current_isa", [] { return xdnn::cpu::current_isa().name; });
  module.def("use_isa", xdnn::cpu::use_isa);
  module.def("cap_isa", xdnn::cpu::cap_isa);
  module.def("microkernels", xdnn::microkernels);
  xdnn::define_plan(module, xdnn::cpu_planners());
}
