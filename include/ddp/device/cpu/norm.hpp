#pragma once

#include <array>
#include <cstddef>
#include <span>

#include "ddp/device/annotations.hpp"
#include "ddp/device/arena_view.hpp"
#include "ddp/device/cpu/simd/dispatch.hpp"
#include "ddp/device/cpu/simd/pack.hpp"

namespace ddp::detail {

/// Element i goes to partial sum i mod `granule`, whatever the width of the registers that hold
/// those sums. So the order of the additions, and the result, is the same on every path.
template <class T>
struct SumOfSquaresKernel {
  std::span<const T> elements;
  double result = 0;

  template <class Isa>
  DDP_INLINE void run() {
    using Number = Pack<double, Isa>;
    constexpr auto width = static_cast<std::size_t>(granule);
    std::array<Number, width / Number::lanes> sums{};
    for (std::size_t i = 0; i < elements.size(); i += width) {
#pragma GCC unroll 8
      for (std::size_t k = 0; k < sums.size(); ++k) {
        const Number x = Number::widen(elements.data() + i + k * Number::lanes);
        sums[k] += x * x;
      }
    }
    std::array<double, width> partial{};
#pragma GCC unroll 8
    for (std::size_t k = 0; k < sums.size(); ++k) sums[k].store(&partial[k * Number::lanes]);
    Number total;
    for (const double part : partial) total += part;
    total.store(&result, 1);
  }
};

/// Requires a whole number of granules. The result is not finite if an element is not.
template <class T>
double sum_of_squares(std::span<const T> elements) {
  SumOfSquaresKernel<T> kernel{elements};
  run_simd(kernel);
  return kernel.result;
}

}  // namespace ddp::detail
