#pragma once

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
    const SumJob local = job;  // Stores through `std::byte` could alias a member.
    std::size_t i = 0;
    for (; i + Number::lanes <= local.count; i += Number::lanes) {
      add<Number>(local, i, Number::lanes);
    }
    if (i < local.count) add<Number>(local, i, local.count - i);
  }

  template <class Number>
  DDP_INLINE static void add(const SumJob& arrays, std::size_t at, std::size_t count) {
    Number total = Number::load(reinterpret_cast<const T*>(arrays.sources.front()) + at, count);
    for (const std::byte* source : arrays.sources.subspan(1)) {
      total += Number::load(reinterpret_cast<const T*>(source) + at, count);
    }
    for (std::byte* destination : arrays.destinations) {
      total.store(reinterpret_cast<T*>(destination) + at, count);
    }
  }
};

/// Integers wrap around. 16-bit numbers are added as `float`s, and rounded once.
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
