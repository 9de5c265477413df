#pragma once

#include <cmath>

#include "ddp/policy/optimizer/adam.hpp"

namespace ddp {
namespace detail {

AdamCore::Coefficients adam_coefficients(const auto& adam, const UpdateContext& context,
                                         double decay) {
  require_fraction("beta1", adam.beta1);
  require_fraction("beta2", adam.beta2);
  require_non_negative("eps", adam.eps);
  require_non_negative("weight_decay", adam.weight_decay);
  const auto step = static_cast<double>(context.step);
  const double unbias = 1 / std::sqrt(1 - std::pow(adam.beta2, step));
  const double rate = context.lr / (1 - std::pow(adam.beta1, step));
  return {decay, 1 - adam.beta1, adam.beta2, 1 - adam.beta2, unbias, adam.eps, rate};
}

}  // namespace detail

DDP_DECL detail::AdamCore::Coefficients Adam::coefficients(const UpdateContext& context) const {
  return detail::adam_coefficients(*this, context, context.weight_decay ? weight_decay : 0);
}

DDP_DECL detail::AdamCore::Coefficients AdamW::coefficients(const UpdateContext& context) const {
  const double keep = context.weight_decay ? 1 - context.lr * weight_decay : 1;
  return detail::adam_coefficients(*this, context, keep);
}

}  // namespace ddp
