#pragma once

#include "ddp/detail/text.hpp"
#include "ddp/model/shape.hpp"

namespace ddp {

void Shape::assign(const auto& extents) {
  if (extents.size() > max_dimensions) {
    detail::throw_error("a shape has at most ", max_dimensions, " dimensions, not ",
                        extents.size());
  }
  for (const std::int64_t extent : extents) {
    if (extent < 0) detail::throw_error("a shape cannot have the negative extent ", extent);
    if (__builtin_mul_overflow(size_, extent, &size_) || size_ > max_size) {
      detail::throw_error("a shape has at most ", max_size, " elements");
    }
    extents_[dimensions_++] = extent;
  }
}

DDP_DECL Shape::Shape(std::initializer_list<Count> extents) { assign(extents); }

DDP_DECL Shape Shape::of(std::span<const std::int64_t> extents) {
  Shape shape;
  shape.assign(extents);
  return shape;
}

DDP_DECL std::string detail::text_of(std::span<const std::int64_t> extents) {
  std::string text = "[";
  for (const std::int64_t extent : extents) text += concat(text.size() > 1 ? ", " : "", extent);
  return text + "]";
}

}  // namespace ddp
