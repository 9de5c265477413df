#pragma once

#include <iostream>
#include <string_view>

#include "ddp/detail/text.hpp"

namespace ddp::detail {

inline void warn(std::string_view message) { std::cerr << concat("ddp: warning: ", message, "\n"); }

}  // namespace ddp::detail
