#pragma once

#include <string_view>

#include "ddp/detail/annotations.hpp"
#include "ddp/detail/text.hpp"

namespace ddp::detail {

/// Prints a line to `std::cerr` in one write, so that the lines of several ranks do not mix.
DDP_DECL void tell(std::string_view message);

inline void warn(std::string_view message) { tell(concat("warning: ", message)); }

}  // namespace ddp::detail

#if !defined(DDP_SEPARATE_COMPILATION)
#include "ddp/detail/impl/warn.ipp"
#endif
