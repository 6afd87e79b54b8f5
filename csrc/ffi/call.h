// A call as a decoder sees it. XLA's call frame (frame.h) and Python's `plan` (module.h) both give
// one. Anyone can call a handler, so a decoder trusts nothing in it: any mismatch throws
// std::invalid_argument before memory is touched.
#pragma once

#include <algorithm>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "common/array.h"

namespace xdnn {

using Integers = std::span<const std::int64_t>;

// std::monostate stands for a value of any other type.
using Attribute =
    std::variant<std::monostate, std::string_view, bool, std::int64_t, Integers, float>;

inline void require(bool condition, const char* rule) {
  if (!condition) throw std::invalid_argument(rule);
}

// Decoders move the arrays out of it. The attributes point into memory that its maker keeps.
struct Call {
  std::vector<Array> operands, results;
  std::vector<std::pair<std::string_view, Attribute>> attributes;

  template <class T>
  T attribute(std::string_view name) const {
    if (const T* value = std::get_if<T>(find(name))) return *value;
    throw std::invalid_argument("the attribute '" + std::string(name) +
                                "' is missing or has the wrong type");
  }

  template <class T>
  T attribute_or(std::string_view name, T if_absent) const {
    return find(name) ? attribute<T>(name) : if_absent;
  }

  // Whether any result has an element.
  bool has_work() const {
    const auto is_empty = [](const Array& array) {
      return std::ranges::find(array.shape, 0) != array.shape.end();
    };
    return !std::ranges::all_of(results, is_empty);
  }

 private:
  const Attribute* find(std::string_view name) const {
    for (const auto& [key, value] : attributes) {
      if (key == name) return &value;
    }
    return nullptr;
  }
};

}  // namespace xdnn
