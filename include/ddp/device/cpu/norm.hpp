#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "ddp/detail/annotations.hpp"
#include "ddp/detail/numeric.hpp"
#include "ddp/device/cpu/simd/dispatch.hpp"
#include "ddp/device/cpu/simd/pack.hpp"
#include "ddp/device/norm_order.hpp"
#include "ddp/device/segment.hpp"
#include "ddp/half.hpp"

namespace ddp::detail {

/// Adds the sums of tiles in the order of `norm_order.hpp`.
class TileTotal {
 public:
  void add(std::size_t tile, double sum) {
    double& column = columns_[tile % columns_.size()];
    column = opaque(column + sum);
  }

  double fold() {
    for (std::size_t half = columns_.size() / 2; half > 0; half /= 2) {
      for (std::size_t k = 0; k < half; ++k) add(k, columns_[half + k]);
    }
    return columns_.front();
  }

 private:
  std::array<double, norm_columns<double>> columns_{};
};

/// Adds squares in the order of `norm_order.hpp`, whatever the width of the registers. Each tile's
/// sum goes to `tile_sums` if that is set, and otherwise to `total`.
template <class T>
struct SumOfSquaresKernel {
  Segments segments;
  double* tile_sums = nullptr;
  TileTotal* total = nullptr;

  template <class Isa>
  DDP_INLINE void run() const {
    using Number = Pack<double, Isa>;
    alignas(Number) Columns columns{};
    const Segment* segment = std::partition_point(
        segments.begin(), segments.end(),
        [&](const Segment& any) { return any.offset + any.size <= segments.start; });
    for (; segment != segments.end() && segment->offset < segments.stop; ++segment) {
      const T* elements = static_cast<const T*>(segment->source);
      const std::int64_t size = std::min(segment->size, segments.stop - segment->offset);
      std::int64_t at = std::max(segment->offset, segments.start);
      for (std::int64_t i = at - segment->offset; i < size; i = at - segment->offset) {
        const std::int64_t rest = std::min(size - i, norm_tile - at % norm_tile);
        if (at % row == 0 && rest >= row) {
          add_rows<Isa>(elements + i, rest / row, columns);
          at += rest / row * row;
        } else {
          std::array<T, granule> padded{};
          const bool is_whole = rest >= granule;
          if (!is_whole) std::copy(elements + i, elements + size, padded.begin());
          add_granule<Isa>(is_whole ? elements + i : padded.data(),
                           &columns[static_cast<std::size_t>(at % row)]);
          at += granule;
        }
        if (at % norm_tile == 0 || at >= segments.stop) {
          keep(static_cast<std::size_t>((at - 1) / norm_tile), fold<Number>(columns));
          columns = {};
        }
      }
    }
  }

 private:
  using Columns = std::array<double, norm_columns<T>>;
  static constexpr std::int64_t row = norm_columns<T>;

  /// Adds a square to each column, `rows` times.
  template <class Isa>
  DDP_INLINE static void add_rows(const T* elements, std::int64_t rows, Columns& columns) {
    for (const T* const end = elements + rows * row; elements != end; elements += row) {
      DDP_UNROLL
      for (std::size_t k = 0; k < columns.size(); k += granule) {
        prefetch_ahead(elements + k);
        add_granule<Isa>(elements + k, &columns[k]);
      }
    }
  }

  void keep(std::size_t tile, double sum) const {
    if (tile_sums == nullptr) return total->add(tile, sum);
    tile_sums[tile] = sum;
  }

  template <class Isa>
  DDP_INLINE static void add_granule(const T* elements, double* sums) {
    using Number = Pack<double, Isa>;
    std::array<float, granule> spare{};
    const Wide<T>* wide = widen_all<Isa>(elements, spare);
    DDP_UNROLL
    for (std::size_t k = 0; k < granule; k += Number::lanes) {
      const Number x = Number::widen(wide + k);
      (Number::load(sums + k) + x * x).store(sums + k);
    }
  }

  /// Adds the upper half of `sums` to the lower until one sum is left. Once a half is narrower than
  /// a register, the extra lanes hold sums that nothing reads.
  template <class Number, std::size_t Size>
  DDP_INLINE static double fold(std::array<double, Size>& sums) {
    for (std::size_t half = Size / 2; half > 0; half /= 2) {
      for (std::size_t k = 0; k < half; k += Number::lanes) {
        (Number::load(&sums[k]) + Number::load(&sums[half + k])).store(&sums[k]);
      }
    }
    return sums.front();
  }
};

/// Returns the sum of the squares of the sources, which is not finite if any element is not.
template <class T>
double sum_of_squares(const Segments& segments) {
  const IeeeMode mode;
  TileTotal total;
  SumOfSquaresKernel<T> kernel{segments, nullptr, &total};
  run_simd(kernel);
  return total.fold();
}

/// See `Backend::square_tiles`.
template <class T>
void square_tiles(const Segments& segments, double* tile_sums) {  // NOLINT(*-non-const-parameter)
  SumOfSquaresKernel<T> kernel{segments, tile_sums};
  run_simd(kernel);
}

}  // namespace ddp::detail
