#pragma once

#include <cstdint>
#include <string_view>

#include "ddp/error.hpp"

namespace ddp::detail {

/// Checks the option `name` of `owner`, which reads like "a sampler".
inline void require_at_least(std::int64_t least, std::int64_t value, std::string_view owner,
                             std::string_view name) {
  if (value < least)
    throw_error("for ", owner, ", '", name, "' must be at least ", least, ", not ", value);
}

}  // namespace ddp::detail
