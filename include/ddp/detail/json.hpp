#pragma once

#include <algorithm>
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <string>
#include <string_view>
#include <system_error>

#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/numeric.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/detail/utf8.hpp"
#include "ddp/error.hpp"

namespace ddp::detail {

/// Prints text as a JSON string. Printing throws if the text is not UTF-8.
struct JsonString {
  std::string_view text;
};

inline void append(std::string& json, JsonString string) {
  if (!is_utf8(string.text)) throw_error(Quoted{string.text}, " is not UTF-8");
  json += '"';
  for (const char character : string.text) {
    const auto byte = static_cast<unsigned char>(character);
    if (byte < 0x20) {
      append_hex(json += "\\u00", byte);
    } else {
      if (character == '"' || character == '\\') json += '\\';
      json += character;
    }
  }
  json += '"';
}

/// Prints a JSON number, or `null` if it is not finite, since JSON has no such numbers.
struct JsonNumber {
  double number = 0;
};

inline void append(std::string& json, JsonNumber value) {
  is_finite(value.number) ? append(json, value.number) : append(json, "null");
}

/// Reads JSON in one pass, in the structure that its caller expects. It builds no tree, so a large
/// text costs only what the caller keeps. Each call reads one value, or throws.
class JsonReader {
 public:
  static constexpr int max_depth = 64;

  explicit JsonReader(std::string_view text) : text_{text} {}

  /// `member` must read or skip the value of each key.
  void object(FunctionRef<void(const std::string& key)> member) {
    sequence('{', '}', [&] {
      const std::string key = string();
      expect(':');
      member(key);
    });
  }

  void array(FunctionRef<void()> element) { sequence('[', ']', element); }

  std::string string() {
    expect('"');
    std::string result;
    for (char next = take(); next != '"'; next = take()) {
      if (static_cast<unsigned char>(next) < 0x20) fail("no control character in a string");
      next == '\\' ? append_utf8(result, escaped()) : result.push_back(next);
    }
    if (!is_utf8(result)) fail("UTF-8 in the string that ends");
    return result;
  }

  std::int64_t natural(std::int64_t highest = std::numeric_limits<std::int64_t>::max()) {
    std::int64_t number = 0;
    const std::string_view digits = word();
    if (!parse(digits, number) || digits.front() == '-' ||
        (digits.front() == '0' && digits.size() > 1) || number > highest) {
      fail(concat("a whole number from 0 to ", highest));
    }
    return number;
  }

  bool accept_null() {
    if (peek() != 'n') return false;
    if (word() != "null") fail("null");
    return true;
  }

  void skip() {
    const char next = peek();
    if (next == '{') return object([&](const std::string& /*key*/) { skip(); });
    if (next == '[') return array([&] { skip(); });
    if (next == '"') return static_cast<void>(string());
    if (word().empty()) fail("a value");
  }

  void expect_end() {
    peek();
    if (position_ < text_.size()) fail("the end");
  }

 private:
  [[noreturn]] void fail(std::string_view expected) const {
    throw_error("its JSON should have ", expected, " at byte ", position_);
  }

  template <class Number>
  static bool parse(std::string_view digits, Number& number, int base = 10) {
    const char* start = digits.data();
    const auto [stop, error] = std::from_chars(start, start + digits.size(), number, base);
    return error == std::errc{} && stop == start + digits.size();
  }

  /// Skips white space and returns the next character, or 0 at the end.
  char peek() {
    position_ = std::min(text_.size(), text_.find_first_not_of(" \t\r\n", position_));
    return position_ < text_.size() ? text_[position_] : '\0';
  }

  char take() {
    if (position_ == text_.size()) fail("more text");
    return text_[position_++];
  }

  bool accept(char wanted) { return peek() == wanted && take() == wanted; }

  void expect(char wanted) {
    if (!accept(wanted)) fail(std::string{'\'', wanted, '\''});
  }

  /// Reads a number, `true`, `false` or `null`.
  std::string_view word() {
    peek();
    const std::string_view rest = text_.substr(position_);
    const std::string_view found =
        rest.substr(0, rest.find_first_not_of("0123456789+-.Eaeflnrstu"));
    position_ += found.size();
    return found;
  }

  void sequence(char open, char close, FunctionRef<void()> item) {
    expect(open);
    if (++depth_ > max_depth) fail(concat("at most ", max_depth, " levels"));
    for (bool is_first = true; !accept(close); is_first = false) {
      if (!is_first) expect(',');
      item();
    }
    --depth_;
  }

  /// Reads what follows a backslash. A lone low surrogate is returned, and fails the UTF-8 check.
  std::uint32_t escaped() {
    const char letter = take();
    if (const std::size_t i = std::string_view{R"("\/bfnrt)"}.find(letter);
        i != std::string_view::npos) {
      return static_cast<std::uint32_t>(std::string_view{"\"\\/\b\f\n\r\t"}[i]);
    }
    if (letter != 'u') fail("an escape");
    const std::uint32_t first = code_unit();
    if (first >> 10U != 0xd800 >> 10U) return first;
    const std::uint32_t second = take() == '\\' && take() == 'u' ? code_unit() : 0;
    if (second >> 10U != 0xdc00 >> 10U) fail("the second half of a surrogate pair");
    return 0x1'0000 + ((first & 0x3ffU) << 10U | (second & 0x3ffU));
  }

  std::uint32_t code_unit() {
    std::uint32_t unit = 0;
    if (!parse(std::string{take(), take(), take(), take()}, unit, 16))
      fail("four hexadecimal digits");
    return unit;
  }

  std::string_view text_;
  std::size_t position_ = 0;
  int depth_ = 0;
};

}  // namespace ddp::detail
