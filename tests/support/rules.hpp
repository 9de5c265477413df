#pragma once

#include <array>
#include <string_view>

#include "ddp/detail/annotations.hpp"
#include "ddp/policy/optimizer/concept.hpp"
#include "ddp/policy/role.hpp"

/// Optimizers as users write them.
namespace test {

/// Uses the operations that the shipped rules do not.
struct EveryOperation {
  using Role = ddp::role::Optimizer;
  double lr = 1;
  static constexpr std::array<std::string_view, 1> state_names{"peak"};

  [[nodiscard]] static std::array<double, 2> coefficients(const ddp::UpdateContext& /*context*/) {
    return {0.3, 7};
  }

  DDP_RULE static void update(auto& element) {
    const auto& [limit, divisor] = element.coefficients;
    auto& [peak] = element.state;
    peak = max(peak * 0.9, abs(element.grad));
    element.value -= select(element.grad > 0, min(peak, limit), -peak) / divisor;
  }
};

/// Keeps no state.
struct Descent {
  using Role = ddp::role::Optimizer;
  double lr = 1;
  static constexpr std::array<std::string_view, 0> state_names{};

  static std::array<double, 1> coefficients(const ddp::UpdateContext& context) {
    return {context.lr};
  }

  DDP_RULE static void update(auto& element) {
    element.value -= element.coefficients[0] * element.grad;
  }
};

}  // namespace test
