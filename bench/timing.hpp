#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <vector>

namespace bench {

/// The time that `work()` takes.
double seconds_of(const auto& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>{std::chrono::steady_clock::now() - start}.count();
}

inline double median_of(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

/// Returns the median result of `trial()` after a few warm-up trials, as bench/peers/pytorch.py
/// does.
double median_of_trials(const auto& trial, std::size_t trials = 21) {
  for (std::size_t i = 0; i <= trials / 10; ++i) trial();
  std::vector<double> results(trials);
  std::ranges::generate(results, trial);
  return median_of(results);
}

}  // namespace bench
