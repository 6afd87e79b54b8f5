// Waking a sleeping thread takes longer than many a layer does, and XLA's threads sleep as soon as
// they run out of work. So a thread that has been borrowed as a *helper* lingers after a job, and
// watches a board on which the next one is posted.
#include "cpu/runtime/threads.h"

#include <algorithm>
#include <cfenv>
#include <chrono>
#include <exception>
#include <memory_resource>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "cpu/isa/spin.h"
#include "cpu/runtime/cores.h"
#include "cpu/runtime/lookahead.h"

namespace xdnn::cpu {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

// While helpers linger, XLA's own work waits for them. So after the last job they stay about as
// long as waking them again would take.
constexpr auto kAfterLastJob = 100us;
// The longest that a helper waits for the slowest worker of a job.
constexpr auto kDuringJob = 1ms;
// Waking a thread also takes the waker's time, so each worker wakes only a few.
constexpr Index kWoken = 4;

// Helpers that are at work, linger, or have been scheduled.
std::atomic<Index> helper_count = 0;

void serve(int wakers_core);

void wait_briefly() {
  if (!prefetch_next_weights()) pause_spinning();
}

class Job {
 public:
  Job(const Threads& threads, Index workers, Index tasks,
      const std::function<void(TaskQueue&)>& worker)
      : threads_(threads), ranges_(workers, &memory_), worker_(worker) {
    for (Index i = 0; i < workers; ++i) {
      ranges_[i].next = ranges_[i].first = tasks * i / workers;
      ranges_[i].end = tasks * (i + 1) / workers;
    }
    ranges_[0].is_taken = true;
    std::fegetenv(&float_mode_);
  }

  void help() noexcept {
    const auto range = take_range();
    if (!range) return;
    // Adopt the caller's floating-point mode, such as flushing subnormals, so that it does not
    // matter which thread computes a block.
    std::fenv_t previous;
    std::fegetenv(&previous);
    std::fesetenv(&float_mode_);
    work(*range);
    std::fesetenv(&previous);
  }

  void work(Index range) noexcept {
    try {
      schedule_helpers();
      TaskQueue queue(ranges_, range);
      worker_(queue);
    } catch (...) {
      const std::lock_guard lock(mutex_);
      error_ = std::current_exception();
    }
  }

  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  // A thread takes the same range in every job if it can. It then tends to read what it wrote in
  // the layer before, which is still in its own cache.
  std::optional<Index> take_range() {
    thread_local Index usual = 0;
    const Index count = Index(ranges_.size());
    if (usual < count && !ranges_[usual].is_taken.exchange(true)) return usual;
    for (Index range = count - 1; range > 0; --range) {
      std::atomic<bool>& is_taken = ranges_[range].is_taken;
      if (is_taken || is_taken.exchange(true)) continue;
      if (count > helper_count) usual = range;  // Every helper has a range in this job.
      return range;
    }
    return std::nullopt;
  }

  void schedule_helpers() {
    Index count = helper_count;
    for (Index woken = 0; woken < kWoken && count + 1 < Index(ranges_.size());) {
      if (!helper_count.compare_exchange_weak(count, count + 1)) continue;
      try {
        threads_.schedule([core = current_core()] { serve(core); });
      } catch (...) {
        --helper_count;
        throw;
      }
      ++woken;
      count = helper_count;
    }
  }

  const Threads& threads_;
  // Room for the ranges of some sixty workers. The heap is slow to give memory that is so aligned.
  alignas(TaskQueue::Range) std::byte room_[4096];
  std::pmr::monotonic_buffer_resource memory_{room_, sizeof room_};
  std::pmr::vector<TaskQueue::Range> ranges_;
  const std::function<void(TaskQueue&)>& worker_;
  std::fenv_t float_mode_;
  std::mutex mutex_;
  std::exception_ptr error_;
};

// A place on the board. A job lives on its caller's stack, so the caller takes it down and then
// waits for the visitors to leave. It never waits for a helper to start: it may itself be the
// thread that the pool would run that helper on.
struct alignas(64) Posting {
  std::atomic<Job*> job = nullptr;
  std::atomic<std::uint32_t> serial = 0;  // Tells a helper whether it has been in this job.
  std::atomic<int> visitors = 0;
};

constexpr int kPostings = 64;
Posting postings[kPostings];

// What lingering helpers watch.
struct alignas(64) {
  std::atomic<std::uint64_t> in_use = 0;  // A bit for each posting.
  std::atomic<std::uint64_t> posted = 0;  // How many jobs there have been.
  std::atomic<Clock::time_point> last_end;
} board;

thread_local bool is_in_job = false;

// Visits each job that is new since `seen`.
void visit_postings(std::uint32_t (&seen)[kPostings]) {
  for (std::uint64_t bits = board.in_use; bits; bits &= bits - 1) {
    const int index = __builtin_ctzll(bits);
    Posting& posting = postings[index];
    const std::uint32_t serial = posting.serial;
    if (std::exchange(seen[index], serial) == serial) continue;
    ++posting.visitors;
    if (Job* job = posting.job) job->help();
    --posting.visitors;
  }
}

// Waits until the number of posted jobs changes, and returns whether it did.
bool linger(std::uint64_t posted) {
  const auto start = Clock::now();
  while (board.posted == posted) {
    const auto now = Clock::now();
    if (board.in_use ? now > start + kDuringJob : now > board.last_end.load() + kAfterLastJob) {
      // The last look comes after signing off, since a job posted before that counts on this one.
      --helper_count;
      if (board.posted == posted) return false;
      ++helper_count;
    }
    for (int i = 0; i < 8 && board.posted == posted; ++i) wait_briefly();
  }
  return true;
}

void serve(int wakers_core) {
  if (is_in_job) {  // The pool has run it at once.
    --helper_count;
    return;
  }
  leave_core(wakers_core);
  is_in_job = true;
  std::uint32_t seen[kPostings] = {};
  std::uint64_t posted;
  do {
    posted = board.posted;
    visit_postings(seen);
  } while (linger(posted));
  is_in_job = false;
}

// Null if all are in use.
Posting* post(Job& job) {
  std::uint64_t in_use = board.in_use;
  do {
    if (!~in_use) return nullptr;
  } while (!board.in_use.compare_exchange_weak(in_use, in_use | (in_use + 1)));
  Posting& posting = postings[__builtin_ctzll(~in_use)];
  posting.job = &job;
  ++posting.serial;
  ++board.posted;
  return &posting;
}

void take_down(Posting& posting) {
  posting.job = nullptr;
  // A visitor that takes long may be waiting for this very core.
  const auto patience = Clock::now() + kAfterLastJob;
  while (posting.visitors != 0) {
    if (Clock::now() < patience)
      wait_briefly();
    else
      std::this_thread::yield();
  }
  board.last_end = Clock::now();
  board.in_use &= ~(std::uint64_t{1} << (&posting - postings));
}

}  // namespace

Threads Threads::for_work(double multiply_adds) const {
  // A helper that lingers joins in a microsecond, so much less work repays that.
  constexpr double kPerWokenThread = 1 << 19, kPerLingeringThread = 1 << 16;
  const double awake = std::min(multiply_adds / kPerLingeringThread, double(helper_count + 1));
  const double wanted = std::max(multiply_adds / kPerWokenThread, awake);
  return {Index(std::clamp(wanted, 1.0, double(count))), schedule};
}

std::optional<Index> TaskQueue::next(Index fewest_to_join) {
  for (; exhausted_ < ranges_.size(); ++exhausted_, current_ = (current_ + 1) % ranges_.size()) {
    Range& range = ranges_[current_];
    // Reading first keeps the line shared once the range is empty.
    const Index next = range.next.load(std::memory_order_relaxed);
    // Whoever takes a task from a range stays until that is empty, so the others may pass it by.
    const bool is_needed = std::exchange(has_joined_, false) || next == range.first;
    if (range.end - next < (is_needed ? 1 : fewest_to_join)) continue;
    const Index task = range.next.fetch_add(1, std::memory_order_relaxed);
    has_joined_ = task < range.end;
    if (has_joined_) return task;
  }
  return std::nullopt;
}

void run_tasks(const Threads& threads, Index tasks, const std::function<void(TaskQueue&)>& worker) {
  const Index workers = smaller(threads.count, tasks);
  if (workers <= 1) {
    TaskQueue::Range all = {0, 0, tasks};
    TaskQueue queue({&all, 1}, 0);
    return worker(queue);
  }
  Job job(threads, workers, tasks, worker);
  const bool was_in_job = std::exchange(is_in_job, true);
  Posting* posting = post(job);
  job.work(0);
  if (posting) take_down(*posting);
  is_in_job = was_in_job;
  job.rethrow();
}

}  // namespace xdnn::cpu
