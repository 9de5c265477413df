#pragma once

#include <array>
#include <cmath>
#include <cstddef>
#include <string_view>

#include <ddp/ddp.hpp>

/// Implements You et al., "Large Batch Optimization for Deep Learning", 2020. It steps in Adam's
/// direction, by a distance proportional to the tensor's norm.
struct Lamb {
  using Role = ddp::role::Optimizer;
  using Device = ddp::Cpu;

  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-6;
  double weight_decay = 0.01;

  static constexpr std::array<std::string_view, 2> state_names{"exp_avg", "exp_avg_sq"};

  [[nodiscard]] std::array<double, 4> coefficients(const ddp::UpdateContext& context) const {
    const auto step = static_cast<double>(context.step);
    return {context.lr, context.weight_decay ? weight_decay : 0, 1 - std::pow(beta1, step),
            1 - std::pow(beta2, step)};
  }

  template <class Tensor>
  void update_tensor(Tensor& tensor) const {
    using T = typename Tensor::Number;
    const auto [rate, decay, correction1, correction2] = tensor.coefficients;
    const auto [mean, square] = tensor.state;
    double value_squares = 0;
    double direction_squares = 0;
    for (std::size_t i = 0; i < tensor.value.size(); ++i) {
      const double grad = tensor.grad[i];
      const double value = tensor.value[i];
      mean[i] = static_cast<T>(beta1 * mean[i] + (1 - beta1) * grad);
      square[i] = static_cast<T>(beta2 * square[i] + (1 - beta2) * grad * grad);
      const double direction =
          mean[i] / correction1 / (std::sqrt(square[i] / correction2) + eps) + decay * value;
      tensor.grad[i] = static_cast<T>(direction);
      value_squares += value * value;
      direction_squares += direction * direction;
    }
    const bool has_ratio = value_squares > 0 && direction_squares > 0;
    const double step = rate * (has_ratio ? std::sqrt(value_squares / direction_squares) : 1);
    for (std::size_t i = 0; i < tensor.value.size(); ++i)
      tensor.value[i] -= static_cast<T>(step * tensor.grad[i]);
  }
};
