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
  DeviceSpan(T* data, const Shape& shape) : data_{data}, shape_{shape} {}
  template <std::convertible_to<Count> Size>
  DeviceSpan(T* data, Size size) : data_{data}, shape_{size} {}

  /// These mean what they do for `std::span`, except that `data()` is a device pointer.
  [[nodiscard]] T* data() const { return data_; }
  [[nodiscard]] const Shape& shape() const { return shape_; }
  [[nodiscard]] std::size_t size() const { return static_cast<std::size_t>(shape_.size()); }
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
