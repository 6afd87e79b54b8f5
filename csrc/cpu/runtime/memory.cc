#include "cpu/runtime/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <new>

#include "cpu/kernels/contracts/views.h"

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
  if (bytes <= allocation_.bytes) return expose(allocation_, bytes);
  release();
  const auto fit =
      std::find_if(pool.begin(), pool.end(), [&](auto& a) { return a.bytes >= bytes; });
  if (fit != pool.end()) {
    std::swap(allocation_, *fit);
    std::rotate(pool.begin(), fit, fit + 1);
  } else {
    allocation_.data.reset(static_cast<Byte*>(std::aligned_alloc(kPage, round_up(bytes, kPage))));
    if (!allocation_.data) throw std::bad_alloc();
    allocation_.bytes = round_up(bytes, kPage);
    prefer_huge_pages(allocation_.data.get(), allocation_.bytes);
  }
  return expose(allocation_, bytes);
}

void Scratch::release() noexcept {
  if (allocation_.bytes > pool.front().bytes && allocation_.bytes <= kPoolBytes) {
    expose(allocation_, 0);
    pool.front() = std::move(allocation_);
    sort_pool();
    Index kept = 0;
    for (auto slot = pool.rbegin(); slot != pool.rend(); ++slot) {
      if (kept + slot->bytes > kPoolBytes) *slot = {};
      kept += slot->bytes;
    }
    sort_pool();
  }
  allocation_ = {};
}

void prefer_huge_pages([[maybe_unused]] Byte* data, [[maybe_unused]] Index bytes) {
#ifdef MADV_HUGEPAGE
  if (bytes < kHugePage / 2) return;
  // The range is rounded outward to whole huge pages. Most buffers of a network span only a few, so
  // rounding inward would leave little.
  const auto address = reinterpret_cast<std::intptr_t>(data);
  const Index first = address / kHugePage * kHugePage, end = round_up(address + bytes, kHugePage);
  // Only advice: a refusal changes nothing.
  madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

Index cache_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const Index reported = sysconf(_SC_LEVEL2_CACHE_SIZE);
  if (reported > 0) return std::clamp<Index>(reported, 256 << 10, 2 << 20);
#endif
  return 1 << 20;
}

}  // namespace xdnn::cpu
