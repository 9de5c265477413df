#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

#include "ddp/detail/clock.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/policy/buckets.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// Times all-reduces, to find their latency and their bandwidth.
class LinkProbe {
 public:
  /// Runs an all-reduce, and returns only when it has finished.
  using AllReduce = FunctionRef<void(std::span<float>)>;

  /// A smaller buffer cannot measure a fast link, and a larger one does not improve the result.
  static constexpr std::size_t least_bytes = std::size_t{1} << 20U;
  static constexpr std::size_t most_bytes = std::size_t{64} << 20U;

  /// Requires that `buffer` holds zeros, which the sums leave unchanged.
  LinkProbe(World& world, std::span<float> buffer, AllReduce all_reduce)
      : world_{&world}, buffer_{buffer}, all_reduce_{all_reduce} {}

  /// Collective, with the same result on every rank. The messages grow until they are long enough
  /// to time, so it takes less than a second unless the latency is high.
  [[nodiscard]] ReductionCost measure() const {
    const Seconds latency = time_of(smallest);
    std::size_t size = std::min(first_large, buffer_.size());
    Seconds time = time_of(size);
    while (size < buffer_.size() && time < std::max(long_enough, 10 * latency)) {
      size = std::min(4 * size, buffer_.size());
      time = time_of(size);
    }
    const Seconds transfer_time = std::max(time - latency, time / 10);
    return {latency, static_cast<double>(size * sizeof(float)) / transfer_time.count()};
  }

 private:
  static constexpr std::size_t smallest = 16;
  static constexpr std::size_t first_large = 4096;
  static constexpr Seconds long_enough{0.02};

  /// Returns the median time of calls that follow each other at once, as buckets do. The first
  /// calls use up any burst that a rate-limited link allows.
  [[nodiscard]] Seconds time_of(std::size_t size) const {
    std::vector<Seconds> times(5);
    all_reduce_(buffer_.first(size));
    for (Seconds& time : times) {
      const Stopwatch stopwatch;
      all_reduce_(buffer_.first(size));
      time = stopwatch.elapsed();
    }
    return Seconds{world_->max(median_of(times).count())};
  }

  World* world_;
  std::span<float> buffer_;
  AllReduce all_reduce_;
};

}  // namespace ddp::detail
