#pragma once

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <exception>
#include <mutex>
#include <thread>

#include "ddp/data/loader.hpp"
#include "ddp/detail/posix/thread.hpp"
#include "ddp/error.hpp"
#include "ddp/world/supervisor.hpp"

namespace ddp::detail {

class Prefetcher {
 public:
  Prefetcher(Sampler& sampler, ErasedFetch fetch, const LoaderOptions& options)
      : sampler_{&sampler}, fetch_{std::move(fetch)}, options_{options} {
    if (options.threads < 1 || options.prefetch < options.threads ||
        options.prefetch > max_prefetch) {
      throw_error("a loader needs 1 <= threads <= prefetch <= ", max_prefetch,
                  ", but 'threads' is ", options.threads, " and 'prefetch' is ", options.prefetch);
    }
  }

  Prefetcher(const Prefetcher&) = delete;
  Prefetcher& operator=(const Prefetcher&) = delete;

  ~Prefetcher() {
    {
      const std::lock_guard lock{mutex_};
      is_stopping_ = true;
    }
    changed_.notify_all();
    for (std::thread& thread : threads_) thread.join();
  }

  std::shared_ptr<void> wait_for_batch() {
    Supervisor& supervisor = supervisor_of(*sampler_->world_);
    supervisor.require_unforked();
    while (std::ssize(threads_) < options_.threads) {
      threads_.reserve(threads_.size() + 1);
      threads_.push_back(start_helper_thread("ddp-loader", [this] { work(); }));
    }
    sampler_->repeat_batch_settings();
    std::unique_lock lock{mutex_};
    if (!queue_.empty() && queue_.front()->before != *sampler_) queue_.clear();
    fill_queue();
    const std::shared_ptr<Job> job = queue_.front();
    while (!changed_.wait_for(lock, std::chrono::milliseconds{20}, [&] { return job->is_done; })) {
      // A regrouping is left to the next step, which first copies the program's changes.
      if (const AbortState& abort_state = supervisor.abort_state();
          abort_state.is_aborted() && !abort_state.is_regrouping())
        supervisor.throw_if_failed();
    }
    queue_.pop_front();
    if (!job->batch) std::rethrow_exception(std::exchange(job->failure, nullptr));
    return std::move(job->batch);
  }

  void consume_batch() {
    const std::lock_guard lock{mutex_};
    sampler_->advance();
    fill_queue();
  }

 private:
  static constexpr int max_prefetch = 4096;

  struct Job {
    explicit Job(const Sampler& start) : before{start}, after{start}, ids{after.next()} {}

    Sampler before;
    Sampler after;
    std::vector<std::int64_t> ids;
    bool is_begun = false;
    bool is_done = false;
    std::shared_ptr<void> batch;
    std::exception_ptr failure;
  };

  void fill_queue() {
    while (std::ssize(queue_) < options_.prefetch) {
      queue_.push_back(std::make_shared<Job>(queue_.empty() ? *sampler_ : queue_.back()->after));
    }
    changed_.notify_all();
  }

  void work() {
    std::unique_lock lock{mutex_};
    while (!is_stopping_) {
      const auto waiting = std::find_if(queue_.begin(), queue_.end(),
                                        [](const auto& job) { return !job->is_begun; });
      if (waiting == queue_.end()) {
        changed_.wait(lock);
        continue;
      }
      // Copy the pointer, since the job may leave the queue while it runs.
      const std::shared_ptr<Job> job = *waiting;  // NOLINT(*-copy-initialization)
      job->is_begun = true;
      lock.unlock();
      run(*job);
      lock.lock();
      job->is_done = true;
      changed_.notify_all();
    }
  }

  void run(Job& job) {
    try {
      supervisor_of(*job.before.world_).gpu().make_current();
      job.batch = fetch_(job.ids, BatchContext{job.before});
    } catch (...) {
      job.failure = std::current_exception();
    }
  }

  Sampler* sampler_;
  ErasedFetch fetch_;
  LoaderOptions options_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::shared_ptr<Job>> queue_;
  bool is_stopping_ = false;
  std::vector<std::thread> threads_;
};

DDP_DECL std::shared_ptr<Prefetcher> make_prefetcher(Sampler& sampler, ErasedFetch fetch,
                                                     const LoaderOptions& options) {
  return std::make_shared<Prefetcher>(sampler, std::move(fetch), options);
}

DDP_DECL std::shared_ptr<void> wait_for_batch(Prefetcher& prefetcher) {
  return prefetcher.wait_for_batch();
}

DDP_DECL void consume_batch(Prefetcher& prefetcher) { prefetcher.consume_batch(); }

}  // namespace ddp::detail
