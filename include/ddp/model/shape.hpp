#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>

#include "ddp/count.hpp"
#include "ddp/detail/annotations.hpp"
#include "ddp/error.hpp"

namespace ddp {

/// The order of a tensor's elements in memory.
enum class Order : std::uint8_t {
  /// The last index runs fastest.
  row_major,
  /// The first index of a matrix runs fastest, as by default in Eigen.
  column_major,
  /// The second index runs fastest, and the others are row-major: NHWC for a shape NCHW.
  channels_last,
};

/// The extents of a tensor, as in `Shape{rows, columns}`. A shape without extents is a scalar's.
class Shape {
 public:
  Shape() = default;

  /// Throws if an extent is negative, or if there are over 8 extents or over 2^48 elements.
  DDP_DECL Shape(std::initializer_list<Count> extents);

  /// Makes a shape whose number of extents is known only at run time.
  [[nodiscard]] DDP_DECL static Shape of(std::span<const std::int64_t> extents);

  /// Returns the extents, outermost first.
  [[nodiscard]] std::span<const std::int64_t> extents() const {
    return {extents_.data(), dimensions_};
  }
  /// Returns one extent. Throws if the shape has no such dimension.
  [[nodiscard]] std::int64_t operator[](Count dimension) const {
    if (dimension < 0 || dimension >= std::ssize(extents()))
      detail::throw_error("a shape of ", dimensions_, " dimensions has no dimension ", dimension);
    return extents_[static_cast<std::size_t>(dimension)];
  }
  /// Returns the number of elements.
  [[nodiscard]] std::int64_t size() const { return size_; }

  friend bool operator==(const Shape&, const Shape&) = default;

 private:
  static constexpr std::size_t max_dimensions = 8;
  static constexpr std::int64_t max_size = std::int64_t{1} << 48U;

  void assign(const auto& extents);

  std::array<std::int64_t, max_dimensions> extents_{};
  std::size_t dimensions_ = 0;
  std::int64_t size_ = 1;
};

namespace detail {

/// Formats extents as in `[2, 3]`.
DDP_DECL std::string text_of(std::span<const std::int64_t> extents);

}  // namespace detail
}  // namespace ddp

#if !defined(DDP_SEPARATE_COMPILATION)
#include "ddp/model/impl/shape.ipp"
#endif
