#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <type_traits>
#include <utility>

#include "ddp/detail/data_type.hpp"
#include "ddp/detail/meta.hpp"
#include "ddp/model/shape.hpp"

namespace ddp {
namespace detail {

struct Partition;

/// Describes where a tensor's elements are, and how they are arranged.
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

/// Lets `visit` take a type. This template covers single numbers and contiguous ranges of them. An
/// adapter such as `ddp/eigen.hpp` specialises it, with the same two members.
template <class S>
struct StorageTraits {
  /// It is true if the elements outlive the object, so that a temporary may be visited.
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

/// Holds if `S`, as deduced for a forwarding reference, is writable and outlives the call.
template <class S>
concept LastingStorage =
    Describable<S> && !std::is_const_v<StoredElement<S>> &&
    (std::is_lvalue_reference_v<S> || StorageTraits<std::remove_cvref_t<S>>::is_view);

template <class T>
struct Buffer {
  Storage<T> storage;
  bool is_constant = false;
  const Partition* mark = nullptr;  // It is valid only during a visit.
};

template <class T>
inline constexpr bool is_buffer = is_a<T, Buffer>;

}  // namespace detail

/// Marks storage that belongs to the model but is not trained, such as running statistics:
/// `visit("mean", ddp::buffer(mean))`. After each step, all ranks have rank 0's values. A step that
/// is skipped undoes what its closures wrote.
template <detail::LastingStorage S>
[[nodiscard]] auto buffer(S&& storage) {  // NOLINT(cppcoreguidelines-missing-std-forward)
  return detail::Buffer<detail::StoredElement<S>>{detail::storage_of(storage)};
}

/// Marks storage that no closure writes, such as frozen weights. Every rank starts with rank 0's
/// values, and checkpoints hold them, but a step spends no time on them.
template <detail::LastingStorage S>
[[nodiscard]] auto constant(S&& storage) {  // NOLINT(cppcoreguidelines-missing-std-forward)
  return detail::Buffer<detail::StoredElement<S>>{detail::storage_of(storage),
                                                  /*is_constant=*/true};
}

}  // namespace ddp
