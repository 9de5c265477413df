#pragma once

#include <array>
#include <string_view>

#include "ddp/detail/annotations.hpp"
#include "ddp/policy/optimizer/concept.hpp"
#include "ddp/policy/role.hpp"

namespace ddp {
namespace detail {

/// The update that `Adam` and `AdamW` share. Each applies `decay`, the first coefficient, itself.
struct AdamCore {
  using Coefficients = std::array<double, 7>;

  static constexpr std::array<std::string_view, 2> state_names{"exp_avg", "exp_avg_sq"};

  DDP_RULE static void update(auto& element) {
    const auto& [decay, alpha1, beta2, alpha2, unbias, eps, rate] = element.coefficients;
    auto& [mean, mean_square] = element.state;
    mean += (element.grad - mean) * alpha1;
    mean_square = mean_square * beta2 + alpha2 * element.grad * element.grad;
    element.value -= rate * mean / (sqrt(mean_square) * unbias + eps);
  }
};

}  // namespace detail

/// Computes what `torch.optim.Adam` does. Weight decay is added to the gradient.
struct Adam {
  using Role = role::Optimizer;

  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;

  static constexpr auto state_names = detail::AdamCore::state_names;

  /// Returns the constants that `update` needs in this step.
  [[nodiscard]] DDP_DECL detail::AdamCore::Coefficients coefficients(
      const UpdateContext& context) const;

  /// Adds the weight decay to one element's gradient, and then applies Adam's update.
  DDP_RULE static void update(auto& element) {
    element.grad = detail::decayed_grad(element, element.coefficients[0]);
    detail::AdamCore::update(element);
  }
};

/// Computes what `torch.optim.AdamW` does. Weight decay shrinks the value directly.
struct AdamW {
  using Role = role::Optimizer;

  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0.01;

  static constexpr auto state_names = detail::AdamCore::state_names;

  /// Returns the constants that `update` needs in this step.
  [[nodiscard]] DDP_DECL detail::AdamCore::Coefficients coefficients(
      const UpdateContext& context) const;

  /// Decays one element's value, and then applies Adam's update.
  DDP_RULE static void update(auto& element) {
    element.value *= element.coefficients[0];
    detail::AdamCore::update(element);
  }
};

}  // namespace ddp

#if !defined(DDP_SEPARATE_COMPILATION)
#include "ddp/policy/optimizer/impl/adam.ipp"
#endif
