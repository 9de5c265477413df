#pragma once

#include <concepts>
#include <cstddef>

#include "ddp/count.hpp"
#include "ddp/detail/data_type.hpp"
#include "ddp/model/shape.hpp"
#include "ddp/model/storage.hpp"

namespace ddp {

/// A view of a row-major tensor in a GPU's memory: `DeviceSpan{pointer, size}`, or
/// `DeviceSpan{pointer, {rows, columns}}`. The host cannot read through it, so it has no iterators.
template <class T>
class DeviceSpan {
 public:
  DeviceSpan() = default;
  /// Views the tensor of this shape at `data`.
  DeviceSpan(T* data, const Shape& shape) : data_{data}, shape_{shape} {}
  /// Views `size` elements at `data`, as a tensor of one dimension.
  template <std::convertible_to<Count> Size>
  DeviceSpan(T* data, Size size) : data_{data}, shape_{size} {}

  /// Returns the device pointer to the first element.
  [[nodiscard]] T* data() const { return data_; }
  /// Returns the tensor's shape.
  [[nodiscard]] const Shape& shape() const { return shape_; }
  /// Returns the number of elements.
  [[nodiscard]] std::size_t size() const { return static_cast<std::size_t>(shape_.size()); }
  /// Returns the size of all elements in bytes.
  [[nodiscard]] std::size_t size_bytes() const { return size() * sizeof(T); }

 private:
  T* data_ = nullptr;
  Shape shape_{0};
};

template <detail::Numeric T>
struct detail::StorageTraits<DeviceSpan<T>> {
  static constexpr bool is_view = true;

  static Storage<T> describe(const DeviceSpan<T>& span) {
    return {.data = span.data(), .shape = span.shape(), .is_on_gpu = true};
  }
};

}  // namespace ddp
