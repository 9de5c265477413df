#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "ddp/count.hpp"
#include "ddp/data/sampler.hpp"
#include "ddp/detail/annotations.hpp"

namespace ddp {

/// How far ahead a `Loader` fetches, and on how many threads.
struct LoaderOptions {
  /// The most batches that are fetched, or being fetched, ahead of the training loop.
  Count prefetch = 2;
  /// With more than one thread, the function runs concurrently. The batches keep their order.
  Count threads = 1;
};

/// Describes the batch that a loader's function is fetching.
class BatchContext {
 public:
  /// Returns the epoch of the batch, from 0.
  [[nodiscard]] std::int64_t epoch() const { return start_.epoch(); }
  /// Returns the batch's samples as `Sampler::next_micro_batches` gives them.
  [[nodiscard]] std::vector<MicroBatch> micro_batches() const {
    return Sampler{start_}.next_micro_batches();
  }

 private:
  friend detail::Prefetcher;

  explicit BatchContext(Sampler start) : start_{std::move(start)} {}

  Sampler start_;
};

namespace detail {

using SampleIds = const std::vector<std::int64_t>&;

template <class F>
concept FetchFunction =
    std::invocable<F&, SampleIds> || std::invocable<F&, SampleIds, const BatchContext&>;

template <FetchFunction F>
auto fetch_batch(F& function, SampleIds ids, const BatchContext& context) {
  if constexpr (std::invocable<F&, SampleIds, const BatchContext&>) {
    return function(ids, context);
  } else {
    return function(ids);
  }
}

/// A loader's function, with the type of its batches erased.
using ErasedFetch = std::function<std::shared_ptr<void>(SampleIds, const BatchContext&)>;

/// A `Prefetcher` holds a loader's threads and its queue.
DDP_DECL std::shared_ptr<Prefetcher> make_prefetcher(Sampler& sampler, ErasedFetch fetch,
                                                     const LoaderOptions& options);
/// Removes the next batch from the queue, and returns it or rethrows its failure.
DDP_DECL std::shared_ptr<void> wait_for_batch(Prefetcher& prefetcher);
/// Advances the sampler past that batch.
DDP_DECL void consume_batch(Prefetcher& prefetcher);

}  // namespace detail

/// Runs `function(ids)` or `function(ids, context)` on a sampler's coming batches, on threads of
/// its own. If the rank has selected a GPU, it is current on those threads.
///
/// It looks ahead with a copy, and advances the sampler only as batches are consumed. So a
/// checkpoint of either holds the position of the training loop. If something else moves the
/// sampler, such as a `load`, prefetched batches are dropped. The sampler must outlive the loader.
template <detail::FetchFunction Function>
class Loader {
 public:
  using Batch =
      decltype(detail::fetch_batch(std::declval<Function&>(), {}, std::declval<BatchContext>()));

  /// Makes a loader that calls `function` to fetch each of the sampler's batches.
  Loader(Sampler& sampler, Function function, const LoaderOptions& options = {})
      : sampler_{&sampler}, function_{std::move(function)} {
    const auto fetch = [this](detail::SampleIds ids, const BatchContext& context) {
      return std::make_shared<Batch>(detail::fetch_batch(function_, ids, context));
    };
    prefetcher_ = detail::make_prefetcher(sampler, fetch, options);
  }

  Loader(const Loader&) = delete;
  Loader& operator=(const Loader&) = delete;

  /// Waits for the calls of the function that have begun.
  ~Loader() = default;

  /// Returns the next batch. If the function threw on it, this rethrows the exception and does not
  /// consume the batch: the next call fetches it again, unless `sampler.next()` has skipped it.
  [[nodiscard]] Batch next() {
    // NOLINTNEXTLINE(misc-const-correctness): it is moved out.
    Batch batch = std::move(*static_cast<Batch*>(detail::wait_for_batch(*prefetcher_).get()));
    detail::consume_batch(*prefetcher_);
    return batch;
  }

  /// Saves or loads the sampler.
  void visit_state(const StateVisitor& visit) { sampler_->visit_state(visit); }

 private:
  Sampler* sampler_;
  Function function_;
  std::shared_ptr<detail::Prefetcher> prefetcher_;  // It is last, so that its threads stop first.
};

}  // namespace ddp

#if !defined(DDP_SEPARATE_COMPILATION)
#include "ddp/data/impl/loader.ipp"
#endif
