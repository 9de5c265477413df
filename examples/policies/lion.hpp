#pragma once

#include <array>
#include <string_view>

#include <ddp/policy/optimizer/concept.hpp>

/// Chen et al., "Symbolic Discovery of Optimization Algorithms", 2023.
struct Lion {
  using Role = ddp::role::Optimizer;

  double lr = 1e-4;
  double beta1 = 0.9;
  double beta2 = 0.99;
  double weight_decay = 0;

  static constexpr std::array<std::string_view, 1> state_names{"exp_avg"};

  [[nodiscard]] std::array<double, 4> coefficients(const ddp::UpdateContext& context) const {
    return {context.lr, context.weight_decay ? context.lr * weight_decay : 0, 1 - beta1, 1 - beta2};
  }

  DDP_RULE static void update(auto& element) {
    const auto& [rate, decay, blend1, blend2] = element.coefficients;
    auto& [average] = element.state;
    const auto trend = average + (element.grad - average) * blend1;
    element.value -= element.value * decay + select(trend > 0, rate, select(trend < 0, -rate, 0));
    average += (element.grad - average) * blend2;
  }
};
