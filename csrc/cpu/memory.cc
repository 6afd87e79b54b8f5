#include "cpu/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <new>

#include "cpu/kernels/contract.h"

// The header's macros do nothing unless AddressSanitizer is on.
#if __has_include(<sanitizer/asan_interface.h>)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(data, bytes) void(data), void(bytes)
#define ASAN_UNPOISON_MEMORY_REGION ASAN_POISON_MEMORY_REGION
#endif

namespace xdnn::cpu {
namespace {

constexpr Index kPoolBytes = 8 << 20, kPage = 4096, kHugePage = 2 << 20;

// Sorted by size; empty slots come first.
thread_local std::array<Scratch::Allocation, 12> pool;

void sort_pool() {
  std::sort(pool.begin(), pool.end(), [](auto& a, auto& b) { return a.bytes < b.bytes; });
}

// Tells AddressSanitizer that only the first `bytes` may be touched.
Byte* expose(const Scratch::Allocation& allocation, Index bytes) {
  Byte* data = allocation.data.get();
  ASAN_UNPOISON_MEMORY_REGION(data, bytes);
  ASAN_POISON_MEMORY_REGION(data + bytes, allocation.bytes - bytes);
  return data;
}

}  // namespace

Byte* Scratch::reserve(Index bytes) {
  bytes += kMaxVectorBytes;
  if (bytes <= own_.bytes) return expose(own_, bytes);
  release();
  const auto fit =
      std::find_if(pool.begin(), pool.end(), [&](auto& a) { return a.bytes >= bytes; });
  if (fit != pool.end()) {
    std::swap(own_, *fit);
    std::rotate(pool.begin(), fit, fit + 1);
  } else {
    own_.data.reset(static_cast<Byte*>(std::aligned_alloc(kPage, round_up(bytes, kPage))));
    if (!own_.data) throw std::bad_alloc();
    own_.bytes = round_up(bytes, kPage);
    prefer_huge_pages(own_.data.get(), own_.bytes);
  }
  return expose(own_, bytes);
}

void Scratch::release() noexcept {
  if (own_.bytes > pool.front().bytes && own_.bytes <= kPoolBytes) {
    expose(own_, 0);
    pool.front() = std::move(own_);
    sort_pool();
    Index kept = 0;
    for (auto slot = pool.rbegin(); slot != pool.rend(); ++slot) {
      if (kept + slot->bytes > kPoolBytes) *slot = {};
      kept += slot->bytes;
    }
    sort_pool();
  }
  own_ = {};
}

void prefer_huge_pages([[maybe_unused]] Byte* data, [[maybe_unused]] Index bytes) {
#ifdef MADV_HUGEPAGE
  if (bytes < kHugePage / 2) return;
  // The pages that hold the buffer's two ends count too: in a network, most buffers are only a few.
  const auto address = reinterpret_cast<std::intptr_t>(data);
  const Index first = address / kHugePage * kHugePage, end = round_up(address + bytes, kHugePage);
  // Only advice: a refusal changes nothing.
  madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

}  // namespace xdnn::cpu
