// What the Python modules of every platform share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <deque>

#include "ffi/handlers.h"

namespace xdnn {

namespace nb = nanobind;

// The NumPy type name and the shape of each array.
using ArrayTypes = std::vector<std::pair<std::string, std::vector<Index>>>;

// In the order of DType.
inline constexpr std::string_view kTypeNames[] = {"float32", "float64", "bfloat16", "float16",
                                                  "int8",    "uint8",   "int16",    "int32",
                                                  "uint32",  "bool",    "int4",     "uint4"};

inline std::vector<Array> placeholder_arrays(const ArrayTypes& types) {
  std::vector<Array> arrays;
  for (const auto& [name, shape] : types) {
    const auto type = std::ranges::find(kTypeNames, name);
    require(type != std::end(kTypeNames), "a buffer has an unsupported type");
    require(std::ranges::none_of(shape, [](Index size) { return size < 0; }),
            "an array has a negative size");
    arrays.push_back(
        {placeholder_address(), DType(type - kTypeNames), {shape.begin(), shape.end()}});
  }
  return arrays;
}

// What a handler would get for this keyword argument of a custom call. `lists` keeps the integers.
inline Attribute as_attribute(nb::handle value, std::deque<std::vector<std::int64_t>>& lists) {
  if (nb::isinstance<nb::str>(value)) return nb::cast<std::string_view>(value);
  const nb::object array = nb::module_::import_("numpy").attr("asarray")(value);
  const auto type = nb::cast<std::string>(array.attr("dtype").attr("name"));
  const int rank = nb::cast<int>(array.attr("ndim"));
  const nb::object plain = array.attr("tolist")();
  if (rank == 0 && type == "bool") return nb::cast<bool>(plain);
  if (rank == 0 && type == "int64") return nb::cast<std::int64_t>(plain);
  if (rank == 0 && type == "float32") return nb::cast<float>(plain);
  if (rank == 1 && type == "int64")
    return Integers(lists.emplace_back(nb::cast<std::vector<std::int64_t>>(plain)));
  return {};
}

// Defines `operations()`, which lists a platform's operations, and `plan(name, operands, results,
// attributes)`, which gives the PlanSummary of a call as a dict. A wrong call raises ValueError.
inline void define_plan(nb::module_& module, const Planners& planners) {
  module.def("operations", [planners] {
    std::vector<std::string> names;
    for (const auto& [name, planner] : planners) names.push_back(name);
    return names;
  });
  module.def("plan", [planners](const std::string& name, const ArrayTypes& operands,
                                const ArrayTypes& results, const nb::dict& attributes) {
    const auto planner = planners.find(name);
    if (planner == planners.end())
      throw std::invalid_argument("this platform has no operation '" + name + "'");
    Call call = {placeholder_arrays(operands), placeholder_arrays(results), {}};
    std::deque<std::vector<std::int64_t>> lists;
    for (const auto [key, value] : attributes)
      call.attributes.emplace_back(nb::cast<std::string_view>(key), as_attribute(value, lists));
    const PlanSummary summary = planner->second(call);
    nb::dict plan;
    plan["kernel"] = summary.kernel;
    plan["tuned"] = summary.tuned;
    plan["workspace"] = summary.workspace;
    const auto& [width, depth_pack, tap_depth, line_depth, type] = summary.packing;
    plan["packing"] = nb::make_tuple(width, depth_pack, tap_depth, line_depth, int(type));
    return plan;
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
