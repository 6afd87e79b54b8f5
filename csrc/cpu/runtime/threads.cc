#include "cpu/runtime/threads.h"

#include <algorithm>
#include <cfenv>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace xdnn::cpu {
namespace {

// The caller may itself be a pool thread, so it never waits for a helper to start. A helper that
// starts late finds the job closed; that is why this lives on the heap.
class Job : public std::enable_shared_from_this<Job> {
 public:
  Job(const Threads& threads, Index workers, Index tasks,
      const std::function<void(TaskQueue&)>& worker)
      : threads_(threads), ranges_(workers), worker_(worker) {
    for (Index i = 0; i < workers; ++i) {
      ranges_[i].next = tasks * i / workers;
      ranges_[i].end = tasks * (i + 1) / workers;
    }
    std::fegetenv(&float_mode_);
  }

  void help(Index worker_index) {
    ++helpers_;
    if (!closed_) {
      // Adopt the caller's floating-point mode, such as flushing subnormals, so that it does not
      // matter which thread computes a block.
      std::fenv_t previous;
      std::fegetenv(&previous);
      std::fesetenv(&float_mode_);
      work(worker_index);
      std::fesetenv(&previous);
    }
    --helpers_;
  }

  void work(Index worker_index) noexcept {
    try {
      // Waking a thread takes microseconds, so each worker wakes only a few.
      constexpr Index kWoken = 8;
      const Index end = smaller((worker_index + 1) * kWoken + 1, Index(ranges_.size()));
      for (Index next = worker_index * kWoken + 1; next < end; ++next) {
        threads_.schedule([job = shared_from_this(), next] { job->help(next); });
      }
      TaskQueue queue(ranges_, worker_index);
      worker_(queue);
    } catch (...) {
      const std::lock_guard lock(mutex_);
      error_ = std::current_exception();
    }
  }

  void close() {
    closed_ = true;
    while (helpers_ != 0) std::this_thread::yield();
    // The exception is moved out of the job, because a late helper may be the one that frees the
    // job, while the caller still handles the exception.
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  }

 private:
  const Threads& threads_;
  std::vector<TaskQueue::Range> ranges_;
  const std::function<void(TaskQueue&)>& worker_;
  std::fenv_t float_mode_;
  std::atomic<int> helpers_ = 0;
  std::atomic<bool> closed_ = false;
  std::mutex mutex_;
  std::exception_ptr error_;
};

}  // namespace

Threads Threads::for_work(double multiply_adds) const {
  constexpr double kPerThread = 1 << 19;
  return {Index(std::clamp(multiply_adds / kPerThread, 1.0, double(count))), schedule};
}

std::optional<Index> TaskQueue::next() {
  for (; exhausted_ < ranges_.size(); ++exhausted_, current_ = (current_ + 1) % ranges_.size()) {
    Range& range = ranges_[current_];
    const Index task = range.next.fetch_add(1, std::memory_order_relaxed);
    if (task < range.end) return task;
  }
  return std::nullopt;
}

void run_tasks(const Threads& threads, Index tasks, const std::function<void(TaskQueue&)>& worker) {
  const Index workers = smaller(threads.count, tasks);
  if (workers <= 1) {
    TaskQueue::Range all = {0, tasks};
    TaskQueue queue({&all, 1}, 0);
    return worker(queue);
  }
  const auto job = std::make_shared<Job>(threads, workers, tasks, worker);
  job->work(0);
  job->close();
}

}  // namespace xdnn::cpu
