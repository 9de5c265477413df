#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>

#include "ddp/count.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/error.hpp"

namespace ddp {

/// How a tensor's elements lie in memory.
enum class Order : std::uint8_t {
  /// The last index runs fastest.
  row_major,
  /// For a matrix: the first does, as by default in Eigen.
  column_major,
  /// As `row_major`, but the second index has moved to the end: NHWC for a shape NCHW.
  channels_last,
};

/// The extents of a tensor: `Shape{rows, columns}`. With none, it is a single number.
class Shape {
 public:
  Shape() = default;

  Shape(std::initializer_list<Count> extents) { assign(extents); }

  /// For a number of extents that is known only at run time.
  [[nodiscard]] static Shape of(std::span<const std::int64_t> extents) {
    Shape shape;
    shape.assign(extents);
    return shape;
  }

  [[nodiscard]] std::span<const std::int64_t> extents() const {
    return {extents_.data(), dimensions_};
  }
  [[nodiscard]] std::int64_t operator[](Count dimension) const {
    if (dimension < 0 || dimension >= std::ssize(extents()))
      detail::throw_error("a shape of ", dimensions_, " dimensions has no dimension ", dimension);
    return extents_[static_cast<std::size_t>(dimension)];
  }
  /// The number of elements.
  [[nodiscard]] std::int64_t size() const { return size_; }

  friend bool operator==(const Shape&, const Shape&) = default;

 private:
  static constexpr std::size_t max_dimensions = 8;
  static constexpr std::int64_t max_size = std::int64_t{1} << 48U;

  template <class Extents>
  void assign(const Extents& extents) {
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

  std::array<std::int64_t, max_dimensions> extents_{};
  std::size_t dimensions_ = 0;
  std::int64_t size_ = 1;
};

namespace detail {

/// As in `[2, 3]`.
inline std::string text_of(std::span<const std::int64_t> extents) {
  std::string text = "[";
  for (const std::int64_t extent : extents) text += concat(text.size() > 1 ? ", " : "", extent);
  return text + "]";
}

}  // namespace detail
}  // namespace ddp
