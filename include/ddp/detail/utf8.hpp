#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace ddp::detail {

/// Returns the length of the first character of a nonempty `text`, or 0 if it is malformed.
inline std::size_t utf8_length(std::string_view text) {
  const auto byte = [&](std::size_t i) { return static_cast<unsigned char>(text[i]); };
  if (byte(0) < 0x80) return 1;
  const auto length = static_cast<std::size_t>(std::countl_one(byte(0)));
  if (length < 2 || length > 4 || length > text.size()) return 0;
  std::uint32_t code = byte(0) & (0x7fU >> length);
  for (std::size_t i = 1; i < length; ++i) {
    if (byte(i) >> 6U != 2) return 0;
    code = code << 6U | (byte(i) & 0x3fU);
  }
  constexpr std::array<std::uint32_t, 3> least{0x80, 0x800, 0x1'0000};
  const bool is_surrogate = code >= 0xd800 && code < 0xe000;
  return code >= least[length - 2] && code <= 0x10'ffff && !is_surrogate ? length : 0;
}

inline bool is_utf8(std::string_view text) {
  while (!text.empty()) {
    const std::size_t length = utf8_length(text);
    if (length == 0) return false;
    text.remove_prefix(length);
  }
  return true;
}

inline void append_utf8(std::string& text, std::uint32_t code) {
  const unsigned tail =
      (code >= 0x80 ? 1U : 0U) + (code >= 0x800 ? 1U : 0U) + (code >= 0x1'0000 ? 1U : 0U);
  text += static_cast<char>((tail > 0 ? 0xff80U >> tail : 0U) | code >> (6 * tail));
  for (unsigned i = tail; i-- > 0;) text += static_cast<char>(0x80U | (code >> (6 * i) & 0x3fU));
}

inline void append_hex(std::string& text, unsigned char byte) {
  constexpr std::string_view digits = "0123456789abcdef";
  text += {digits[byte / 16U], digits[byte % 16U]};
}

/// Returns the text with each byte that is not part of a character escaped in the form `\xff`.
inline std::string as_utf8(std::string_view text) {
  std::string valid;
  while (!text.empty()) {
    const std::size_t length = utf8_length(text);
    valid += text.substr(0, length);
    if (length == 0) append_hex(valid += "\\x", static_cast<unsigned char>(text.front()));
    text.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return valid;
}

}  // namespace ddp::detail
