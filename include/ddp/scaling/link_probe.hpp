#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

#include "ddp/detail/clock.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/policy/bucket/concept.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// Times all-reduces, to find their fixed cost and their cost a byte.
class LinkProbe {
 public:
  /// It must have finished when it returns.
  using AllReduce = FunctionRef<void(std::span<float>)>;

  /// Less room than this is too little for a fast link, and more than that tells nothing new.
  static constexpr std::size_t least_bytes = std::size_t{1} << 20U;
  static constexpr std::size_t most_bytes = std::size_t{64} << 20U;

  /// `room` is zero, and stays so.
  LinkProbe(World& world, std::span<float> room, AllReduce all_reduce)
      : world_{&world}, room_{room}, all_reduce_{all_reduce} {}

  /// Collective, with the same result on every rank. The messages grow until they are long enough
  /// to time, so it takes less than a second unless the latency is high.
  [[nodiscard]] ReductionCost measure() const {
    const Seconds latency = time_of(smallest);
    std::size_t size = std::min(first_large, room_.size());
    Seconds time = time_of(size);
    while (size < room_.size() && time < std::max(long_enough, 10 * latency)) {
      size = std::min(4 * size, room_.size());
      time = time_of(size);
    }
    const Seconds on_the_way = std::max(time - latency, time / 10);
    return {latency, static_cast<double>(size * sizeof(float)) / on_the_way.count()};
  }

 private:
  static constexpr std::size_t smallest = 16;
  static constexpr std::size_t first_large = 4096;
  static constexpr Seconds long_enough{0.02};

  /// The median of calls that follow each other at once, as buckets do. The first ones use up
  /// whatever burst a limited link allows.
  [[nodiscard]] Seconds time_of(std::size_t size) const {
    std::vector<Seconds> times(5);
    all_reduce_(room_.first(size));
    for (Seconds& time : times) {
      const Stopwatch stopwatch;
      all_reduce_(room_.first(size));
      time = stopwatch.elapsed();
    }
    return Seconds{world_->max(median_of(times).count())};
  }

  World* world_;
  std::span<float> room_;
  AllReduce all_reduce_;
};

}  // namespace ddp::detail
