#pragma once

#include <cstdint>

namespace ddp::detail {

/// Each tensor's range in a flat array is aligned and padded to a multiple of this many elements,
/// so that kernels can move whole aligned vectors.
inline constexpr std::int64_t granule = 16;

/// A run of elements, usually a tensor, that a kernel reads from `source` and writes to `target`.
struct Segment {
  void* target = nullptr;
  const void* source = nullptr;
  std::int64_t size = 0;
  /// An update uses this as the index into `CoefficientTable::rows`.
  std::int64_t tensor = 0;
  /// This is where the segment would start if all segments of its table were padded and
  /// concatenated. Kernels divide their work by this index, and the optimizer's state is laid out
  /// by it.
  std::int64_t offset = 0;
};

/// A kernel's work, which is consecutive rows of a table in the device's memory. No row is empty.
struct Segments {
  const Segment* rows = nullptr;
  std::int64_t count = 0;
  /// The rows cover the offsets from `start` up to `stop`.
  std::int64_t start = 0;
  std::int64_t stop = 0;
  /// This is the only row if `rows` is null.
  Segment only{};

  static Segments of(void* target, const void* source, std::int64_t size) {
    return {nullptr, size > 0 ? 1 : 0, 0, size, {target, source, size}};
  }

  [[nodiscard]] const Segment* begin() const { return rows != nullptr ? rows : &only; }
  [[nodiscard]] const Segment* end() const { return begin() + count; }
};

/// Says how a kernel combines a result with its target.
enum class Store : std::uint8_t {
  assign,
  add,
  /// Updates master weights from their 16-bit values. A target becomes its source plus its own
  /// rounding error, unless that would round to another value. So a target whose source is
  /// unchanged keeps its value, and two trainers that write the same values lose none of each
  /// other's small steps.
  reconcile,
};

}  // namespace ddp::detail
