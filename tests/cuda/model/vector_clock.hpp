#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

namespace cuda_model {

/// For each stream, how many of its tasks are known to come before some point. It is all that
/// CUDA promises of order: a task waits for its clock, and whatever else it touches is a race.
struct VectorClock {
  static constexpr std::size_t max_streams = 64;

  std::array<std::uint32_t, max_streams> ticks{};

  void join(const VectorClock& other) {
    for (std::size_t i = 0; i < max_streams; ++i) ticks[i] = std::max(ticks[i], other.ticks[i]);
  }

  [[nodiscard]] bool covers(const VectorClock& other) const {
    return std::equal(ticks.begin(), ticks.end(), other.ticks.begin(), std::greater_equal{});
  }
};

/// A running task, as memory sees it.
struct Actor {
  std::string name;
  int gpu = 0;
  std::size_t stream = 0;
  /// What must have run before it.
  VectorClock after;

  [[nodiscard]] std::uint32_t tick() const { return after.ticks[stream] + 1; }
};

}  // namespace cuda_model
