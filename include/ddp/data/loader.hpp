#pragma once

#include <algorithm>
#include <chrono>
#include <concepts>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "ddp/count.hpp"
#include "ddp/data/sampler.hpp"
#include "ddp/detail/posix/thread.hpp"
#include "ddp/error.hpp"
#include "ddp/world/world.hpp"

namespace ddp {

struct LoaderOptions {
  /// The most batches that are fetched, or being fetched, ahead of the training loop.
  Count prefetch = 2;
  /// With more than one, the function runs on several at once. The order of the batches stays.
  Count threads = 1;
};

class BatchContext;

namespace detail {
/// `start` is about to give the batch.
inline BatchContext context_at(const Sampler& start);
}  // namespace detail

/// What a loader's function may be told beside the sample numbers.
class BatchContext {
 public:
  [[nodiscard]] std::int64_t epoch() const { return start_.epoch(); }
  /// The same samples, as `Sampler::next_micro_batches` gives them.
  [[nodiscard]] std::vector<MicroBatch> micro_batches() const {
    return Sampler{start_}.next_micro_batches();
  }

 private:
  friend BatchContext detail::context_at(const Sampler& start);

  explicit BatchContext(Sampler start) : start_{std::move(start)} {}

  Sampler start_;
};

namespace detail {

inline BatchContext context_at(const Sampler& start) { return BatchContext{start}; }

using SampleIds = const std::vector<std::int64_t>&;

template <class F>
concept FetchFunction =
    std::invocable<F&, SampleIds> || std::invocable<F&, SampleIds, const BatchContext&>;

/// `start` is about to give `ids`.
template <FetchFunction F>
auto fetch_batch(F& function, SampleIds ids, const Sampler& start) {
  if constexpr (std::invocable<F&, SampleIds, const BatchContext&>) {
    return function(ids, context_at(start));
  } else {
    return function(ids);
  }
}

}  // namespace detail

/// Runs `function(ids)` or `function(ids, context)` on a sampler's coming batches, on threads of
/// its own. If the rank has selected a GPU, it is current on those threads.
///
/// It looks ahead with a copy, and moves the sampler itself only as batches are consumed. So a
/// checkpoint of either holds the position of the training loop. If something else moves the
/// sampler, such as a `load`, what was fetched is dropped. The sampler must outlive the loader.
template <detail::FetchFunction Function>
class Loader {
 public:
  using Batch =
      decltype(detail::fetch_batch(std::declval<Function&>(), {}, std::declval<Sampler>()));

  Loader(Sampler& sampler, Function function, const LoaderOptions& options = {})
      : sampler_{&sampler}, function_{std::move(function)}, options_{options} {
    if (options.threads < 1 || options.prefetch < options.threads ||
        options.prefetch > max_prefetch) {
      detail::throw_error("a loader needs 1 <= threads <= prefetch <= ", max_prefetch,
                          ", but 'threads' is ", options.threads, " and 'prefetch' is ",
                          options.prefetch);
    }
  }

  Loader(const Loader&) = delete;
  Loader& operator=(const Loader&) = delete;

  /// Waits for the calls of the function that have begun.
  ~Loader() {
    {
      const std::lock_guard lock{mutex_};
      is_stopping_ = true;
    }
    changed_.notify_all();
    for (std::thread& thread : threads_) thread.join();
  }

  /// The next batch. If the function threw on it, this rethrows that, and the batch is not
  /// consumed: the next call fetches it again, unless `sampler.next()` has skipped it.
  [[nodiscard]] Batch next() {
    while (std::ssize(threads_) < options_.threads) {
      threads_.reserve(threads_.size() + 1);
      threads_.push_back(detail::start_helper_thread("ddp-loader", [this] { work(); }));
    }
    detail::SamplerAccess::repeat_batch_size(*sampler_);
    detail::Supervisor& supervisor = detail::SamplerAccess::supervisor(*sampler_);
    std::unique_lock lock{mutex_};
    if (!queue_.empty() && queue_.front()->before != *sampler_) queue_.clear();
    fill_queue();
    const std::shared_ptr<Job> job = queue_.front();
    while (!changed_.wait_for(lock, std::chrono::milliseconds{20}, [&] { return job->is_done; })) {
      // A regrouping waits for the next step, which keeps what the program did since the last.
      if (const detail::AbortState& abort_state = supervisor.abort_state();
          abort_state.is_settled() && !abort_state.is_regrouping())
        supervisor.throw_if_failed();
    }
    queue_.pop_front();
    std::optional<Batch>& batch = job->batch;
    if (!batch) std::rethrow_exception(std::exchange(job->failure, nullptr));
    Batch result = std::move(*batch);  // NOLINT(misc-const-correctness): it is moved out.
    detail::SamplerAccess::advance(*sampler_);
    fill_queue();
    return result;
  }

  void visit_state(auto&& visit) { sampler_->visit_state(visit); }

 private:
  static constexpr int max_prefetch = 4096;

  struct Job {
    explicit Job(const Sampler& start) : before{start}, after{start}, ids{after.next()} {}

    Sampler before;
    Sampler after;
    std::vector<std::int64_t> ids;
    bool is_begun = false;
    bool is_done = false;
    std::optional<Batch> batch;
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
      // A copy, since it may leave the queue meanwhile.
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
      detail::SamplerAccess::supervisor(job.before).gpu().make_current();
      job.batch.emplace(detail::fetch_batch(function_, job.ids, job.before));
    } catch (...) {
      job.failure = std::current_exception();
    }
  }

  Sampler* sampler_;
  Function function_;
  LoaderOptions options_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::shared_ptr<Job>> queue_;
  bool is_stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace ddp
