/// The sum of squares, in the order of `norm_order.hpp`, and the decision that follows from it.
#pragma once

#include <cstdint>

#include "ddp/device/cuda/kernels/chunk.cuh"
#include "ddp/device/cuda/kernels/cursor.cuh"
#include "ddp/device/cuda/kernels/rounded.cuh"
#include "ddp/device/cuda/launchers.hpp"
#include "ddp/device/decision.hpp"
#include "ddp/device/norm_order.hpp"
#include "ddp/device/segment.hpp"
#include "ddp/half.hpp"

namespace ddp::detail {

/// The columns of a tile, of which each thread of a warp holds a chunk's worth.
template <class T>
class Columns {
 public:
  static constexpr int lanes = lanes_of<T>;
  static constexpr int width = warp_threads * lanes;
  static_assert(width == norm_columns<T>);

  /// Returns this thread's first column.
  __device__ static int first() { return static_cast<int>(threadIdx.x % warp_threads) * lanes; }

  __device__ void add(const Chunk<T>& chunk) {
#pragma unroll
    for (int i = 0; i < lanes; ++i) sums_[i] += chunk.lane[i];
  }

  __device__ void add_squares(const Chunk<T>& chunk) {
#pragma unroll
    for (int i = 0; i < lanes; ++i) {
      const Rounded<double> x = static_cast<Wide<T>>(chunk.lane[i]);
      sums_[i] += x * x;
    }
  }

  /// Adds up the columns into `total`. Every thread of the warp must call it.
  __device__ void fold_into(double* total, Store how = Store::assign) {
#pragma unroll
    for (unsigned half = warp_threads / 2; half > 0; half /= 2) {
#pragma unroll
      for (Rounded<double>& sum : sums_) sum += __shfl_down_sync(whole_warp, sum.number(), half);
    }
#pragma unroll
    for (int half = lanes / 2; half > 0; half /= 2) {
#pragma unroll
      for (int i = 0; i < half; ++i) sums_[i] += sums_[half + i];
    }
    if (first() == 0) *total = (sums_[0] + (how == Store::add ? *total : 0)).number();
  }

 private:
  Rounded<double> sums_[lanes];  // NOLINT(*-avoid-c-arrays)
};

inline constexpr int tiles_per_block = block_threads / warp_threads;

/// Each warp sums the squares of one tile.
template <class T>
__global__ void __launch_bounds__(block_threads) tile_kernel(Segments segments, double* tiles) {
  const std::int64_t tile = segments.start / norm_tile +
                            blockIdx.x * std::int64_t{tiles_per_block} + threadIdx.x / warp_threads;
  const std::int64_t start = tile * norm_tile;
  if (start >= segments.stop) return;

  Columns<T> columns;
  Cursor cursor{segments};
  // A whole and aligned tile keeps many loads in flight.
  if (cursor.seek(start, norm_tile) == norm_tile && is_aligned(cursor.source<T>())) {
    const T* elements = cursor.source<T>() + Columns<T>::first();
#pragma unroll 8
    for (int i = 0; i < norm_tile; i += Columns<T>::width)
      columns.add_squares(Chunk<T>::load(elements + i));
  } else {
    const std::int64_t stop = start + norm_tile < segments.stop ? start + norm_tile : segments.stop;
#pragma unroll 1
    for (std::int64_t at = start + Columns<T>::first(); at < stop; at += Columns<T>::width) {
      const int count = cursor.seek(at, lanes_of<T>);
      columns.add_squares(Chunk<T>::load(cursor.source<T>(), count));
    }
  }
  columns.fold_into(tiles + tile);
}

/// One warp sums the tiles.
template <class = void>
__global__ void total_kernel(const double* tiles, std::int64_t count, double* total, Store how) {
  using Sums = Columns<double>;
  Sums columns;
  constexpr int batch = 8;  // This many loads are in flight.
  std::int64_t at = Sums::first();
#pragma unroll 1
  for (; at + std::int64_t{batch} * Sums::width <= count; at += std::int64_t{batch} * Sums::width) {
#pragma unroll
    for (int i = 0; i < batch * Sums::width; i += Sums::width)
      columns.add(Chunk<double>::load(tiles + at + i));
  }
#pragma unroll 1
  for (; at < count; at += Sums::width) {
    columns.add(Chunk<double>::load(tiles + at, at + Sums::lanes <= count ? Sums::lanes : 1));
  }
  columns.fold_into(total, how);
}

/// Runs `decide` on one thread.
template <class = void>
__global__ void decide_kernel(DecideArguments arguments) {
  const volatile int& has_failed = arguments.status->has_failed;
  const Decision decision = has_failed != 0 && !arguments.ignores_failures
                                ? Decision{}
                                : decide(*arguments.sum_of_squares, arguments.inputs);
  *arguments.decision = decision;
  arguments.status->decision = decision;
}

}  // namespace ddp::detail
