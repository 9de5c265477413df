#pragma once

#include <concepts>
#include <cstddef>

#include "ddp/count.hpp"
#include "ddp/detail/data_type.hpp"
#include "ddp/model/shape.hpp"
#include "ddp/model/storage.hpp"

namespace ddp {

/// A view of a row-major tensor in the host's memory: `HostSpan{pointer, size}`, or
/// `HostSpan{pointer, {rows, columns}}`. It gives a shape to a part of a flat buffer.
template <class T>
class HostSpan {
 public:
  HostSpan() = default;
  /// Views the tensor of this shape at `data`.
  HostSpan(T* data, const Shape& shape) : data_{data}, shape_{shape} {}
  /// Views `size` elements at `data`, as a tensor of one dimension.
  template <std::convertible_to<Count> Size>
  HostSpan(T* data, Size size) : data_{data}, shape_{size} {}

  /// Returns the address of the first element.
  [[nodiscard]] T* data() const { return data_; }
  /// Returns the tensor's shape.
  [[nodiscard]] const Shape& shape() const { return shape_; }
  /// Returns the number of elements.
  [[nodiscard]] std::size_t size() const { return static_cast<std::size_t>(shape_.size()); }

 private:
  T* data_ = nullptr;
  Shape shape_{0};
};

template <detail::Numeric T>
struct detail::StorageTraits<HostSpan<T>> {
  static constexpr bool is_view = true;

  static Storage<T> describe(const HostSpan<T>& span) { return {span.data(), span.shape()}; }
};

}  // namespace ddp
