#pragma once

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <type_traits>

#include "ddp/detail/annotations.hpp"

namespace ddp::detail {

DDP_DECL void append(std::string& text, std::string_view part);

/// This overload is no template, so that it also takes a `Count`.
DDP_DECL void append(std::string& text, std::int64_t number);

/// Appends the shortest digits that read back as `number`, whatever the locale.
DDP_DECL void append_digits(std::string& text, std::uint64_t number);
DDP_DECL void append_digits(std::string& text, float number);
DDP_DECL void append_digits(std::string& text, double number);

template <class Number>
  requires std::integral<Number> || std::same_as<Number, float> || std::same_as<Number, double>
void append(std::string& text, Number number) {
  if constexpr (std::signed_integral<Number>) {
    append(text, std::int64_t{number});
  } else {
    append_digits(text, std::conditional_t<std::integral<Number>, std::uint64_t, Number>{number});
  }
}

/// Prints a number with `digits` digits after the point, unless it is huge.
struct Decimals {
  double number = 0;
  int digits = 0;
};

DDP_DECL void append(std::string& text, Decimals rounded);

/// Returns the text without the white space around it, and without a byte-order mark.
DDP_DECL std::string trimmed(std::string_view text);

/// Refers to a string, a number, or any other type that overloads `append`. The type is erased so
/// that each of the library's many messages does not compile a formatter of its own.
struct TextPart {
  // NOLINTBEGIN(google-explicit-constructor)
  TextPart(const char* literal) : object{literal} {}

  template <class T>
    requires(!std::is_array_v<T>)
  TextPart(const T& part)
      : object{&part}, format{[](std::string& text, const void* erased) {
          append(text, *static_cast<const T*>(erased));
        }} {}
  // NOLINTEND(google-explicit-constructor)

  const void* object;
  void (*format)(std::string&, const void*) = nullptr;  // It is null for a C string.
};

/// Only the definition has `DDP_DECL`, since g++ rejects its `noinline` after an `inline` here.
std::string join(std::initializer_list<TextPart> parts);

template <class... Parts>
[[gnu::always_inline]] inline std::string concat(const Parts&... parts) {
  return join({parts...});
}

}  // namespace ddp::detail

#if !defined(DDP_SEPARATE_COMPILATION)
#include "ddp/detail/impl/text.ipp"
#endif
