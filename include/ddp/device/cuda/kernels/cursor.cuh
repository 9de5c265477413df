/// Assigns elements to threads. The work is divided by offset and not by tensor, so one launch
/// serves any number of tensors, and each block has as much to do as any other.
#pragma once

#include <cstdint>

#include "ddp/device/segment.hpp"

namespace ddp::detail {

inline constexpr int warp_threads = 32;
inline constexpr unsigned whole_warp = ~0U;  // This mask selects all threads of a warp.
inline constexpr int block_threads = 256;
inline constexpr int chunks_per_thread = 8;

/// The number of offsets that a block of an element-wise kernel covers.
template <int Lanes>
inline constexpr std::int64_t block_offsets =
    std::int64_t{block_threads} * chunks_per_thread * Lanes;

/// One thread's position among the segments. It only moves forward.
class Cursor {
 public:
  __device__ explicit Cursor(const Segments& segments)
      : rows_{segments.rows}, count_{segments.count}, segment_{segments.only} {}

  /// Moves to `offset`, and returns how many elements, up to `limit`, the segment has from there.
  __device__ int seek(std::int64_t offset, int limit) {
    if (offset >= segment_.offset + segment_.size) segment_ = find(offset);
    index_ = offset - segment_.offset;
    const std::int64_t left = segment_.size - index_;
    if (left <= 0) return 0;
    return left < limit ? static_cast<int>(left) : limit;
  }

  [[nodiscard]] __device__ std::int64_t offset() const { return segment_.offset + index_; }
  [[nodiscard]] __device__ std::int64_t tensor() const { return segment_.tensor; }

  template <class T>
  [[nodiscard]] __device__ T* target() const {
    return static_cast<T*>(segment_.target) + index_;
  }

  template <class T>
  [[nodiscard]] __device__ const T* source() const {
    return static_cast<const T*>(segment_.source) + index_;
  }

 private:
  /// Returns the last segment that starts at or before `offset`.
  [[nodiscard]] __device__ Segment find(std::int64_t offset) const {
    const Segment* first = rows_;
    for (std::int64_t count = count_; count > 1;) {
      const std::int64_t half = count / 2;
      if (first[half].offset <= offset) first += half;
      count -= half;
    }
    return *first;
  }

  const Segment* rows_;
  std::int64_t count_;
  Segment segment_;
  std::int64_t index_ = 0;
};

/// Calls `body(cursor, count)` for each of this thread's runs of up to `Lanes` elements.
/// Neighbouring threads get neighbouring runs.
template <int Lanes, class Body>
__device__ void for_each_chunk(const Segments& segments, Body body) {
  Cursor cursor{segments};
  std::int64_t offset =
      segments.start + blockIdx.x * block_offsets<Lanes> + threadIdx.x * std::int64_t{Lanes};
#pragma unroll 1
  for (int i = 0; i < chunks_per_thread && offset < segments.stop; ++i) {
    if (const int count = cursor.seek(offset, Lanes); count > 0) body(cursor, count);
    offset += std::int64_t{block_threads} * Lanes;
  }
}

}  // namespace ddp::detail
