// Turns a platform's list of operations into XLA's FFI handlers, and into planners for Python.
#pragma once

#include <map>
#include <string>

#include "common/plan_summary.h"
#include "ffi/frame.h"

namespace xdnn {

template <class... Operation>
struct OperationList {};

// By target name.
using Handlers = std::map<std::string, XLA_FFI_Handler*>;

// By operation name. Each checks a call as the handler does, and reads none of its arrays.
using Planners = std::map<std::string, PlanSummary (*)(Call&)>;

// `Platform` supplies these. Neither `run` nor `plan` sees a call whose results are all empty.
//   Operations:  the `OperationList` of the operations that it has.
//   bind(binding):  adds the contexts that it needs, such as a stream.
//   run(problem, contexts...):  for the problem of each operation.
//   plan(problem):  the `PlanSummary` of what `run` would do.
//   kCapturable:  whether XLA may record a call in a command buffer. The call's last result is then
//       its workspace, which `run` gets before the contexts.
template <class Platform, class Operations = typename Platform::Operations>
class EntryPoints;

template <class Platform, class... Operations>
class EntryPoints<Platform, OperationList<Operations...>> {
 public:
  // A target's name is `prefix` and then the operation's.
  static Handlers handlers(const std::string& prefix) {
    return {{prefix + Operations::kName, handler<Operations>}...};
  }

  static Planners planners() { return {{Operations::kName, plan<Operations>}...}; }

 private:
  template <class Operation>
  static PlanSummary plan(Call& call) {
    const bool has_work = call.has_work();
    const auto problem = Operation::decode(call);
    return has_work ? Platform::plan(problem) : PlanSummary{"none: the result is empty"};
  }

  template <class Operation>
  static void run(Call& call, auto&... contexts) {
    const bool has_work = call.has_work();
    const auto problem = Operation::decode(call);
    if (has_work) Platform::run(problem, contexts...);
  }

  template <class Operation>
  static XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame) {
    static const auto* const bound = [] {
      const auto guarded = [](ffi::RemainingArgs operands, ffi::RemainingRets results,
                              AllAttributes attributes, auto&&... contexts) -> ffi::Error {
        try {
          Call call = read_frame(operands, results, attributes);
          if constexpr (Platform::kCapturable) {
            require(!call.results.empty(), "the workspace is missing");
            const Array workspace = std::move(call.results.back());
            call.results.pop_back();
            run<Operation>(call, workspace, contexts...);
          } else {
            run<Operation>(call, contexts...);
          }
          return ffi::Error::Success();
        } catch (...) {
          return current_error();
        }
      };
      auto binding =
          Platform::bind(ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs<AllAttributes>());
      if constexpr (Platform::kCapturable)
        return binding.To(guarded, {ffi::Traits::kCmdBufferCompatible}).release();
      else
        return binding.To(guarded).release();
    }();
    return bound->Call(frame);
  }
};

}  // namespace xdnn
