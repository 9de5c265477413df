#pragma once

#include <string>
#include <string_view>

namespace common {

/// Returns `bytes` as text that is safe for a terminal. Carriage returns are dropped. Invalid
/// UTF-8, and control characters other than newline and tab, become U+FFFD.
std::string printable(std::string_view bytes);

/// Works like `printable`, but also escapes newlines, for use in an error message.
std::string on_one_line(std::string_view bytes);
std::string quoted_on_one_line(std::string_view bytes);

}  // namespace common
