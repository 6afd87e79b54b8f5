#include "ffi/cpu_handlers.h"

#include <new>
#include <stdexcept>

#include "cpu/operations.h"
#include "ffi/decode.h"
#include "xla/ffi/api/ffi.h"

namespace xdnn {
namespace {

namespace ffi = xla::ffi;
using Span = ffi::Span<const std::int64_t>;

Integers integers(Span span) { return {span.begin(), span.size()}; }

DType element_type(ffi::DataType type) {
  switch (type) {
    case ffi::F32:
      return DType::kF32;
    case ffi::F64:
      return DType::kF64;
    case ffi::BF16:
      return DType::kBF16;
    case ffi::F16:
      return DType::kF16;
    case ffi::S8:
      return DType::kI8;
    case ffi::U8:
      return DType::kU8;
    case ffi::S32:
      return DType::kI32;
    case ffi::U32:
      return DType::kU32;
    default:
      throw std::invalid_argument("a buffer has an unsupported type");
  }
}

Array array(const ffi::AnyBuffer& buffer) {
  const auto shape = buffer.dimensions();
  return {static_cast<Byte*>(buffer.untyped_data()),
          element_type(buffer.element_type()),
          {shape.begin(), shape.end()}};
}

template <class T>
T checked(ffi::ErrorOr<T> value) {
  if (!value.has_value()) throw std::invalid_argument(value.error().message());
  return *value;
}

template <class T>
T attribute(const ffi::Dictionary& attributes, std::string_view name) {
  return checked(attributes.get<T>(name));
}

Call read_call(ffi::RemainingArgs operands, ffi::RemainingRets results,
               const ffi::Dictionary& attributes) {
  Call call = {{},
               {},
               attribute<std::string_view>(attributes, "steps"),
               integers(attribute<Span>(attributes, "index_strides")),
               attribute<bool>(attributes, "zero_points"),
               attribute<bool>(attributes, "highest_precision")};
  call.operands.reserve(operands.size());
  for (std::size_t i = 0; i < operands.size(); ++i)
    call.operands.push_back(array(checked(operands.get<ffi::AnyBuffer>(i))));
  for (std::size_t i = 0; i < results.size(); ++i)
    call.results.push_back(array(*checked(results.get<ffi::AnyBuffer>(i))));
  return call;
}

template <Pass kPass>
void run_convolution(Call call, const ffi::Dictionary& attributes, const cpu::Threads& threads) {
  const auto list = [&](const char* name) { return integers(attribute<Span>(attributes, name)); };
  const Convolution problem =
      decode_convolution(kPass, std::move(call), list("stride"), list("dilation"), list("padding"),
                         attribute<std::int64_t>(attributes, "groups"));
  if (problem.result.elements() > 0)
    (kPass == Pass::kWeights ? cpu::weight_gradient : cpu::convolve)(problem, threads);
}

void run_matmul(Call call, const ffi::Dictionary& attributes, const cpu::Threads& threads) {
  const auto list = [&](const char* name) { return integers(attribute<Span>(attributes, name)); };
  const Matmul problem =
      decode_matmul(std::move(call), list("lhs_labels"), list("rhs_labels"), list("result_labels"));
  if (problem.result.elements() > 0) cpu::matmul(problem, threads);
}

// An exception that reached XLA would end the process.
template <auto Run>
ffi::Error guarded(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   ffi::Dictionary attributes) {
  const auto error = [](ffi::ErrorCode code, const char* what) {
    return ffi::Error(code, std::string("jax_xpu_dnn: ") + what);
  };
  try {
    const cpu::Threads threads = {
        larger(pool.num_threads(), 1),
        [&pool](std::function<void()> task) { pool.Schedule(std::move(task)); }};
    Run(read_call(operands, results, attributes), attributes, threads);
    return ffi::Error::Success();
  } catch (const std::invalid_argument& exception) {
    return error(ffi::ErrorCode::kInvalidArgument, exception.what());
  } catch (const std::bad_alloc&) {
    return error(ffi::ErrorCode::kResourceExhausted, "out of memory");
  } catch (const std::exception& exception) {
    return error(ffi::ErrorCode::kInternal, exception.what());
  } catch (...) {
    return error(ffi::ErrorCode::kInternal, "unknown exception");
  }
}

template <auto Run>
XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame) {
  static const auto* const bound = ffi::Ffi::Bind()
                                       .Ctx<ffi::ThreadPool>()
                                       .RemainingArgs()
                                       .RemainingRets()
                                       .Attrs()
                                       .To(guarded<Run>)
                                       .release();
  return bound->Call(frame);
}

}  // namespace

std::map<std::string, XLA_FFI_Handler*> cpu_handlers() {
  return {{"jax_xpu_dnn_convolution", handler<run_convolution<Pass::kForward>>},
          {"jax_xpu_dnn_convolution_backward_data", handler<run_convolution<Pass::kData>>},
          {"jax_xpu_dnn_convolution_backward_weights", handler<run_convolution<Pass::kWeights>>},
          {"jax_xpu_dnn_matmul", handler<run_matmul>}};
}

}  // namespace xdnn
