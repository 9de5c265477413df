#pragma once

#include <cstddef>
#include <type_traits>
#include <vector>

#include <ddp/ddp.hpp>

/// Keeps an exponential moving average of a model's values on the host, starting from the values
/// after the first update. It also averages floating-point buffers, since BatchNorm's statistics
/// must match the weights.
template <class Model>
class WeightAverage {
 public:
  using Role = ddp::role::Observer;

  WeightAverage(Model& model, float decay) : model_{&model}, decay_{decay} {}

  void after_step(const ddp::FinishedStep& step) {
    if (!step.report.updated) return;
    step.with_values([&] {
      for_each_value(*model_, [&](std::size_t i, const auto& value) {
        if (i == average_.size()) average_.push_back(static_cast<float>(value));
        average_[i] += (1 - decay_) * (static_cast<float>(value) - average_[i]);
      });
    });
  }

  void copy_to(Model& other) const {
    for_each_value(
        other, [&]<class T>(std::size_t i, T& value) { value = static_cast<T>(average_.at(i)); });
  }

  /// To keep the average in a checkpoint, pass the observer as an extra.
  void visit_state(auto&& visit) { visit("average", average_); }

 private:
  static void for_each_value(Model& model, const auto& use) {
    std::size_t i = 0;
    ddp::for_each_parameter(model, [&](const auto& parameter) {
      for (auto& value : parameter.value) use(i++, value);
    });
    ddp::for_each_buffer(model, [&]<class T>(const ddp::BufferView<T>& buffer) {
      if constexpr (!std::is_integral_v<T>) {
        for (T& value : buffer.value) use(i++, value);
      }
    });
  }

  Model* model_;
  float decay_;
  std::vector<float> average_;
};
