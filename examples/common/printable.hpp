#pragma once

#include <string>
#include <string_view>

namespace common {

/// `bytes` as text that is safe for a terminal. Carriage returns are dropped, and whatever is not
/// valid UTF-8, or is a control other than a newline or a tab, becomes U+FFFD.
std::string printable(std::string_view bytes);

/// `printable` with newlines spelled out, for an error message.
std::string on_one_line(std::string_view bytes);
std::string quoted_on_one_line(std::string_view bytes);

}  // namespace common
