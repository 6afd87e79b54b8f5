// Spreads numbered tasks over the caller's thread pool.
#pragma once

#include <atomic>
#include <functional>
#include <optional>
#include <span>

#include "common/types.h"

namespace xdnn::cpu {

struct Threads {
  Index count = 1;  // The calling thread included.
  // May run the function at once, later, or after the call that scheduled it has returned.
  std::function<void(std::function<void()>)> schedule;

  // Fewer threads, if this many multiply-adds would not repay waking them all.
  Threads for_work(double multiply_adds) const;

  // Enough tasks to even out the threads' loads.
  Index wanted_tasks() const { return count == 1 ? 1 : 4 * count; }
};

// Each worker starts on a range of neighbouring tasks, which tend to share packed operands, and
// then helps with the others' ranges.
class TaskQueue {
 public:
  struct alignas(64) Range {
    std::atomic<Index> next;
    Index end;
  };

  TaskQueue(std::span<Range> ranges, Index worker_index)
      : ranges_(ranges), current_(worker_index) {}
  std::optional<Index> next();

 private:
  std::span<Range> ranges_;
  std::size_t current_, exhausted_ = 0;
};

// Runs `worker`, which drains the queue, on the calling thread and on any that join in time.
// Returns when all tasks are done, and rethrows a worker's exception.
void run_tasks(const Threads& threads, Index tasks, const std::function<void(TaskQueue&)>& worker);

}  // namespace xdnn::cpu
