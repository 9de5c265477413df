#pragma once

#include <iostream>

#include "ddp/detail/warn.hpp"

namespace ddp::detail {

DDP_DECL void tell(std::string_view message) { std::cerr << concat("ddp: ", message, "\n"); }

}  // namespace ddp::detail
