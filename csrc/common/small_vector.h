// A vector whose first few elements need no allocation. A call builds dozens of short lists, and in
// a small layer the heap's share of that is measurable.
#pragma once

#include <algorithm>
#include <array>
#include <initializer_list>
#include <iterator>
#include <type_traits>
#include <vector>

namespace xdnn {

// Unlike those of `std::vector`, pointers into it do not survive a move.
template <class T, std::size_t kInline>
class SmallVector {
  static_assert(std::is_trivially_copyable_v<T>);

 public:
  using value_type = T;

  SmallVector() = default;
  explicit SmallVector(std::size_t size, T value = {}) { resize(size, value); }
  SmallVector(std::initializer_list<T> values) : SmallVector(values.begin(), values.end()) {}
  template <std::input_iterator Iterator>
  SmallVector(Iterator first, Iterator last) {
    for (; first != last; ++first) push_back(*first);
  }

  std::size_t size() const { return spilled_.empty() ? inline_size_ : spilled_.size(); }
  bool empty() const { return size() == 0; }

  T* data() { return spilled_.empty() ? inline_.data() : spilled_.data(); }
  const T* data() const { return spilled_.empty() ? inline_.data() : spilled_.data(); }
  T* begin() { return data(); }
  const T* begin() const { return data(); }
  T* end() { return data() + size(); }
  const T* end() const { return data() + size(); }
  auto rbegin() const { return std::reverse_iterator(end()); }
  auto rend() const { return std::reverse_iterator(begin()); }
  T& operator[](std::size_t i) { return data()[i]; }
  const T& operator[](std::size_t i) const { return data()[i]; }
  T& back() { return end()[-1]; }
  const T& back() const { return end()[-1]; }

  void push_back(T value) {
    if (spilled_.empty() && inline_size_ < kInline) {
      inline_[inline_size_++] = value;
      return;
    }
    if (spilled_.empty()) spilled_.assign(inline_.begin(), inline_.end());
    inline_size_ = 0;
    spilled_.push_back(value);
  }

  void pop_back() { spilled_.empty() ? void(--inline_size_) : spilled_.pop_back(); }

  void clear() { inline_size_ = 0, spilled_.clear(); }

  void resize(std::size_t size, T value = {}) {
    while (this->size() > size) pop_back();
    while (this->size() < size) push_back(value);
  }

  void append(const SmallVector& other) {
    for (const T& value : other) push_back(value);
  }

  void erase(T* first, T* last) { resize(std::copy(last, end(), first) - begin()); }

  bool operator==(const SmallVector& other) const { return std::ranges::equal(*this, other); }

 private:
  std::array<T, kInline> inline_ = {};
  std::size_t inline_size_ = 0;
  std::vector<T> spilled_;  // All the elements, once there have been too many.
};

}  // namespace xdnn
