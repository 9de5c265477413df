#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <numeric>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <ddp/ddp.hpp>

/// Sends only the largest of each bucket's gradients, and adds the rest to the next step's
/// gradients. All other traffic goes through `Inner`, uncompressed.
template <class Inner>
class TopK : public Inner {
 public:
  TopK(ddp::World& world, double fraction) : Inner{world}, world_{&world}, fraction_{fraction} {}

  void reduce_bucket(const ddp::GradientBucket<float>& bucket) {
    if (pending_.size() <= bucket.index) pending_.resize(bucket.index + 1);
    auto& [names, unsent] = pending_[bucket.index];
    if (!std::ranges::equal(names, bucket.names)) {  // The buckets are new, or have changed.
      names.assign(bucket.names.begin(), bucket.names.end());
      unsent.clear();
    }
    unsent.resize(bucket.gradients.size());

    // The next step may have another loss scale, so what is kept has none.
    for (std::size_t i = 0; i < unsent.size(); ++i)
      unsent[i] += std::exchange(bucket.gradients[i], 0) / bucket.loss_scale;
    for (const auto [index, value] : exchange_largest(unsent))
      bucket.gradients[index] += value * bucket.loss_scale;
  }

  /// A skipped step must leave nothing behind, least of all the infinity that stopped it.
  void after_step(const ddp::StepReport& report) {
    report.updated ? kept_ = pending_ : pending_ = kept_;
  }

  void visit_state(auto&& visit) {
    visit("unsent", ddp::per_rank(kept_));
    if (visit.is_loading()) pending_ = kept_;
  }

 private:
  struct Unsent {
    std::vector<std::string> names;
    std::vector<float> gradients;

    void visit_state(auto&& visit) {
      visit("names", names);
      visit("gradients", gradients);
    }
  };

  /// The 32-bit index limits a bucket to 2^32 elements.
  struct Pick {
    std::uint32_t index = 0;
    float value = 0;
  };

  /// Takes this rank's picks out of `unsent`, and returns those of all ranks.
  std::vector<Pick> exchange_largest(std::vector<float>& unsent) {
    const double wanted = std::ceil(fraction_ * static_cast<double>(unsent.size()));
    const std::size_t count = std::min(static_cast<std::size_t>(wanted), unsent.size());
    // A NaN must be sent too, so that all ranks skip the step.
    const auto rank_of = [&](std::uint32_t i) {
      const float size = std::abs(unsent[i]);
      return std::pair{std::isnan(size) ? std::numeric_limits<float>::infinity() : size, i};
    };
    std::vector<std::uint32_t> order(unsent.size());
    std::iota(order.begin(), order.end(), 0);
    std::nth_element(order.begin(), order.begin() + static_cast<std::ptrdiff_t>(count), order.end(),
                     [&](std::uint32_t a, std::uint32_t b) { return rank_of(a) > rank_of(b); });

    std::vector<Pick> picks(count * static_cast<std::size_t>(world_->size()));
    const std::span<Pick> own = ddp::shard_of(std::span{picks}, world_->rank(), world_->size());
    for (std::size_t i = 0; i < count; ++i) own[i] = {order[i], std::exchange(unsent[order[i]], 0)};
    Inner::all_gather(picks);
    return picks;
  }

  ddp::World* world_;
  double fraction_;
  std::vector<Unsent> kept_;     // This is what was unsent after the last update.
  std::vector<Unsent> pending_;  // This includes the current step, which may be skipped.
};
