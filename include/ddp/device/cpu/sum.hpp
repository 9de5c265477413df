#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <span>
#include <type_traits>

#include "ddp/detail/annotations.hpp"
#include "ddp/device/cpu/simd/dispatch.hpp"
#include "ddp/device/cpu/simd/pack.hpp"
#include "ddp/half.hpp"

namespace ddp::detail {

/// Adds arrays of `count` elements, from first to last, and writes the sum to each destination.
/// A destination may be one of the sources.
struct SumJob {
  std::span<const std::byte* const> sources;
  std::span<std::byte* const> destinations;
  std::size_t count = 0;
};

template <class T>
struct SumKernel {
  SumJob job;

  template <class Isa>
  DDP_INLINE void run() const {
    using Number = Pack<Wide<T>, Isa>;
    const auto& [from, to, count] = job;
    if (from.size() == 2 && to.size() <= 2) {
      // This is the usual case, in a ring and on two ranks. Its pointers stay in registers.
      add_all<Number>(std::array{from[0], from[1]}, std::array{to.front(), to.back()}, count);
    } else {
      add_all<Number>(from, to, count);
    }
  }

 private:
  /// Takes the pointer lists by value, since stores through `std::byte` could alias the job.
  template <class Number>
  DDP_INLINE static void add_all(const auto from, const auto to, std::size_t count) {
    std::size_t at = 0;
    for (; at + Number::lanes <= count; at += Number::lanes) {
      // Do not prefetch beyond the end, since another rank writes there.
      if ((count - at) * sizeof(T) > prefetch_distance) {
        for (const std::byte* source : from) prefetch_ahead(source + at * sizeof(T));
      }
      add<Number>(from, to, at, Number::lanes);
    }
    if (at < count) add<Number>(from, to, at, count - at);
  }

  template <class Number>
  DDP_INLINE static void add(const auto& from, const auto& to, std::size_t at, std::size_t count) {
    Number total = Number::load(reinterpret_cast<const T*>(from.front()) + at, count);
    for (std::size_t i = 1; i < from.size(); ++i)
      total += Number::load(reinterpret_cast<const T*>(from[i]) + at, count);
    for (std::byte* destination : to) total.store(reinterpret_cast<T*>(destination) + at, count);
  }
};

/// Runs a `SumJob`. Integers wrap around. 16-bit numbers are added as `float`s, and rounded once.
template <class T>
void sum_arrays(const SumJob& job) {
  if constexpr (std::signed_integral<T>) {
    sum_arrays<std::make_unsigned_t<T>>(job);
  } else {
    SumKernel<T> kernel{job};
    run_simd(kernel);
  }
}

}  // namespace ddp::detail
