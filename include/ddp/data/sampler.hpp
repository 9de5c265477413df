#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "ddp/count.hpp"
#include "ddp/data/permutation.hpp"
#include "ddp/error.hpp"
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
};

/// Deals sample numbers to the ranks, epoch after epoch, in constant memory.
///
/// The global batches depend only on the options, which must be the same on every rank. An epoch
/// holds each sample once, so its last batch may be short. A sampler never communicates.
class Sampler {
 public:
  Sampler(const World& world, const SamplerOptions& options) : world_{&world}, options_{options} {
    if (options.samples < 1) throw_not_positive("samples", options.samples);
    if (options.global_batch < 1) throw_not_positive("global_batch", options.global_batch);
  }

  /// This rank's part of the next global batch. The parts, in rank order, make up the batch. They
  /// differ in length by at most one, and may be empty.
  [[nodiscard]] std::vector<std::int64_t> next() {
    const auto batch = std::min<std::int64_t>(options_.global_batch, options_.samples - position_);
    const std::int64_t first = position_ + part_start(batch, world_->rank());
    const std::int64_t last = position_ + part_start(batch, world_->rank() + 1);

    const detail::Permutation order{
        static_cast<std::uint64_t>(options_.samples),
        detail::mix_bits(static_cast<std::uint64_t>(options_.seed)) + epoch_};
    std::vector<std::int64_t> part;
    part.reserve(static_cast<std::size_t>(last - first));
    for (std::int64_t i = first; i < last; ++i) {
      part.push_back(
          options_.shuffle ? static_cast<std::int64_t>(order(static_cast<std::uint64_t>(i))) : i);
    }

    position_ += batch;
    if (position_ == options_.samples) {
      position_ = 0;
      ++epoch_;
    }
    return part;
  }

 private:
  [[noreturn]] static void throw_not_positive(const char* option, Count value) {
    detail::throw_error("a sampler's '", option, "' must be at least 1, not ", value);
  }

  [[nodiscard]] std::int64_t part_start(std::int64_t batch, std::int64_t rank) const {
    return batch / world_->size() * rank + std::min(rank, batch % world_->size());
  }

  const World* world_;
  SamplerOptions options_;
  std::uint64_t epoch_ = 0;
  std::int64_t position_ = 0;
};

}  // namespace ddp
