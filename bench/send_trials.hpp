#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <stdexcept>

#include "bench/timing.hpp"

namespace bench {

/// Returns the median seconds in which an array passes from one of two ranks to the other.
///
/// Each rank sends back the array that it has just received, so no copy finds its source in the
/// cache of the receiver's core. A trial of a small array has many round trips, since reading the
/// clock takes a good part of one.
double time_send(std::span<float> data, int rank, const auto& send, const auto& receive) {
  const std::size_t trips = std::clamp<std::size_t>((256U << 10U) / data.size_bytes(), 1, 50);
  const std::size_t trials = std::clamp<std::size_t>((256U << 20U) / data.size_bytes(), 7, 200);
  float stamp = 0;
  const auto pass_from = [&](int sender) {
    ++stamp;
    if (rank == sender) {
      data.front() = data.back() = stamp;
      return send(data);
    }
    receive(data);
    if (data.front() != stamp || data.back() != stamp) throw std::runtime_error{"a wrong array"};
  };
  const auto trial = [&] {
    return seconds_of([&] {
      for (std::size_t trip = 0; trip < trips; ++trip) {
        pass_from(0);
        pass_from(1);
      }
    });
  };
  return median_of_trials(trial, trials) / static_cast<double>(2 * trips);
}

}  // namespace bench
