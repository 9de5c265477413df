#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <type_traits>
#include <vector>

#include "ddp/policy/communicator/host.hpp"

namespace test {

using Communicator = ddp::Host;

/// For a communicator that derives from it.
template <class T>
void all_reduce(Communicator& communicator, const ddp::GradientBucket<T>& bucket) {
  communicator.all_reduce(bucket.gradients);
}

/// Storage that a model owns.
template <class T>
class Array {
 public:
  explicit Array(std::size_t size) : elements_(size) {}

  /// What a visitor names.
  std::span<T> view() { return elements_; }
  std::span<T> span() { return elements_; }

 private:
  std::vector<T> elements_;
};

template <class T>
std::vector<std::remove_const_t<T>> read(std::span<T> from) {
  return {from.begin(), from.end()};
}

template <class T>
void write(std::span<T> to, const std::vector<T>& values) {
  std::ranges::copy(values, to.begin());
}

/// What a backward pass does to a gradient.
template <class T>
void add(std::span<T> to, const std::vector<T>& values) {
  for (std::size_t i = 0; i < to.size(); ++i) to[i] += values.at(i);
}

}  // namespace test
