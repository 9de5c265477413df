#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "ddp/detail/annotations.hpp"
#include "ddp/detail/numeric.hpp"
#include "ddp/device/cpu/simd/dispatch.hpp"
#include "ddp/device/cpu/simd/pack.hpp"
#include "ddp/device/fixed_point.hpp"
#include "ddp/device/segment.hpp"
#include "ddp/half.hpp"

namespace ddp::detail {

/// Converts the sources to fixed point, and stores or adds them. It records those that do not fit.
template <class From, Store How>
struct EncodeKernel {
  Segments segments;
  Encoding encoding;

  template <class Isa>
  DDP_INLINE void run() const {
    for (const Segment& segment : segments) {
      if (!encode<Isa>(segment)) note_faults(segment);
    }
  }

 private:
  /// Returns whether every element fits.
  template <class Isa>
  [[nodiscard]] DDP_INLINE bool encode(const Segment& segment) const {
    using Number = Pack<double, Isa>;
    using Words = typename VectorOf<std::uint64_t, Number::lanes>::Type;
    const Number factor = encoding.factor;
    const Number rounding = rounder;
    const auto* from = static_cast<const From*>(segment.source);
    auto* to = static_cast<Fixed*>(segment.target);
    const std::int64_t size = segment.size;
    std::array<From, granule> padded{};
    std::array<float, granule> widened{};
    Words spread{};
    for (std::int64_t at = 0; at < size; at += granule) {
      const From* elements = from + at;
      if (at + granule > size) {
        std::copy(elements, from + size, padded.begin());
        elements = padded.data();
      }
      const Wide<From>* wide = widen_all<Isa>(elements, widened);
      DDP_UNROLL
      for (std::size_t k = 0; k < granule; k += Number::lanes) {
        Words terms{};
        (Number::widen(wide + k) * factor + rounding).store_bits(terms);
        terms -= rounder_bits;
        spread |= terms + (std::uint64_t{1} << term_bits);
        if constexpr (How == Store::add) {
          Words sums{};
          std::memcpy(&sums, to + at + k, sizeof sums);
          terms += sums;
        }
        std::memcpy(to + at + k, &terms, sizeof terms);  // The targets are padded.
      }
    }
    std::uint64_t all = 0;
    for (std::size_t lane = 0; lane < Number::lanes; ++lane) all |= spread[lane];
    return is_term(all - (std::uint64_t{1} << term_bits));
  }

  [[gnu::noinline]] void note_faults(const Segment& segment) const {
    ExactSum& exact_sum = *encoding.exact_sum;
    const std::int64_t first = encoding.first_place + segment.offset - segments.start;
    for (std::int64_t i = 0; i < segment.size; ++i) {
      const auto x = double{static_cast<Wide<From>>(static_cast<const From*>(segment.source)[i])};
      if (!is_finite(x)) {
        exact_sum.faults.non_finite = 1;
      } else if (!is_term(opaque_bits(x * encoding.factor + rounder) - rounder_bits)) {
        exact_sum.faults.out_of_range = 1;
        exact_sum.overflow_place =
            std::max(exact_sum.overflow_place, static_cast<std::uint64_t>(first + i + 1));
      }
    }
  }
};

template <class From, Store How>
void encode_sources(const Segments& segments, const Encoding& encoding) {
  EncodeKernel<From, How> kernel{segments, encoding};
  run_simd(kernel);
}

/// Adds the exact sum of the squares of the sources to `exact_sum.squares`.
inline void add_squares(const Segments& segments, ExactSum& exact_sum) {
  __extension__ using Int128 = __int128;
  __extension__ using Uint128 = unsigned __int128;
  Uint128 low = 0;
  Uint128 high = 0;  // It counts in units of 2^64.
  for (const Segment& segment : segments) {
    const auto* numbers = static_cast<const Fixed*>(segment.source);
    for (std::int64_t i = 0; i < segment.size; ++i) {
      const auto square = static_cast<Uint128>(Int128{numbers[i]} * numbers[i]);
      low += static_cast<std::uint64_t>(square);
      high += square >> 64U;
    }
  }
  for (unsigned i = 0; i < 4; ++i) {
    const unsigned shift = i * ExactSum::digit_bits;
    exact_sum.squares[i] += static_cast<std::uint64_t>(low >> shift) & ExactSum::digit_mask;
    exact_sum.squares[i + 2] += static_cast<std::uint64_t>(high >> shift) & ExactSum::digit_mask;
  }
}

}  // namespace ddp::detail
