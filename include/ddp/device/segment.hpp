#pragma once

#include <cstdint>

namespace ddp::detail {

/// Each tensor's place in an arena starts at, and is padded to, a multiple of this many elements.
/// So kernels move whole aligned vectors there.
inline constexpr std::int64_t granule = 16;

/// A run of elements that a kernel reads from `source` and writes to `target`: a tensor, mostly.
struct Segment {
  void* target = nullptr;
  const void* source = nullptr;
  std::int64_t size = 0;
  /// For an update: its index in `CoefficientTable::groups`.
  std::int64_t tensor = 0;
  /// Where it would start if the segments of its table were padded and laid end to end. Kernels
  /// divide their work by this index, and the optimizer's state is laid out by it.
  std::int64_t offset = 0;
};

/// A kernel's work: consecutive rows of a table in the device's memory. None is empty.
struct Segments {
  const Segment* rows = nullptr;
  std::int64_t count = 0;
  /// The range of offsets that they cover.
  std::int64_t start = 0;
  std::int64_t stop = 0;
  /// The one row, if there is no table.
  Segment only{};

  static Segments of(void* target, const void* source, std::int64_t size) {
    return {nullptr, size > 0 ? 1 : 0, 0, size, {target, source, size}};
  }

  [[nodiscard]] const Segment* begin() const { return rows != nullptr ? rows : &only; }
  [[nodiscard]] const Segment* end() const { return begin() + count; }
};

/// What a kernel does with a result and its target.
enum class Store : std::uint8_t {
  assign,
  add,
  /// For master weights and their 16-bit values. A target becomes its source plus its own rounding
  /// error, unless that would round to another value. So an unchanged target stays, and two
  /// trainers that write the same values lose none of each other's small steps.
  reconcile,
};

}  // namespace ddp::detail
