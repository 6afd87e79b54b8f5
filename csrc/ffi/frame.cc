#include "ffi/frame.h"

#include <new>
#include <stdexcept>
#include <string>

namespace xdnn {
namespace {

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

Attribute read_attribute(const ffi::Dictionary& all, const ffi::Dictionary::Iterator& entry) {
  if (all.isa<bool>(entry)) return checked(all.get<bool>(*entry));
  if (all.isa<std::string_view>(entry)) return checked(all.get<std::string_view>(*entry));
  if (all.isa<std::int64_t>(entry)) return checked(all.get<std::int64_t>(*entry));
  if (all.isa<float>(entry)) return checked(all.get<float>(*entry));
  const auto list = all.get<ffi::Span<const std::int64_t>>(*entry);
  return list.has_value() ? Attribute(Integers(list->begin(), list->size())) : Attribute();
}

}  // namespace

Call read_frame(ffi::RemainingArgs operands, ffi::RemainingRets results,
                ffi::Dictionary attributes) {
  Call call;
  call.operands.reserve(operands.size());
  for (std::size_t i = 0; i < operands.size(); ++i)
    call.operands.push_back(array(checked(operands.get<ffi::AnyBuffer>(i))));
  for (std::size_t i = 0; i < results.size(); ++i)
    call.results.push_back(array(*checked(results.get<ffi::AnyBuffer>(i))));
  call.attributes.reserve(attributes.size());
  for (auto entry = attributes.begin(); entry != attributes.end(); ++entry)
    call.attributes.emplace_back(*entry, read_attribute(attributes, entry));
  return call;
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
