// A thread pool that does whatever XLA's may.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

#include "host/allocations.h"

namespace checks {

class Pool {
 public:
  enum class Timing {
    kThreads,  // As soon as one of the pool's threads is free.
    kInline,   // At once, on the thread that schedules.
    kLate,     // After the handler has returned and its buffers are gone.
  };

  Pool(int size, Timing timing) : size(size), timing(timing) {
    for (int i = 0; timing == Timing::kThreads && i < size; ++i)
      threads_.emplace_back([this] { serve(); });
  }

  ~Pool() {
    std::unique_lock lock(mutex_);
    closed_ = true;
    lock.unlock();
    changed_.notify_all();
    for (std::thread& thread : threads_) thread.join();
    serve();
  }

  void schedule(void (*function)(void*), void* data) {
    if (timing == Timing::kInline) return function(data);
    const InHandler no(false);
    std::unique_lock lock(mutex_);
    tasks_.push_back({function, data});
    lock.unlock();
    changed_.notify_one();
    // On a busy machine the caller would otherwise finish alone.
    std::this_thread::yield();
  }

  const int size;
  const Timing timing;

 private:
  struct Task {
    void (*function)(void*);
    void* data;
  };

  void serve() {
    while (true) {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [this] { return closed_ || !tasks_.empty(); });
      if (tasks_.empty()) return;
      const Task task = tasks_.front();
      tasks_.pop_front();
      lock.unlock();
      const InHandler yes(true);
      task.function(task.data);
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Task> tasks_;
  std::vector<std::thread> threads_;
  bool closed_ = false;
};

}  // namespace checks
