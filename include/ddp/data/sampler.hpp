#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "ddp/count.hpp"
#include "ddp/data/permutation.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/error.hpp"
#include "ddp/world/sampler_registry.hpp"
#include "ddp/world/world.hpp"

namespace ddp {

struct SamplerOptions {
  /// The size of the data set. Sample numbers run from 0 to `samples - 1`.
  Count samples = 0;
  /// The samples in one step, over all ranks.
  Count global_batch = 0;
  Count seed = 0;
  /// Whether each epoch has a new random order.
  bool shuffle = true;
  /// Whether an epoch leaves out its last batch if that is short.
  bool drop_last = false;
  /// Each batch is cut into micro-batches of this many samples, which are dealt out whole.
  Count micro_batch = 1;

  friend bool operator==(const SamplerOptions&, const SamplerOptions&) = default;
};

/// Some samples of a batch. It is the same on any number of ranks.
struct MicroBatch {
  std::vector<std::int64_t> ids{};
  /// For seeding. No other of the run has it: it is the place of its first sample, counted through
  /// all epochs.
  std::int64_t index = 0;

  friend bool operator==(const MicroBatch&, const MicroBatch&) = default;
};

class EvaluationPass;
class Sampler;

namespace detail {

/// A sampler's record in its world's registry. A copy has none, since it only looks ahead.
struct SamplerRecord {
  SamplerRecord() = default;
  SamplerRecord(const SamplerRecord& /*other*/) {}
  SamplerRecord(SamplerRecord&&) = default;
  // NOLINTNEXTLINE(cert-oop54-cpp, bugprone-unhandled-self-assignment): it changes nothing.
  SamplerRecord& operator=(const SamplerRecord& /*other*/) { return *this; }
  SamplerRecord& operator=(SamplerRecord&& other) noexcept {
    if (other.record) record = std::move(other.record);
    return *this;
  }
  ~SamplerRecord() = default;

  friend bool operator==(const SamplerRecord& /*a*/, const SamplerRecord& /*b*/) { return true; }

  std::shared_ptr<SamplerRegistry::Record> record;
};

struct SamplerAccess;

}  // namespace detail

/// Deals sample numbers to the ranks, epoch after epoch, in constant memory.
///
/// The global batches depend only on the options, which must be the same on every rank. An epoch
/// holds each sample once, so its last batch may be short. A sampler never communicates, but each
/// step of a trainer compares the ranks' samplers.
class Sampler {
 public:
  Sampler(const World& world, const SamplerOptions& options)
      : world_{&world}, options_{options}, initial_batch_{options.global_batch} {
    detail::require_at_least(1, options.samples, "a sampler", "samples");
    detail::require_at_least(1, options.micro_batch, "a sampler", "micro_batch");
    set_global_batch(options.global_batch);
    link_.record = registry().add(detail::concat(
        "a sampler of ", options.samples, " samples with the seed ", options.seed,
        options.shuffle ? "" : ", unshuffled", options.drop_last ? ", with drop_last" : ""));
  }

  Sampler(const World&& world, const SamplerOptions& options) = delete;

  /// This rank's part of the next global batch. The parts, in rank order, make up the batch. They
  /// differ in length by at most one micro-batch, and may be empty.
  [[nodiscard]] std::vector<std::int64_t> next() {
    repeat_batch_size();
    const std::int64_t first = part_start(world_->rank());
    const std::int64_t last = part_start(world_->rank() + 1);

    const detail::Permutation order{static_cast<std::uint64_t>(options_.samples),
                                    detail::mix_bits(static_cast<std::uint64_t>(options_.seed)) +
                                        static_cast<std::uint64_t>(epoch_)};
    std::vector<std::int64_t> part;
    part.reserve(static_cast<std::size_t>(last - first));
    for (std::int64_t i = first; i < last; ++i) {
      part.push_back(
          options_.shuffle ? static_cast<std::int64_t>(order(static_cast<std::uint64_t>(i))) : i);
    }

    advance();
    return part;
  }

  /// The same part, as its micro-batches. Only the last of a batch may be short.
  [[nodiscard]] std::vector<MicroBatch> next_micro_batches() {
    repeat_batch_size();
    const std::uint64_t first = over_all_epochs(part_start(world_->rank()));
    std::vector<MicroBatch> pieces;
    for (std::uint64_t place = first; const std::int64_t id : next()) {
      if (pieces.empty() || std::ssize(pieces.back().ids) == options_.micro_batch)
        pieces.push_back({.index = static_cast<std::int64_t>(place)});
      pieces.back().ids.push_back(id);
      ++place;
    }
    return pieces;
  }

  /// The epoch of the next batch, from 0.
  [[nodiscard]] std::int64_t epoch() const { return epoch_; }
  [[nodiscard]] std::int64_t samples() const { return options_.samples; }
  [[nodiscard]] std::int64_t global_batch() const { return options_.global_batch; }

  /// Call it alike on all ranks. The epoch goes on where it was.
  void set_global_batch(Count samples) {
    detail::require_at_least(1, samples, "a sampler", "global_batch");
    if (options_.drop_last && samples > options_.samples) {
      detail::throw_error("a sampler with 'drop_last' needs a whole batch of ", samples,
                          " samples, but there are ", options_.samples);
    }
    options_.global_batch = samples;
    end_epoch_if_spent();
  }

  /// This rank's parts of the batches of one whole epoch, unshuffled, as a range. Nothing is padded
  /// or dropped, and all ranks get equally many parts. It does not move this sampler.
  [[nodiscard]] EvaluationPass evaluation_pass() const;

  /// A checkpoint keeps the position. It also keeps a batch size that was changed on the way,
  /// unless the sampler that loads it was built with another than the one that saved it.
  void visit_state(auto&& visit) {
    visit.expect("samples", options_.samples);
    visit.expect("seed", options_.seed);
    visit.expect("shuffle", options_.shuffle ? 1 : 0);
    visit.expect("drop_last", options_.drop_last ? 1 : 0);
    Count initial_batch = initial_batch_;
    Count batch = options_.global_batch;
    visit("initial_global_batch", initial_batch);
    visit("global_batch", batch);
    visit("epoch", epoch_);
    visit("position", position_);
    if (!visit.is_loading()) return;
    if (position_ < 0 || position_ >= options_.samples)
      detail::throw_error("a sampler cannot be at position ", position_);
    set_global_batch(initial_batch == initial_batch_ ? batch : options_.global_batch);
  }

  friend bool operator==(const Sampler&, const Sampler&) = default;

 private:
  friend detail::SamplerAccess;

  [[nodiscard]] detail::SamplerRegistry& registry() const {
    return detail::supervisor_of(*world_).samplers();
  }

  /// The result has no sign, since a data set may be as large as its type allows.
  [[nodiscard]] std::uint64_t over_all_epochs(std::int64_t position) const {
    return static_cast<std::uint64_t>(epoch_) * static_cast<std::uint64_t>(options_.samples) +
           static_cast<std::uint64_t>(position);
  }

  /// The first batch after a regrouping has the size that it had when it was first dealt.
  void repeat_batch_size() {
    if (!link_.record) return;
    if (const auto size = registry().take_batch_size(*link_.record, initial_batch_))
      set_global_batch(*size);
  }

  /// Moves past the next batch.
  void advance() {
    const std::int64_t before = (part_start(world_->rank()) - position_) / options_.micro_batch;
    position_ += batch_size();
    end_epoch_if_spent();
    if (!link_.record) return;
    registry().note_batch(
        *link_.record,
        {{link_.record->order, static_cast<std::int64_t>(over_all_epochs(position_)),
          global_batch(), !options_.shuffle && position_ == 0 ? 1 : 0, initial_batch_},
         options_.micro_batch,
         before});
  }

  [[nodiscard]] std::int64_t batch_size() const {
    return std::min<std::int64_t>(options_.global_batch, options_.samples - position_);
  }

  /// The position at which a rank's part of the next batch starts.
  [[nodiscard]] std::int64_t part_start(std::int64_t rank) const {
    const std::int64_t pieces = (batch_size() - 1) / options_.micro_batch + 1;
    const std::int64_t before =
        pieces / world_->size() * rank + std::min(rank, pieces % world_->size());
    return position_ + (before < pieces ? before * options_.micro_batch : batch_size());
  }

  void end_epoch_if_spent() {
    if (options_.samples - position_ >= (options_.drop_last ? global_batch() : 1)) return;
    position_ = 0;
    ++epoch_;
  }

  const World* world_;
  SamplerOptions options_;
  std::int64_t initial_batch_;
  std::int64_t epoch_ = 0;
  std::int64_t position_ = 0;
  detail::SamplerRecord link_;
};

/// The range that `Sampler::evaluation_pass` returns. It can be walked any number of times.
class EvaluationPass {
 public:
  class Iterator {
   public:
    using value_type = std::vector<std::int64_t>;
    using difference_type = std::ptrdiff_t;

    const value_type& operator*() const { return part_; }

    Iterator& operator++() {
      is_over_ = sampler_.epoch() > 0;
      if (!is_over_) part_ = sampler_.next();
      return *this;
    }
    void operator++(int) { ++*this; }

    bool operator==(std::default_sentinel_t /*end*/) const { return is_over_; }

   private:
    friend EvaluationPass;

    explicit Iterator(Sampler start) : sampler_{std::move(start)}, part_{sampler_.next()} {}

    Sampler sampler_;
    value_type part_;
    bool is_over_ = false;
  };

  [[nodiscard]] Iterator begin() const { return Iterator{start_}; }
  [[nodiscard]] static std::default_sentinel_t end() { return {}; }

 private:
  friend Sampler;

  explicit EvaluationPass(Sampler start) : start_{std::move(start)} {}

  Sampler start_;
};

/// What a loader needs of its sampler.
struct detail::SamplerAccess {
  static Supervisor& supervisor(const Sampler& sampler) { return supervisor_of(*sampler.world_); }
  static void repeat_batch_size(Sampler& sampler) { sampler.repeat_batch_size(); }
  static void advance(Sampler& sampler) { sampler.advance(); }
};

inline EvaluationPass Sampler::evaluation_pass() const {
  Sampler start = *this;
  start.options_.shuffle = start.options_.drop_last = false;
  start.epoch_ = start.position_ = 0;
  return EvaluationPass{start};
}

}  // namespace ddp
