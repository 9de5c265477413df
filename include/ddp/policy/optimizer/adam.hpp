#pragma once

#include <array>
#include <cmath>
#include <string_view>

#include "ddp/detail/annotations.hpp"
#include "ddp/policy/optimizer/concept.hpp"
#include "ddp/policy/optimizer/hyperparameter.hpp"
#include "ddp/policy/role.hpp"

namespace ddp {
namespace detail {

/// What `Adam` and `AdamW` share: all but the meaning of `decay`, the first coefficient.
struct AdamCore {
  using Coefficients = std::array<double, 7>;

  static constexpr std::array<std::string_view, 2> state_names{"exp_avg", "exp_avg_sq"};

  static Coefficients coefficients(const auto& adam, const UpdateContext& context, double decay) {
    require_fraction("beta1", adam.beta1);
    require_fraction("beta2", adam.beta2);
    require_non_negative("eps", adam.eps);
    require_non_negative("weight_decay", adam.weight_decay);
    const auto step = static_cast<double>(context.step);
    const double unbias = 1 / std::sqrt(1 - std::pow(adam.beta2, step));
    const double rate = context.lr / (1 - std::pow(adam.beta1, step));
    return {decay, 1 - adam.beta1, adam.beta2, 1 - adam.beta2, unbias, adam.eps, rate};
  }

  DDP_RULE static void update(auto& element) {
    const auto& [decay, alpha1, beta2, alpha2, unbias, eps, rate] = element.coefficients;
    auto& [mean, mean_square] = element.state;
    mean += (element.grad - mean) * alpha1;
    mean_square = mean_square * beta2 + alpha2 * element.grad * element.grad;
    element.value -= rate * mean / (sqrt(mean_square) * unbias + eps);
  }
};

}  // namespace detail

/// `torch.optim.Adam`: weight decay is added to the gradient.
struct Adam {
  using Role = role::Optimizer;

  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;

  static constexpr auto state_names = detail::AdamCore::state_names;

  [[nodiscard]] detail::AdamCore::Coefficients coefficients(const UpdateContext& context) const {
    return detail::AdamCore::coefficients(*this, context, context.weight_decay ? weight_decay : 0);
  }

  DDP_RULE static void update(auto& element) {
    element.grad = detail::decayed_grad(element, element.coefficients[0]);
    detail::AdamCore::update(element);
  }
};

/// `torch.optim.AdamW`: weight decay shrinks the value directly.
struct AdamW {
  using Role = role::Optimizer;

  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0.01;

  static constexpr auto state_names = detail::AdamCore::state_names;

  [[nodiscard]] detail::AdamCore::Coefficients coefficients(const UpdateContext& context) const {
    const double keep = context.weight_decay ? 1 - context.lr * weight_decay : 1;
    return detail::AdamCore::coefficients(*this, context, keep);
  }

  DDP_RULE static void update(auto& element) {
    element.value *= element.coefficients[0];
    detail::AdamCore::update(element);
  }
};

}  // namespace ddp
