#include "examples/common/printable.hpp"

#include <array>
#include <bit>
#include <cstddef>
#include <string>
#include <string_view>

namespace common {
namespace {

/// Returns the length of the printable character that `bytes` starts with, or 0 if there is none.
std::size_t printable_length(std::string_view bytes) {
  const auto byte = [&](std::size_t i) { return static_cast<unsigned char>(bytes[i]); };
  const auto length = static_cast<std::size_t>(std::countl_one(byte(0)));
  if (length == 0)
    return (byte(0) >= ' ' && byte(0) != 0x7f) || byte(0) == '\n' || byte(0) == '\t' ? 1 : 0;
  if (length == 1 || length > 4 || length > bytes.size()) return 0;

  unsigned code = byte(0) & (0x7fU >> length);
  for (std::size_t i = 1; i < length; ++i) {
    if (std::countl_one(byte(i)) != 1) return 0;
    code = code << 6U | (byte(i) & 0x3fU);
  }
  // A code point below the limit for its length is an overlong encoding or a control character.
  constexpr std::array<unsigned, 5> lowest{0, 0, 0xa0, 0x800, 0x10000};
  const bool is_surrogate = code >= 0xd800 && code <= 0xdfff;
  return code >= lowest.at(length) && code <= 0x10ffff && !is_surrogate ? length : 0;
}

}  // namespace

std::string printable(std::string_view bytes) {
  std::string text;
  while (!bytes.empty()) {
    const std::size_t length = printable_length(bytes);
    if (length > 0) {
      text += bytes.substr(0, length);
    } else if (bytes.front() != '\r') {
      text += "\ufffd";
    }
    bytes.remove_prefix(length > 0 ? length : 1);
  }
  return text;
}

std::string on_one_line(std::string_view bytes) {
  std::string text;
  for (const char c : printable(bytes)) text += c == '\n' ? "\\n" : std::string(1, c);
  return text;
}

std::string quoted_on_one_line(std::string_view bytes) { return "'" + on_one_line(bytes) + "'"; }

}  // namespace common
