#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <exception>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/posix/thread.hpp"
#include "ddp/detail/scoped_timer.hpp"
#include "ddp/world/stall_timer.hpp"

namespace ddp::detail {

/// A thread that runs tasks in the order in which they were submitted.
class Worker {
 public:
  using Task = FunctionRef<void()>;

  /// Without a thread, the tasks run when they are awaited, on the thread that waits.
  explicit Worker(bool has_thread = true) {
    if (has_thread) thread_ = start_helper_thread("ddp-reduce", [this] { run(); });
  }
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  ~Worker() {
    {
      const std::lock_guard lock{mutex_};
      stopping_ = true;
    }
    submitted_.notify_one();
    if (thread_.joinable()) thread_.join();
  }

  /// Queues a task, which must live until `drain` returns. Tasks are numbered from 0 since the last
  /// `drain`.
  void submit(Task task) {
    {
      const std::lock_guard lock{mutex_};
      queue_.push_back(task);
    }
    submitted_.notify_one();
  }

  /// Waits for one task, and throws if any has failed.
  void await(std::size_t number) {
    std::unique_lock lock{mutex_};
    await_count(lock, number + 1);
    if (failure_) std::rethrow_exception(failure_);
  }

  /// Waits for all tasks, and returns the first exception. Tasks after that one were dropped.
  std::exception_ptr drain() {
    std::unique_lock lock{mutex_};
    await_count(lock, queue_.size());
    queue_.clear();  // It keeps its capacity, so later steps allocate nothing.
    done_ = 0;
    return std::exchange(failure_, nullptr);
  }

 private:
  using Lock = std::unique_lock<std::mutex>;

  void await_count(Lock& lock, std::size_t count) {
    const ScopedTimer timer{Activity::waiting};
    awaited_by_ = std::this_thread::get_id();
    while (done_ < count) thread_.joinable() ? progressed_.wait(lock) : run_next(lock);
    awaited_by_ = std::thread::id{};
  }

  void run() {
    StallTimer::awaited_by = &awaited_by_;
    for (Lock lock{mutex_};; run_next(lock)) {
      submitted_.wait(lock, [&] { return stopping_ || done_ < queue_.size(); });
      if (stopping_) return;
    }
  }

  void run_next(Lock& lock) {
    if (!failure_) {
      const Task task = queue_[done_];
      lock.unlock();
      std::exception_ptr failure = attempt(task);
      lock.lock();
      failure_ = std::move(failure);
    }
    ++done_;
    progressed_.notify_all();
  }

  static std::exception_ptr attempt(Task task) {
    try {
      task();
      return nullptr;
    } catch (...) {
      return std::current_exception();
    }
  }

  std::mutex mutex_;
  std::condition_variable submitted_;
  std::condition_variable progressed_;
  std::vector<Task> queue_;
  std::size_t done_ = 0;
  std::exception_ptr failure_;
  bool stopping_ = false;
  std::atomic<std::thread::id> awaited_by_;
  std::thread thread_;
};

}  // namespace ddp::detail
