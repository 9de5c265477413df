#pragma once

#include <array>
#include <charconv>
#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <system_error>
#include <type_traits>

namespace ddp::detail {

inline void append(std::string& text, std::string_view part) { text += part; }

/// Appends the shortest digits that read back as `number`, whatever the locale.
template <class Number>
  requires std::integral<Number> || std::floating_point<Number>
void append(std::string& text, Number number) {
  std::array<char, 32> digits{};
  text.append(digits.data(),
              std::to_chars(digits.data(), digits.data() + digits.size(), number).ptr);
}

/// Serves `Count`, which converts to this type only.
inline void append(std::string& text, std::int64_t number) { append<std::int64_t>(text, number); }

/// The text without the white space around it, and without a byte-order mark.
inline std::string trimmed(std::string_view text) {
  constexpr std::string_view spaces = " \t\r\n";
  if (text.starts_with("\xef\xbb\xbf")) text.remove_prefix(3);
  text = text.substr(0, text.find_last_not_of(spaces) + 1);
  return std::string{text.substr(text.empty() ? 0 : text.find_first_not_of(spaces))};
}

/// A number with that many digits after the point, unless it is huge.
struct Decimals {
  double number = 0;
  int digits = 0;
};

inline void append(std::string& text, Decimals rounded) {
  std::array<char, 32> digits{};
  const auto [end, error] = std::to_chars(digits.data(), digits.data() + digits.size(),
                                          rounded.number, std::chars_format::fixed, rounded.digits);
  error == std::errc{} ? static_cast<void>(text.append(digits.data(), end))
                       : append(text, rounded.number);
}

/// A reference to a string, a number, or any other type that overloads `append`. Erasing the type
/// keeps the library's many messages from each compiling a formatter of their own.
class TextPart {
 public:
  // NOLINTBEGIN(google-explicit-constructor)
  TextPart(const char* literal)
      : object_{literal}, append_{[](std::string& text, const void* object) {
          text += static_cast<const char*>(object);
        }} {}

  template <class T>
    requires(!std::is_array_v<T>)
  TextPart(const T& part)
      : object_{&part}, append_{[](std::string& text, const void* object) {
          append(text, *static_cast<const T*>(object));
        }} {}
  // NOLINTEND(google-explicit-constructor)

  void append_to(std::string& text) const { append_(text, object_); }

 private:
  const void* object_;
  void (*append_)(std::string&, const void*);
};

[[gnu::noinline]] inline std::string join(std::initializer_list<TextPart> parts) {
  std::string text;
  for (const TextPart& part : parts) part.append_to(text);
  return text;
}

template <class... Parts>
[[gnu::always_inline]] inline std::string concat(const Parts&... parts) {
  return join({parts...});
}

}  // namespace ddp::detail
