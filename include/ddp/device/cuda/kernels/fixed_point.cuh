/// The kernels of `Reproducible`. A sum of integers is the same in any order, so they use atomics.
#pragma once

#include <cstdint>

#include "ddp/detail/numeric.hpp"
#include "ddp/device/cuda/kernels/chunk.cuh"
#include "ddp/device/cuda/kernels/cursor.cuh"
#include "ddp/device/cuda/kernels/rounded.cuh"
#include "ddp/device/fixed_point.hpp"
#include "ddp/device/segment.hpp"
#include "ddp/half.hpp"

namespace ddp::detail {

/// Casts to the type that CUDA's atomics take.
__device__ inline unsigned long long* as_atomic(std::uint64_t& word) {
  return reinterpret_cast<unsigned long long*>(&word);
}

template <class From, Store How>
__global__ void __launch_bounds__(block_threads)
    encode_kernel(Segments segments, Encoding encoding) {
  constexpr int lanes = lanes_of<From>;
  using Terms = Chunk<std::uint64_t, lanes>;
  for_each_chunk<lanes>(segments, [&](const Cursor& at, int count) {
    const auto numbers = Chunk<From>::load(at.source<From>(), count);
    Terms terms;
    if constexpr (How == Store::add) terms = Terms::load(at.target<std::uint64_t>());
    int last_out_of_range = -1;
    bool are_finite = true;
#pragma unroll
    for (int i = 0; i < lanes; ++i) {
      const Rounded<double> x = static_cast<Wide<From>>(numbers.lane[i]);
      const std::uint64_t term =
          opaque_bits((x * encoding.factor + rounder).number()) - rounder_bits;
      are_finite = are_finite && is_finite(x.number());
      if (!is_term(term)) last_out_of_range = i;
      terms.lane[i] += term;
    }
    terms.store(at.target<std::uint64_t>());  // The targets are padded.
    // NOLINTNEXTLINE(*-const-cast)
    if (encoding.clears_sources) Chunk<From>{}.store(const_cast<From*>(at.source<From>()), count);
    ExactSum& exact_sum = *encoding.exact_sum;
    if (!are_finite) {
      exact_sum.faults.non_finite = 1;
    } else if (last_out_of_range >= 0) {
      exact_sum.faults.out_of_range = 1;
      const std::int64_t place =
          encoding.first_place + at.offset() - segments.start + last_out_of_range;
      atomicMax(as_atomic(exact_sum.overflow_place), static_cast<unsigned long long>(place) + 1);
    }
  });
}

/// A sum of squares in the digits of an `ExactSum`. A warp's share cannot overflow them.
class SquareDigits {
 public:
  __device__ void add_square(Fixed number) {
    const auto bits = static_cast<std::uint64_t>(number);
    const std::uint64_t magnitude = number < 0 ? -bits : bits;
    const std::uint64_t low = magnitude & ExactSum::digit_mask;
    const std::uint64_t high = magnitude >> ExactSum::digit_bits;
    add(0, low * low);
    add(1, 2 * low * high);
    add(2, high * high);
  }

  /// Adds the warp's sums to `exact_sum`. Every thread of the warp must call it.
  __device__ void fold_into(ExactSum& exact_sum) const {
    std::uint64_t carry = 0;
#pragma unroll
    for (int i = 0; i < count; ++i) {
      std::uint64_t sum = digits_[i];
#pragma unroll
      for (unsigned half = warp_threads / 2; half > 0; half /= 2)
        sum += __shfl_down_sync(whole_warp, sum, half);
      sum += carry;
      carry = sum >> ExactSum::digit_bits;
      add_once(exact_sum.squares[i], sum & ExactSum::digit_mask);
    }
    add_once(exact_sum.squares[count], carry);
  }

 private:
  static constexpr int count = 4;

  __device__ void add(int digit, std::uint64_t product) {
    digits_[digit] += product & ExactSum::digit_mask;
    digits_[digit + 1] += product >> ExactSum::digit_bits;
  }

  __device__ static void add_once(std::uint64_t& total, std::uint64_t term) {
    if (threadIdx.x % warp_threads == 0 && term != 0) atomicAdd(as_atomic(total), term);
  }

  std::uint64_t digits_[count] = {};  // NOLINT(*-avoid-c-arrays)
};

/// This is wider than a load needs, so that a warp does more work for each atomic.
inline constexpr int square_lanes = 8;

template <class = void>
__global__ void __launch_bounds__(block_threads)
    squares_kernel(Segments segments, ExactSum* exact_sum) {
  SquareDigits sum;
  for_each_chunk<square_lanes>(segments, [&](const Cursor& at, int count) {
    const auto numbers = Chunk<Fixed, square_lanes>::load(at.source<Fixed>(), count);
#pragma unroll
    for (const Fixed number : numbers.lane) sum.add_square(number);
  });
  sum.fold_into(*exact_sum);
}

/// Runs `ExactSum::close` on one thread.
template <class = void>
__global__ void close_kernel(ExactSum* exact_sum, double* sum) {
  *sum = exact_sum->close();
}

}  // namespace ddp::detail
