// Turns a platform's list of operations into XLA FFI handlers.
#pragma once

#include <map>
#include <string>

#include "ffi/call.h"

namespace xdnn {

template <class... Operation>
struct OperationList {};

// By target name.
using Handlers = std::map<std::string, XLA_FFI_Handler*>;

// Makes a platform's handlers. `Platform` supplies
//   using Operations:  the `OperationList` of the operations that it has;
//   static auto bind(binding):  adds the contexts that it needs, such as a stream;
//   static void run(problem, contexts...):  for each operation's problem, whose result is not
//   empty; static constexpr bool kCapturable:  whether XLA may record a call in a command buffer.
//   Then
//       the call's last result is its workspace, which `run` gets before the contexts.
template <class Platform>
class HandlersOf {
 public:
  // A target's name is `prefix` and then the operation's.
  static Handlers named(const std::string& prefix) {
    return named(prefix, typename Platform::Operations());
  }

 private:
  template <class... Operation>
  static Handlers named(const std::string& prefix, OperationList<Operation...>) {
    return {{prefix + Operation::kName, handler<Operation>}...};
  }

  template <class Operation>
  static XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame) {
    static const auto* const bound = [] {
      const auto guarded = [](ffi::RemainingArgs operands, ffi::RemainingRets results,
                              ffi::Dictionary attributes, auto&&... contexts) -> ffi::Error {
        try {
          const Frame call = {operands, results, attributes, Platform::kCapturable};
          const auto problem = Operation::read(call);
          if (problem.result.elements() == 0) return ffi::Error::Success();
          if constexpr (Platform::kCapturable)
            Platform::run(problem, read_workspace(call), contexts...);
          else
            Platform::run(problem, contexts...);
          return ffi::Error::Success();
        } catch (...) {
          return current_error();
        }
      };
      auto binding = Platform::bind(ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs());
      if constexpr (Platform::kCapturable)
        return binding.To(guarded, {ffi::Traits::kCmdBufferCompatible}).release();
      else
        return binding.To(guarded).release();
    }();
    return bound->Call(frame);
  }
};

}  // namespace xdnn
