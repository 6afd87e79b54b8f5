// From XLA's call frame to a checked problem: what the handlers of every platform share.
#pragma once

#include <map>
#include <string>

#include "common/problem.h"
#include "xla/ffi/api/ffi.h"

namespace xdnn {

namespace ffi = xla::ffi;

struct Frame {
  ffi::RemainingArgs operands;
  ffi::RemainingRets results;
  ffi::Dictionary attributes;
  bool has_workspace;  // As the last result.
};

Array read_workspace(const Frame& frame);

Convolution read_convolution(Pass pass, const Frame& frame);
Matmul read_matmul(const Frame& frame);

// The exception being handled, as an error. One that reached XLA would end the process.
ffi::Error current_error();

// By target name.
using Handlers = std::map<std::string, XLA_FFI_Handler*>;

// A platform's handlers, for the targets `prefix + "matmul"` and so on. `Platform` supplies
//   static auto bind(binding):  adds the contexts that it needs, such as a stream;
//   static void run(problem, contexts...):  for a Convolution and for a Matmul, neither empty;
//   static constexpr bool kCapturable:  whether XLA may record a call in a command buffer. Then
//       the call's last result is its scratch memory, which `run` gets before the contexts.
template <class Platform>
class HandlersOf {
 public:
  static Handlers named(const std::string& prefix) {
    return {{prefix + "convolution", handler<read_pass<Pass::kForward>>},
            {prefix + "convolution_backward_data", handler<read_pass<Pass::kData>>},
            {prefix + "convolution_backward_weights", handler<read_pass<Pass::kWeights>>},
            {prefix + "matmul", handler<read_matmul>}};
  }

 private:
  template <Pass kPass>
  static Convolution read_pass(const Frame& frame) {
    return read_convolution(kPass, frame);
  }

  template <auto Read>
  static XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame) {
    static const auto* const bound = [] {
      const auto guarded = [](ffi::RemainingArgs operands, ffi::RemainingRets results,
                              ffi::Dictionary attributes, auto&&... contexts) -> ffi::Error {
        try {
          const Frame call = {operands, results, attributes, Platform::kCapturable};
          const auto problem = Read(call);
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
