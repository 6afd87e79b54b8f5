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

  // Fewer threads, if this many multiply-adds would not repay them all. The count may differ
  // from call to call.
  Threads for_work(double multiply_adds) const;

  // Enough tasks to even out the threads' loads.
  Index wanted_tasks() const { return count == 1 ? 1 : 4 * count; }
  // The same where more tasks cost next to nothing. Threads that share a core differ in speed.
  Index wanted_fine_tasks() const { return count == 1 ? 1 : 16 * count; }
};

// Each worker starts on a range of neighbouring tasks, which tend to share packed operands, and
// then helps with the others' ranges.
class TaskQueue {
 public:
  struct alignas(64) Range {
    std::atomic<Index> next;
    Index first, end;
    std::atomic<bool> is_taken = false;  // By a worker, as the one to start on.
  };

  TaskQueue(std::span<Range> ranges, Index worker_index)
      : ranges_(ranges), current_(worker_index) {}
  // Where joining another worker's range has a cost, such as packing its operand again, a range
  // that has been started is joined only if it has `fewest_to_join` tasks left.
  std::optional<Index> next(Index fewest_to_join = 1);

 private:
  std::span<Range> ranges_;
  std::size_t current_, exhausted_ = 0;
  bool has_joined_ = true;  // The current range.
};

// Runs `worker`, which drains the queue, on the calling thread and on any that join in time.
// Returns when all tasks are done, and rethrows a worker's exception.
void run_tasks(const Threads& threads, Index tasks, const std::function<void(TaskQueue&)>& worker);

}  // namespace xdnn::cpu
