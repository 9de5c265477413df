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
    // A piece is still in the cache when it is cleared.
    constexpr std::int64_t most = 2048;
    for (const Segment& segment : segments) {
      for (std::int64_t at = 0; at < segment.size; at += most) {
        const Segment piece{static_cast<Fixed*>(segment.target) + at,
                            static_cast<const From*>(segment.source) + at,
                            std::min(most, segment.size - at), 0, segment.offset + at};
        if (!encode<Isa>(piece)) note_faults(piece);
        if (encoding.clears_sources) clear(piece);
      }
    }
  }

 private:
  /// It is out of line, since the compiler's own expansion is slower than the C library.
  [[gnu::noinline]] static void clear(const Segment& piece) {
    std::memset(const_cast<void*>(piece.source), 0,  // NOLINT(*-const-cast)
                static_cast<std::size_t>(piece.size) * sizeof(From));
  }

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
      prefetch_ahead(elements);
      prefetch_ahead(to + at);
      prefetch_ahead(to + at + granule / 2);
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
  Uint128 sum = 0;
  std::uint64_t carries = 0;  // They count in units of 2^128.
  for (const Segment& segment : segments) {
    const auto* numbers = static_cast<const Fixed*>(segment.source);
    const auto square = [&](std::int64_t i) {
      return static_cast<Uint128>(Int128{numbers[i]} * numbers[i]);
    };
    const auto add = [&](Uint128 term) {
      carries += __builtin_add_overflow(sum, term, &sum) ? 1 : 0;
    };
    std::int64_t i = 0;
    // A square is at most 2^126, so three of them cannot overflow.
    for (; i + 3 <= segment.size; i += 3) add(square(i) + square(i + 1) + square(i + 2));
    for (; i < segment.size; ++i) add(square(i));
  }
  for (unsigned i = 0; i < 4; ++i) {
    const auto digit = static_cast<std::uint64_t>(sum >> (i * ExactSum::digit_bits));
    exact_sum.squares[i] += digit & ExactSum::digit_mask;
  }
  exact_sum.squares[4] += carries;
}

}  // namespace ddp::detail
