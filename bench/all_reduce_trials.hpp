#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <stdexcept>
#include <vector>

#include "bench/timing.hpp"

namespace bench {

/// Returns the median seconds of the slower of two ranks, as bench/peers/pytorch.py does.
///
/// Each trial writes the array anew, as a backward pass would. Otherwise a shard could stay in the
/// cache of the core that sums it. It starts when `meet` returns, which must be a tight barrier.
double time_all_reduce(std::span<float> data, const auto& meet, const auto& all_reduce,
                       const auto& max_over_ranks) {
  const std::size_t trials = std::clamp<std::size_t>((256U << 20U) / data.size_bytes(), 7, 2000);
  std::vector<double> seconds(trials + trials / 10 + 1);
  for (double& trial : seconds) {
    std::ranges::fill(data, 1.0F);
    meet();
    trial = seconds_of([&] { all_reduce(data); });
    if (data.front() != 2 || data.back() != 2) throw std::runtime_error{"a wrong sum"};
  }
  seconds.erase(seconds.begin(), seconds.end() - static_cast<std::ptrdiff_t>(trials));
  return median_of(max_over_ranks(seconds));
}

}  // namespace bench
