#pragma once

#include <cstddef>
#include <cstdint>
#include <iterator>
#include <memory>
#include <utility>
#include <vector>

#include "ddp/count.hpp"
#include "ddp/data/mixture.hpp"
#include "ddp/detail/annotations.hpp"
#include "ddp/world/world.hpp"

namespace ddp {

/// The options of a `Sampler`. They must be the same on every rank.
struct SamplerOptions {
  /// The size of the data set. Sample numbers run from 0 to `samples - 1`. A mixture leaves it 0.
  Count samples = 0;
  /// The number of samples in one step, over all ranks.
  Count global_batch = 0;
  Count seed = 0;
  /// Whether each epoch has a new random order.
  bool shuffle = true;
  /// Whether an epoch leaves out its last batch if that is short.
  bool drop_last = false;
  /// Each batch is cut into micro-batches of this many samples, and a rank gets only whole ones.
  Count micro_batch = 1;

  friend bool operator==(const SamplerOptions&, const SamplerOptions&) = default;
};

/// Consecutive samples of a global batch. The cuts do not depend on the number of ranks.
struct MicroBatch {
  std::vector<std::int64_t> ids{};
  /// The position of its first sample, counted through all epochs. It is unique, so it can seed.
  std::int64_t index = 0;

  friend bool operator==(const MicroBatch&, const MicroBatch&) = default;
};

class EvaluationPass;
class StateVisitor;

namespace detail {

class Prefetcher;
struct SamplerRecord;

/// Owns a sampler's record in its world's registry. A copied sampler has none: it only looks ahead.
struct SamplerLink {
  SamplerLink() = default;
  SamplerLink(const SamplerLink& /*other*/) {}
  SamplerLink(SamplerLink&&) = default;
  // NOLINTNEXTLINE(cert-oop54-cpp, bugprone-unhandled-self-assignment): it changes nothing.
  SamplerLink& operator=(const SamplerLink& /*other*/) { return *this; }
  SamplerLink& operator=(SamplerLink&& other) noexcept {
    if (other.record) record = std::move(other.record);
    return *this;
  }
  ~SamplerLink() = default;

  friend bool operator==(const SamplerLink& /*a*/, const SamplerLink& /*b*/) { return true; }

  std::shared_ptr<SamplerRecord> record;
};

}  // namespace detail

/// Distributes sample numbers among the ranks, epoch after epoch, in constant memory.
///
/// The global batches depend only on the options, and not on the ranks. An epoch holds each sample
/// once, so its last batch may be short. A sampler never communicates, but each step of a trainer
/// compares the ranks' samplers.
///
/// A sampler can also deal a mixture of data sets. It interleaves them evenly by weight, and goes
/// through each in epochs of that set's own. The batches of a mixture are always full.
class Sampler {
 public:
  /// Makes a sampler for this rank, at the start of epoch 0.
  DDP_DECL Sampler(const World& world, const SamplerOptions& options);

  /// Makes a sampler of a mixture. Its sample numbers run through the sets, one set after another.
  /// The options must have neither `samples` nor `drop_last`.
  DDP_DECL Sampler(const World& world, const SamplerOptions& options,
                   const std::vector<WeightedSet>& sets);

  Sampler(const World&& world, const SamplerOptions& options) = delete;
  Sampler(const World&& world, const SamplerOptions& options,
          const std::vector<WeightedSet>& sets) = delete;

  /// Returns this rank's part of the next global batch. The parts, in rank order, make up the
  /// batch. They differ in length by at most one micro-batch, and may be empty.
  [[nodiscard]] DDP_DECL std::vector<std::int64_t> next();

  /// Like `next`, but returns micro-batches. Only the last of a global batch may be short.
  [[nodiscard]] DDP_DECL std::vector<MicroBatch> next_micro_batches();

  /// Returns the epoch of the next batch, from 0. A mixture counts one for each `samples()` that it
  /// has dealt.
  [[nodiscard]] std::int64_t epoch() const { return epoch_; }
  /// Returns the number of samples in the data set, or in all sets of a mixture.
  [[nodiscard]] std::int64_t samples() const { return options_.samples; }
  /// Returns the number of samples in a full batch, over all ranks.
  [[nodiscard]] std::int64_t global_batch() const { return options_.global_batch; }

  /// Changes the batch size, and keeps the position. All ranks must call it at the same point.
  DDP_DECL void set_global_batch(Count samples);

  /// Returns a mixture's current weights, as they were given.
  [[nodiscard]] DDP_DECL std::vector<double> weights() const;
  /// Changes a mixture's weights from the next batch on. A set whose weight is 0 is switched off,
  /// and keeps its position. All ranks must call it at the same point.
  DDP_DECL void set_weights(const std::vector<double>& weights);
  /// Returns the number of samples that each set of a mixture has supplied, over all ranks.
  [[nodiscard]] DDP_DECL std::vector<std::int64_t> dealt() const;
  /// Returns the data set of a mixture's sample, and its number there. Any thread may call it.
  [[nodiscard]] DDP_DECL SampleLocation locate(std::int64_t id) const;

  /// Returns a range of this rank's parts of one whole epoch's batches, unshuffled. Nothing is
  /// padded or dropped, and all ranks get equally many parts. It does not advance this sampler.
  /// For a mixture, it holds each sample of each set once, whatever the weights are.
  [[nodiscard]] DDP_DECL EvaluationPass evaluation_pass() const;

  /// Saves or loads the position. A load also restores a batch size that was changed during the
  /// run, unless this sampler was built with another size than the one that was saved. The same
  /// rule holds for the weights of a mixture.
  DDP_DECL void visit_state(const StateVisitor& visit);

  friend bool operator==(const Sampler&, const Sampler&) = default;

 private:
  friend detail::Prefetcher;

  /// The result is unsigned, since a data set may be as large as `std::int64_t` allows.
  [[nodiscard]] DDP_DECL std::uint64_t over_all_epochs(std::int64_t position) const;
  /// Gives the first batch after a regrouping the size and the weights that it had before.
  DDP_DECL void repeat_batch_settings();
  /// Throws unless this sampler has a mixture, which the member `function` needs.
  DDP_DECL void require_mixture(const char* function) const;
  /// Moves past the next batch.
  DDP_DECL void advance();
  /// Does the same, where the mixture has already moved.
  DDP_DECL void finish_batch();
  [[nodiscard]] DDP_DECL std::int64_t batch_size() const;
  /// Returns the position at which a rank's part of the next batch starts.
  [[nodiscard]] DDP_DECL std::int64_t part_start(std::int64_t rank) const;
  DDP_DECL void end_epoch_if_exhausted();

  const World* world_;
  SamplerOptions options_;
  std::int64_t initial_batch_;
  std::int64_t epoch_ = 0;
  std::int64_t position_ = 0;
  detail::Mixture mixture_;
  detail::SamplerLink link_;
};

/// The range that `Sampler::evaluation_pass` returns. It can be iterated any number of times.
class EvaluationPass {
 public:
  /// An input iterator over this rank's part of each batch.
  class Iterator {
   public:
    using value_type = std::vector<std::int64_t>;
    using difference_type = std::ptrdiff_t;

    /// Returns the ids of this rank's samples in the current batch.
    const value_type& operator*() const { return part_; }

    /// Advances to the next batch.
    Iterator& operator++() {
      is_over_ = sampler_.epoch() > 0;
      if (!is_over_) part_ = sampler_.next();
      return *this;
    }
    /// Advances to the next batch.
    void operator++(int) { ++*this; }

    /// Returns whether the pass has ended.
    bool operator==(std::default_sentinel_t /*end*/) const { return is_over_; }

   private:
    friend EvaluationPass;

    explicit Iterator(Sampler start) : sampler_{std::move(start)}, part_{sampler_.next()} {}

    Sampler sampler_;
    value_type part_;
    bool is_over_ = false;
  };

  /// Returns an iterator at the first batch.
  [[nodiscard]] Iterator begin() const { return Iterator{start_}; }
  /// Returns the sentinel that an iterator equals after the last batch.
  [[nodiscard]] static std::default_sentinel_t end() { return {}; }

 private:
  friend Sampler;

  explicit EvaluationPass(Sampler start) : start_{std::move(start)} {}

  Sampler start_;
};

}  // namespace ddp

#if !defined(DDP_SEPARATE_COMPILATION)
#include "ddp/data/impl/sampler.ipp"
#endif
