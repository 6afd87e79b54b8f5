#include "host/allocations.h"

#include <atomic>
#include <cstring>
#include <new>
#include <utility>

namespace checks {
namespace {

// Relaxed, so that ThreadSanitizer sees no order between threads that allocate.
std::atomic<std::int64_t> countdown = 0;
std::int64_t planned = 0;
thread_local bool in_handler = false;

bool fails() {
  if (!in_handler || planned == 0) return false;
  const std::int64_t left = countdown.fetch_sub(1, std::memory_order_relaxed);
  return left <= 0 && left > -planned;
}

}  // namespace

void plan_failures(std::int64_t successes, std::int64_t failures) {
  countdown = successes, planned = failures;
}

bool end_failures() {
  planned = 0;
  return countdown < 0;
}

InHandler::InHandler(bool inside) : before_(std::exchange(in_handler, inside)) {}
InHandler::~InHandler() { in_handler = before_; }

}  // namespace checks

extern "C" {

void* __real_aligned_alloc(std::size_t alignment, std::size_t bytes);
void* __real__Znwm(std::size_t bytes);
void* __real__ZnwmSt11align_val_t(std::size_t bytes, std::align_val_t alignment);

// Scratch memory starts as NaN, so that a value that is used before it is written shows.
void* __wrap_aligned_alloc(std::size_t alignment, std::size_t bytes) {
  void* data = checks::fails() ? nullptr : __real_aligned_alloc(alignment, bytes);
  return data ? std::memset(data, 0xff, bytes) : nullptr;
}

void* __wrap__Znwm(std::size_t bytes) {
  if (checks::fails()) throw std::bad_alloc();
  return __real__Znwm(bytes);
}

void* __wrap__ZnwmSt11align_val_t(std::size_t bytes, std::align_val_t alignment) {
  if (checks::fails()) throw std::bad_alloc();
  return __real__ZnwmSt11align_val_t(bytes, alignment);
}
}
