#include "ffi/call.h"

#include <new>
#include <stdexcept>
#include <string>

#include "ffi/decode.h"

namespace xdnn {
namespace {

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

Integers list(const Frame& frame, std::string_view name) {
  return integers(attribute<Span>(frame.attributes, name));
}

Call read_call(const Frame& frame) {
  const auto& [operands, results, attributes, has_workspace] = frame;
  Call call = {{},
               {},
               attribute<std::string_view>(attributes, "steps"),
               list(frame, "index_strides"),
               attribute<bool>(attributes, "zero_points"),
               attribute<bool>(attributes, "highest_precision")};
  call.operands.reserve(operands.size());
  for (std::size_t i = 0; i < operands.size(); ++i)
    call.operands.push_back(array(checked(operands.get<ffi::AnyBuffer>(i))));
  for (std::size_t i = 0; i + has_workspace < results.size(); ++i)
    call.results.push_back(array(*checked(results.get<ffi::AnyBuffer>(i))));
  return call;
}

}  // namespace

Array read_workspace(const Frame& frame) {
  return array(*checked(frame.results.get<ffi::AnyBuffer>(frame.results.size() - 1)));
}

Convolution read_convolution(Pass pass, const Frame& frame) {
  Convolution problem = decode_convolution(pass, read_call(frame), list(frame, "stride"),
                                           list(frame, "dilation"), list(frame, "padding"),
                                           attribute<std::int64_t>(frame.attributes, "groups"));
  // The one optional attribute.
  problem.fast_math =
      frame.attributes.contains("fast_math") && attribute<bool>(frame.attributes, "fast_math");
  return problem;
}

Matmul read_matmul(const Frame& frame) {
  return decode_matmul(read_call(frame), list(frame, "lhs_labels"), list(frame, "rhs_labels"),
                       list(frame, "result_labels"));
}

ffi::Error current_error() try {
  const auto error = [](ffi::ErrorCode code, const char* what) {
    return ffi::Error(code, std::string("jax_xpu_dnn: ") + what);
  };
  try {
    throw;
  } catch (const std::invalid_argument& exception) {
    return error(ffi::ErrorCode::kInvalidArgument, exception.what());
  } catch (const std::bad_alloc&) {
    return error(ffi::ErrorCode::kResourceExhausted, "out of memory");
  } catch (const std::exception& exception) {
    return error(ffi::ErrorCode::kInternal, exception.what());
  } catch (...) {
    return error(ffi::ErrorCode::kInternal, "unknown exception");
  }
} catch (const std::bad_alloc&) {
  // Short enough for a string to hold without allocating.
  return ffi::Error(ffi::ErrorCode::kResourceExhausted, "out of memory");
}

}  // namespace xdnn
