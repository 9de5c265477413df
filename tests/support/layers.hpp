#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "ddp/ddp.hpp"

#include "tests/support/noise.hpp"
#include "tests/support/platform.hpp"

namespace test {

/// A model of `Parameter`s, with a forward and a backward pass that work at every stage. Its first
/// tensor is tied, and its last is wide even if the others have 16 bits.
template <class T>
struct Layers {
  using Wide = ddp::detail::Wide<T>;

  explicit Layers(const std::vector<int>& sizes, std::int64_t seed = 0) {
    for (const int size : sizes) {
      ddp::Parameter<T>& layer = layers.emplace_back(ddp::Shape{size});
      std::ranges::copy(noise<T>(seed++, layer.value().size()), layer.value().begin());
    }
  }

  void visit_parameters(auto&& visit) {
    visit("layers", layers);
    visit("gain", gain, ddp::ParameterOptions{.weight_decay = false, .lr_scale = 2});
    visit("output", layers.front());
  }

  /// Requires that the values exist.
  [[nodiscard]] std::vector<double> values() const {
    std::vector<double> all;
    for (const ddp::Parameter<T>& layer : layers) append(layer, all);
    append(gain, all);
    return all;
  }

  /// Its gradients are whole numbers from -3 to 3, so that their sums are exact. The values that it
  /// sees on its way forward are added to `seen`.
  ddp::Loss pass(std::int64_t sample, ddp::Backward& backward, std::vector<double>& seen) {
    for (ddp::Parameter<T>& layer : layers) {
      const ddp::ValueGuard guard = backward.use(layer);
      append(layer, seen);
    }
    const auto differentiate = [&]<class U>(ddp::Parameter<U>& tensor) {
      const ddp::ValueGuard guard = backward.use(tensor);
      std::vector<U> gradient;
      for (const float x : noise(100 * sample + tensor.size(), tensor.value().size())) {
        gradient.push_back(std::trunc(3.9F * x) * backward.loss_scale());
      }
      add(tensor.grad(), gradient);
      backward.ready(tensor);
    };
    differentiate(gain);
    for (std::size_t i = layers.size(); i-- > 0;) differentiate(layers[i]);
    return {.sum = static_cast<double>(sample), .count = 1};
  }

  std::vector<ddp::Parameter<T>> layers;
  ddp::Parameter<Wide> gain{{5}};

 private:
  static void append(const auto& tensor, std::vector<double>& to) {
    for (const Wide x : read(tensor.value())) to.push_back(x);
  }
};

}  // namespace test
