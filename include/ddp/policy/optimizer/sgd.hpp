#pragma once

#include <array>
#include <string_view>

#include "ddp/detail/annotations.hpp"
#include "ddp/policy/optimizer/concept.hpp"
#include "ddp/policy/optimizer/hyperparameter.hpp"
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

  [[nodiscard]] DDP_DECL std::array<double, 5> coefficients(const UpdateContext& context) const;

  DDP_RULE static void update(auto& element) {
    const auto& [rate, keep, decay, of_grad, of_velocity] = element.coefficients;
    auto& [velocity] = element.state;
    const auto grad = detail::decayed_grad(element, decay);
    velocity = keep * velocity + grad;
    element.value -= rate * (of_grad * grad + of_velocity * velocity);
  }
};

}  // namespace ddp

#if !defined(DDP_SEPARATE_COMPILATION)
#include "ddp/policy/optimizer/impl/sgd.ipp"
#endif
