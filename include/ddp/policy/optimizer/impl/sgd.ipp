#pragma once

#include "ddp/error.hpp"
#include "ddp/policy/optimizer/sgd.hpp"

namespace ddp {

DDP_DECL std::array<double, 5> Sgd::coefficients(const UpdateContext& context) const {
    detail::require_non_negative("momentum", momentum);
    detail::require_non_negative("weight_decay", weight_decay);
    if (nesterov && momentum == 0) detail::throw_error("nesterov needs a momentum above 0");
    // Both kinds of step are a mix of the gradient and the velocity, so the rule needs no branch.
    const double of_grad = nesterov ? 1 : 0;
    const double of_velocity = nesterov ? momentum : 1;
    return {context.lr, momentum, context.weight_decay ? weight_decay : 0, of_grad, of_velocity};
  }

}  // namespace ddp
