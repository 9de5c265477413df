#pragma once

#include <array>
#include <charconv>
#include <system_error>

#include "ddp/detail/text.hpp"

namespace ddp::detail {

/// Returns false, and appends nothing, if the number needs more than 32 characters.
bool append_chars(std::string& text, auto number, auto... format) {
  std::array<char, 32> digits{};
  const auto [end, error] =
      std::to_chars(digits.data(), digits.data() + digits.size(), number, format...);
  if (error == std::errc{}) text.append(digits.data(), end);
  return error == std::errc{};
}

DDP_DECL void append(std::string& text, std::string_view part) { text += part; }
DDP_DECL void append(std::string& text, std::int64_t number) { append_chars(text, number); }
DDP_DECL void append_digits(std::string& text, std::uint64_t number) { append_chars(text, number); }
DDP_DECL void append_digits(std::string& text, float number) { append_chars(text, number); }
DDP_DECL void append_digits(std::string& text, double number) { append_chars(text, number); }

DDP_DECL void append(std::string& text, Decimals rounded) {
  if (!append_chars(text, rounded.number, std::chars_format::fixed, rounded.digits))
    append_chars(text, rounded.number);
}

DDP_DECL std::string trimmed(std::string_view text) {
  constexpr std::string_view spaces = " \t\r\n";
  if (text.starts_with("\xef\xbb\xbf")) text.remove_prefix(3);
  text = text.substr(0, text.find_last_not_of(spaces) + 1);
  return std::string{text.substr(text.empty() ? 0 : text.find_first_not_of(spaces))};
}

[[gnu::noinline]] DDP_DECL std::string join(std::initializer_list<TextPart> parts) {
  std::string text;
  for (const auto& [object, format] : parts)
    format != nullptr ? format(text, object) : append(text, static_cast<const char*>(object));
  return text;
}

}  // namespace ddp::detail
