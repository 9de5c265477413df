#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "ddp/detail/numeric.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/device/segment.hpp"

namespace ddp::detail {

/// Lists the work of a kernel once, where the device can read it. It may be cut into parts.
class SegmentTable {
 public:
  /// Appends a segment to the last part, and sets its offset.
  void add(Segment segment) {
    if (segment.size == 0) return;
    segment.offset = end_.offset;
    rows_.push_back(segment);
    end_ = {end_.row + 1, end_.offset + round_up(segment.size, granule)};
  }

  void end_part() { bounds_.push_back(end_); }

  /// Copies the table to the device. Call it once, after the last `add`.
  void upload(const MemorySpace& space) {
    const std::vector<Segment> rows = std::move(rows_);
    on_device_ = space.allocate(std::span{rows}.size_bytes());
    space.copy(std::as_bytes(std::span{rows}), on_device_.as<std::byte>().data(), MemorySpace{});
  }

  /// Returns the number of elements in all segments, with padding.
  [[nodiscard]] std::int64_t size() const { return end_.offset; }

  [[nodiscard]] Segments all() const { return between({}, end_); }
  [[nodiscard]] Segments part(std::size_t index) const {
    return between(bounds_[index], bounds_[index + 1]);
  }

 private:
  struct Bound {
    std::int64_t row = 0;
    std::int64_t offset = 0;
  };

  [[nodiscard]] Segments between(Bound first, Bound last) const {
    return {on_device_.as<Segment>().data() + first.row, last.row - first.row, first.offset,
            last.offset};
  }

  std::vector<Segment> rows_;
  std::vector<Bound> bounds_{Bound{}};
  Bound end_;
  Memory on_device_;
};

}  // namespace ddp::detail
