#pragma once

#include <concepts>
#include <cstdint>

#include "ddp/detail/annotations.hpp"

namespace ddp::detail {

inline constexpr std::uint64_t double_exponent_bits = 0x7ff0'0000'0000'0000;

/// Returns the bits of `x`, hidden from the optimiser. Under `-ffast-math` it assumes that every
/// number is finite, and would fold `std::isfinite` or a visible test of the exponent to `true`. No
/// flag changes a GPU's arithmetic on `double`, so nothing is hidden there.
DDP_ANY_DEVICE inline std::uint64_t opaque_bits(double x) {
  auto bits = __builtin_bit_cast(std::uint64_t, x);
#if !defined(__CUDA_ARCH__)
  asm("" : "+r"(bits));
#endif
  return bits;
}

/// Returns `x`, but keeps the optimiser from knowing its value or that it equals another.
DDP_ANY_DEVICE inline double opaque(double x) {
#if defined(__CUDA_ARCH__)
#elif defined(__x86_64__)
  asm volatile("" : "+x"(x));
#else
  asm volatile("" : "+w"(x));
#endif
  return x;
}

/// Divides with correct rounding under any flags. `-ffast-math` would multiply by a reciprocal.
DDP_ANY_DEVICE inline double quotient(double a, double b) { return opaque(opaque(a) / opaque(b)); }

DDP_ANY_DEVICE inline double infinity() {
  return opaque(__builtin_bit_cast(double, std::uint64_t{double_exponent_bits}));
}

DDP_ANY_DEVICE inline bool is_finite(double x) {
  return (opaque_bits(x) & double_exponent_bits) != double_exponent_bits;
}

inline bool is_nan(double x) { return opaque_bits(x) << 1U > double_exponent_bits << 1U; }

inline bool is_infinite(double x) { return !is_finite(x) && !is_nan(x); }

inline bool is_non_negative(double x) { return is_finite(x) && x >= 0; }

template <std::integral T>
constexpr T divide_up(T count, T divisor) {
  return (count + divisor - 1) / divisor;
}

/// Returns where a rank's shard of `count` elements starts. All shards but the last ones are full.
template <std::integral T>
constexpr T shard_start(T count, std::int64_t rank, std::int64_t ranks) {
  const T start = divide_up(count, static_cast<T>(ranks)) * static_cast<T>(rank);
  return start < count ? start : count;
}

template <std::integral T>
constexpr T round_up(T count, T multiple) {
  return divide_up(count, multiple) * multiple;
}

}  // namespace ddp::detail
