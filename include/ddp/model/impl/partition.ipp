#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "ddp/detail/text.hpp"
#include "ddp/error.hpp"
#include "ddp/model/partition.hpp"
#include "ddp/model/shape.hpp"

namespace ddp::detail {

inline Shape with_extent(const Shape& shape, std::int64_t dimension, std::int64_t extent) {
  std::vector<std::int64_t> extents{shape.extents().begin(), shape.extents().end()};
  extents.at(static_cast<std::size_t>(dimension)) = extent;
  return Shape::of(extents);
}

/// Returns the distance in memory between neighbours along a dimension.
inline std::int64_t stride_of(const Shape& shape, Order order, std::int64_t dimension) {
  const std::int64_t dimensions = std::ssize(shape.extents());
  // A dimension with a higher number here runs faster.
  const auto speed = [&](std::int64_t index) {
    if (order == Order::column_major) return -index;
    return order == Order::channels_last && index == 1 ? dimensions : index;
  };
  std::int64_t stride = 1;
  for (std::int64_t other = 0; other < dimensions; ++other)
    stride *= speed(other) > speed(dimension) ? shape[other] : 1;
  return stride;
}

DDP_DECL Partition Partition::combined_with(Partition other) const {
  Partition own = *this;
  const Partition unmarked{.is_tied = is_tied || other.is_tied};
  own.is_tied = other.is_tied = unmarked.is_tied;
  if (own != unmarked && other != unmarked && own != other)
    throw_error("a tensor has another mark already, and only ddp::tied combines with other marks");
  return own != unmarked ? own : other;
}

DDP_DECL Partition::Range Partition::range_in(const Block& block) const {
  const std::int64_t each = block.units / ranks;
  const std::int64_t rest = block.units % ranks;
  return {(rank * each + std::min<std::int64_t>(rank, rest)) * block.width,
          (each + (rank < rest ? 1 : 0)) * block.width};
}

DDP_DECL std::int64_t Partition::extent() const {
  std::int64_t total = 0;
  for (const Block& block : blocks) total += range_in(block).size;
  return total;
}

DDP_DECL std::int64_t Partition::whole_extent() const {
  std::int64_t total = 0;
  for (const Block& block : blocks) total += block.units * block.width;
  return total;
}

DDP_DECL Shape Partition::part_shape(const Shape& shape) const {
  return is_split() ? with_extent(shape, dimension, extent()) : shape;
}

DDP_DECL Shape Partition::whole_shape(const Shape& shape) const {
  return is_split() ? with_extent(shape, dimension, whole_extent()) : shape;
}

DDP_DECL void Partition::for_each_run(const Shape& shape, Order order, Range elements,
                                      UseRun use) const {
  if (elements.size == 0) return;
  if (!is_split()) return use(elements.start, elements.start, elements.size);
  const std::int64_t stride = stride_of(shape, order, dimension);
  const std::int64_t stop = elements.start + elements.size;
  const std::int64_t row = elements.start / (extent() * stride);
  std::int64_t own = row * extent() * stride;
  std::int64_t whole = row * whole_extent() * stride;
  while (own < stop) {
    for (const Block& block : blocks) {
      if (block.units == 0) break;
      const Range range = range_in(block);
      const std::int64_t first = std::max(own, elements.start);
      const std::int64_t last = std::min(own + range.size * stride, stop);
      if (first < last) use(first, whole + range.start * stride + first - own, last - first);
      own += range.size * stride;
      whole += block.units * block.width * stride;
    }
  }
}

DDP_DECL std::string Partition::describe() const {
  if (is_partial) return " with a partial gradient";
  if (!is_split()) return {};
  std::string text;
  for (const auto& [units, width] : blocks) {
    if (units > 0) text += concat(text.empty() ? "" : " + ", units, " x ", width);
  }
  return concat(" split along dimension ", dimension, " of ", text, " over ", ranks, " ranks");
}

}  // namespace ddp::detail
