#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>

#include "ddp/detail/annotations.hpp"
#include "ddp/detail/half_formats.hpp"

// NOLINTBEGIN(*-reserved-identifier, *-identifier-naming): CUDA's types, without its headers.
struct __half;
struct __nv_bfloat16;
// NOLINTEND(*-reserved-identifier, *-identifier-naming)

namespace ddp {
namespace detail::numbers {

/// A 16-bit number for storage. It computes as a `float`, and rounds to nearest even when stored.
template <class Format>
class Half {
 public:
  Half() = default;

  // NOLINTBEGIN(google-explicit-constructor): it stands in for a built-in number.
  template <class T>
    requires std::is_arithmetic_v<T>
  DDP_ANY_DEVICE Half(T number) : bits_{Format::narrow(static_cast<float>(number))} {}

  DDP_ANY_DEVICE operator float() const { return Format::widen(bits_); }
  // NOLINTEND(google-explicit-constructor)

  DDP_ANY_DEVICE Half& operator+=(float other) { return *this = *this + other; }
  DDP_ANY_DEVICE Half& operator-=(float other) { return *this = *this - other; }
  DDP_ANY_DEVICE Half& operator*=(float other) { return *this = *this * other; }
  DDP_ANY_DEVICE Half& operator/=(float other) { return *this = *this / other; }

 private:
  std::uint16_t bits_ = 0;
};

}  // namespace detail::numbers

/// The range of a `float`, with 8 significant bits.
using bfloat16 = detail::numbers::Half<detail::numbers::BrainFormat>;

/// IEEE 754's binary16: 11 significant bits, and magnitudes from 6e-8 to 65504.
using float16 = detail::numbers::Half<detail::numbers::Binary16Format>;

namespace detail {

/// The library's type that has the bits of `T`. An adapter specialises it for its own 16-bit types.
template <class T>
struct Counterpart : std::type_identity<T> {};
template <>
struct Counterpart<__nv_bfloat16> : std::type_identity<bfloat16> {};
template <>
struct Counterpart<__half> : std::type_identity<float16> {};

template <class T>
using CounterpartOf = typename Counterpart<std::remove_cv_t<T>>::type;

template <class T>
concept Narrow =
    std::same_as<CounterpartOf<T>, bfloat16> || std::same_as<CounterpartOf<T>, float16>;

/// The type in which a `T` is computed with.
template <class T>
using Wide = std::conditional_t<Narrow<T>, float, T>;

}  // namespace detail
}  // namespace ddp
