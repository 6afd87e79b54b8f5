#include "cpu/runtime/lookahead.h"

#include <cstdint>

namespace xdnn::cpu {
namespace {

struct Range {
  std::uintptr_t first = 0, end = 0;
};

class Lookahead {
 public:
  void note(Range weights) {
    entry(last_) = {last_, weights};
    last_ = weights.first;
    left_ = entry(last_).before == last_ ? entry(last_).after : Range();
  }

  bool prefetch() {
    constexpr std::uintptr_t kLine = 64, kAtOnce = 8 * kLine;
    if (left_.first >= left_.end) return false;
    for (const auto end = left_.first + kAtOnce; left_.first < end; left_.first += kLine) {
      __builtin_prefetch(reinterpret_cast<const void*>(left_.first), 0, 2);
      asm volatile("");  // GCC deletes a loop that only prefetches.
    }
    return true;
  }

 private:
  struct Entry {
    std::uintptr_t before = 0;
    Range after;
  };

  // A prime, since weights are aligned. Two layers that share an entry lose only their prefetch.
  static constexpr std::uintptr_t kEntries = 509;

  Entry& entry(std::uintptr_t address) { return entries_[address % kEntries]; }

  Entry entries_[kEntries];
  std::uintptr_t last_ = 0;
  Range left_;
};

thread_local Lookahead lookahead;

}  // namespace

void note_first_weights(const Byte* data, Index bytes) {
  const auto first = reinterpret_cast<std::uintptr_t>(data);
  lookahead.note({first, first + bytes});
}

bool prefetch_next_weights() { return lookahead.prefetch(); }

}  // namespace xdnn::cpu
