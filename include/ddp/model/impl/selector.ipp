#pragma once

#include "ddp/detail/name_pattern.hpp"
#include "ddp/model/selector.hpp"

namespace ddp {

DDP_DECL bool Selector::matches(const std::string& name, const Shape& shape) const {
  return function_ ? function_(name, shape) : detail::match_pattern(pattern_, name).has_value();
}

}  // namespace ddp
