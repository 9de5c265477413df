#pragma once

#include <string_view>

#include "ddp/detail/annotations.hpp"
#include "ddp/detail/numeric.hpp"
#include "ddp/error.hpp"

namespace ddp::detail {

inline void require_non_negative(std::string_view name, double value) {
  if (!is_non_negative(value)) throw_error(name, " must be finite and at least 0, not ", value);
}

inline void require_fraction(std::string_view name, double value) {
  if (!is_non_negative(value) || value >= 1) {
    throw_error(name, " must be at least 0 and below 1, not ", value);
  }
}

/// Returns the gradient plus `decay` times the value. Without decay, an infinite value adds no NaN.
DDP_RULE auto decayed_grad(const auto& element, const auto& decay) {
  return select(decay > 0, element.grad + decay * element.value, element.grad);
}

}  // namespace ddp::detail
