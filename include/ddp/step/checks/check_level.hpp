#pragma once

#include <algorithm>
#include <cstdint>

#include "ddp/device/fingerprint.hpp"
#include "ddp/step/bucket_layout.hpp"

namespace ddp::detail {

/// Says how closely one step is checked, alike on all ranks. Most steps read only a sample of the
/// values and gradients, which moves on with each step.
struct CheckLevel {
  /// The number of steps that this trainer has begun before.
  std::int64_t step = 0;
  bool reads_all = false;

  /// A full check reads everything, and follows each gradient through each closure.
  [[nodiscard]] bool is_full_check() const { return step < 2 || step % 256 == 0; }

  /// A full check gives up its overlap. The first one keeps it, so that a test of one step sees
  /// buckets travel as they usually do.
  [[nodiscard]] bool holds_buckets_back() const { return is_full_check() && step > 0; }

  [[nodiscard]] Sampling sampling_of(const BucketLayout& layout) const {
    return is_full_check() ? Sampling{} : usual_sampling_of(layout);
  }

  /// Returns the sampling that the step would have if it were no full check.
  [[nodiscard]] Sampling usual_sampling_of(const BucketLayout& layout) const {
    constexpr std::int64_t least_read = 1 << 15;
    constexpr std::int64_t longest_period = 128;
    if (reads_all) return {};
    std::int64_t elements = 0;
    for (const Bucket& bucket : layout.buckets()) elements += bucket.size;
    const std::int64_t period = std::clamp<std::int64_t>(elements / least_read, 1, longest_period);
    return {period, step % period};
  }
};

}  // namespace ddp::detail
