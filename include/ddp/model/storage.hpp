#pragma once

#include <cstddef>
#include <memory>
#include <ranges>
#include <span>
#include <type_traits>
#include <utility>

#include "ddp/detail/data_type.hpp"
#include "ddp/model/shape.hpp"

namespace ddp::detail {

/// Where a tensor's elements are, and how they are arranged.
template <class T>
struct Storage {
  using Element = T;

  T* data = nullptr;
  Shape shape{};
  Order order = Order::row_major;
  bool is_dense = true;
  bool is_on_gpu = false;

  [[nodiscard]] std::span<T> elements() const {
    return {data, data != nullptr ? static_cast<std::size_t>(shape.size()) : 0};
  }
};

template <class T>
concept NumberArray = std::ranges::contiguous_range<T> && std::ranges::sized_range<T> &&
                      Numeric<std::ranges::range_value_t<T>>;

/// Makes a type nameable in `visit`. This template covers single numbers and contiguous ranges of
/// them. An adapter such as `ddp/eigen.hpp` specialises it, with the same two members.
template <class S>
struct StorageTraits {
  /// Whether the elements outlive the object, so that a temporary may be visited.
  static constexpr bool is_view = std::ranges::enable_borrowed_range<S>;

  template <class Object>
    requires NumberArray<Object> || Numeric<Object>
  static auto describe(Object& object) {
    if constexpr (NumberArray<Object>) {
      auto* data = std::ranges::data(object);
      return Storage<std::remove_pointer_t<decltype(data)>>{data, {std::ranges::size(object)}};
    } else {
      return Storage<Object>{std::addressof(object)};
    }
  }
};

template <class S>
concept Describable =
    requires(S& object) { StorageTraits<std::remove_cvref_t<S>>::describe(object); };

template <Describable S>
auto storage_of(S& object) {
  return StorageTraits<std::remove_cvref_t<S>>::describe(object);
}

template <Describable S>
using StoredElement = typename decltype(storage_of(std::declval<S&>()))::Element;

/// `S`, as deduced for a forwarding reference, names elements that can be written later on.
template <class S>
concept LastingStorage =
    Describable<S> && !std::is_const_v<StoredElement<S>> &&
    (std::is_lvalue_reference_v<S> || StorageTraits<std::remove_cvref_t<S>>::is_view);

}  // namespace ddp::detail
