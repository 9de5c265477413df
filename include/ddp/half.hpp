/// The two 16-bit number types. Narrowing rounds to nearest, ties to even, in any floating-point
/// mode. A NaN stays a NaN, as it does in the processors' own instructions.
#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>

#include "ddp/detail/annotations.hpp"

// NOLINTBEGIN(*-reserved-identifier, *-identifier-naming): CUDA's types, without its headers.
struct __half;
struct __nv_bfloat16;
// NOLINTEND(*-reserved-identifier, *-identifier-naming)

namespace ddp {
namespace detail {

inline constexpr std::uint32_t float_sign = 0x8000'0000;
inline constexpr std::uint32_t float_infinity = 0x7f80'0000;
inline constexpr std::uint32_t float_quiet_bit = 0x0040'0000;

DDP_ANY_DEVICE constexpr std::uint32_t shift_rounding(std::uint32_t bits, unsigned places) {
  return (bits + (1U << (places - 1)) - 1 + (bits >> places & 1U)) >> places;
}

namespace numbers {

/// The upper half of a `float`: 8 bits of exponent and 7 of fraction.
struct Bfloat16Format {
  DDP_ANY_DEVICE static float widen(std::uint16_t bits) {
    return __builtin_bit_cast(float, std::uint32_t{bits} << 16U);
  }

  DDP_ANY_DEVICE static std::uint16_t narrow(float number) {
    const auto bits = __builtin_bit_cast(std::uint32_t, number);
    const bool is_nan = (bits & ~float_sign) > float_infinity;
    return static_cast<std::uint16_t>(is_nan ? (bits | float_quiet_bit) >> 16U
                                             : shift_rounding(bits, 16));
  }
};

/// IEEE 754's binary16: 5 bits of exponent and 10 of fraction.
struct Binary16Format {
  DDP_ANY_DEVICE static float widen(std::uint16_t bits) {
#if defined(__CUDA_ARCH__)
    float number = 0;
    asm("cvt.f32.f16 %0, %1;" : "=f"(number) : "h"(bits));
    return number;
#else
    const std::uint32_t magnitude = bits & 0x7fffU;
    std::uint32_t wide = (magnitude << dropped_bits) + rebias;
    if (magnitude < 0x400)
      wide = __builtin_bit_cast(std::uint32_t, static_cast<float>(magnitude) * 0x1p-24F);
    if (magnitude >= infinity)
      wide |= float_infinity | (magnitude > infinity ? float_quiet_bit : 0);
    return __builtin_bit_cast(float, wide | (std::uint32_t{bits} << 16U & float_sign));
#endif
  }

  DDP_ANY_DEVICE static std::uint16_t narrow(float number) {
#if defined(__CUDA_ARCH__)
    std::uint16_t bits = 0;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(number));
    return bits;
#else
    const auto bits = __builtin_bit_cast(std::uint32_t, number);
    return static_cast<std::uint16_t>((bits & float_sign) >> 16U |
                                      narrow_magnitude(bits & ~float_sign));
#endif
  }

 private:
  static constexpr unsigned dropped_bits = 13;
  static constexpr std::uint32_t infinity = 0x7c00;
  static constexpr std::uint32_t rebias = (127U - 15U) << 23U;

  static constexpr std::uint32_t narrow_magnitude(std::uint32_t bits) {
    const std::uint32_t exponent = bits >> 23U;
    if (bits > float_infinity)
      return ((bits | float_quiet_bit) >> dropped_bits & 0x3ffU) | infinity;
    if (exponent >= 127 + 16) return infinity;
    if (exponent >= 127 - 14) return shift_rounding(bits - rebias, dropped_bits);
    if (exponent < 127 - 25) return 0;
    return shift_rounding((bits & 0x7f'ffffU) | 0x80'0000U, 126 - exponent);  // It is subnormal.
  }
};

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

}  // namespace numbers
}  // namespace detail

/// A 16-bit number with the range of a `float` and 8 significant bits.
using bfloat16 = detail::numbers::Half<detail::numbers::Bfloat16Format>;

/// IEEE 754's binary16: 11 significant bits, and magnitudes from 6e-8 to 65504.
using float16 = detail::numbers::Half<detail::numbers::Binary16Format>;

namespace detail {

/// Maps `T` to the library's type with the same bits. Adapters specialise it for 16-bit types.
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

/// The type in which arithmetic on a `T` is done.
template <class T>
using Wide = std::conditional_t<Narrow<T>, float, T>;

}  // namespace detail
}  // namespace ddp
