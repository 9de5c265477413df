#pragma once

#include <array>
#include <string_view>

#include "ddp/detail/annotations.hpp"
#include "ddp/error.hpp"
#include "ddp/policy/optimizer/concept.hpp"
#include "ddp/policy/role.hpp"

namespace ddp {

/// Computes what `torch.optim.SGD` does without dampening. It always keeps a momentum buffer.
struct Sgd {
  using Role = role::Optimizer;

  double lr = 1e-3;
  double momentum = 0;
  bool nesterov = false;
  double weight_decay = 0;

  static constexpr std::array<std::string_view, 1> state_names{"momentum_buffer"};

  /// Returns the constants that `update` needs in this step. Throws if an option is invalid.
  [[nodiscard]] std::array<double, 5> coefficients(const UpdateContext& context) const {
    detail::require_non_negative("momentum", momentum);
    detail::require_non_negative("weight_decay", weight_decay);
    if (nesterov && momentum == 0) detail::throw_error("nesterov needs a momentum above 0");
    // Both kinds of step are a mix of the gradient and the velocity, so the rule needs no branch.
    const double of_grad = nesterov ? 1 : 0;
    const double of_velocity = nesterov ? momentum : 1;
    return {context.lr, momentum, context.weight_decay ? weight_decay : 0, of_grad, of_velocity};
  }

  /// Updates one element's momentum buffer and value.
  DDP_RULE static void update(auto& element) {
    const auto& [rate, keep, decay, of_grad, of_velocity] = element.coefficients;
    auto& [velocity] = element.state;
    const auto grad = detail::decayed_grad(element, decay);
    velocity = keep * velocity + grad;
    element.value -= rate * (of_grad * grad + of_velocity * velocity);
  }
};

}  // namespace ddp
