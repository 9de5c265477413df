#pragma once

#include <iostream>
#include <string_view>

#include "ddp/detail/text.hpp"

namespace ddp::detail {

/// One write, so that the lines of several ranks do not mix.
inline void tell(std::string_view message) { std::cerr << concat("ddp: ", message, "\n"); }

inline void warn(std::string_view message) { tell(concat("warning: ", message)); }

}  // namespace ddp::detail
