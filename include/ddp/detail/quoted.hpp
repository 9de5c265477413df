#pragma once

#include <string>
#include <string_view>

#include "ddp/detail/annotations.hpp"

namespace ddp::detail {

/// Prints a name or a path for a message: in quotes, on one line, and harmless to a terminal.
struct Quoted {
  std::string_view text;
};

DDP_DECL void append(std::string& text, Quoted quoted);

/// Escapes each control character, and each byte that is not UTF-8, in the form `\xff`.
DDP_DECL std::string printable(std::string_view rest);

}  // namespace ddp::detail

#if !defined(DDP_SEPARATE_COMPILATION)
#include "ddp/detail/impl/quoted.ipp"
#endif
