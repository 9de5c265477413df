#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "ddp/detail/bytes.hpp"
#include "ddp/detail/data_type.hpp"
#include "ddp/world/call.hpp"

namespace ddp::detail {

/// Excludes pointers and views, because an address means nothing on another rank.
template <class T>
concept SelfContained = Plain<T> && !std::is_pointer_v<T> && !std::ranges::borrowed_range<T>;

template <class T>
concept PlainArray = std::ranges::contiguous_range<T> && std::ranges::sized_range<T> &&
                     SelfContained<std::ranges::range_value_t<T>>;

template <class T>
concept PlainValue = SelfContained<T> && !std::ranges::range<T>;

/// The world's collectives carry one value, or an array of values.
template <class T>
concept Payload = PlainValue<T> || PlainArray<T>;

/// An adapter specialises it to let the collectives take a framework's tensors.
template <class T>
struct TensorAdapter {
  static constexpr bool exists = false;
};

template <class T>
concept FrameworkTensor = TensorAdapter<T>::exists;

template <Payload T>
auto elements_of(const T& payload) {
  if constexpr (PlainArray<T>) {
    return std::span<const std::ranges::range_value_t<T>>{std::ranges::data(payload),
                                                          std::ranges::size(payload)};
  } else {
    return std::span<const T>{std::addressof(payload), 1};
  }
}

template <Payload T>
using ElementOf = typename decltype(elements_of(std::declval<const T&>()))::value_type;

template <class T>
concept NumericPayload = Payload<T> && Arithmetic<ElementOf<T>>;

template <class T>
concept ViewOrCArray = std::ranges::borrowed_range<T> || std::is_array_v<T>;

/// A collective returns a `T` for a `T`, or an owning container if `T` is a view or a C array.
template <Payload T>
using Received = std::conditional_t<
    ViewOrCArray<T>,
    std::conditional_t<std::same_as<T, std::string_view>, std::string, std::vector<ElementOf<T>>>,
    T>;

template <class T>
concept Resizable = requires(T& array) { array.resize(std::size_t{}); };

template <Payload T>
Received<T> decode(std::span<const std::byte> bytes) {
  Received<T> result{};
  if constexpr (Resizable<Received<T>>) result.resize(bytes.size() / sizeof(ElementOf<T>));
  if constexpr (PlainArray<T>) {
    copy_bytes(bytes, std::ranges::data(result));
  } else {
    copy_bytes(bytes, std::addressof(result));
  }
  return result;
}

/// Returns the signature of a call on `bytes` bytes of `Element`s.
template <class Element>
Call call_on(CallName name, std::size_t bytes) {
  const DataType type = data_type_of<Element>();
  return {.name = name, .type = type, .count = static_cast<std::int64_t>(bytes / type.bytes)};
}

/// Returns a signature that lets a resizable array have a different length on each rank.
template <Payload T>
Call call_on_any_length(CallName name, const T& payload) {
  Call call = call_on<ElementOf<T>>(name, elements_of(payload).size_bytes());
  if constexpr (Resizable<Received<T>>) call.count = Call::any_count;
  return call;
}

}  // namespace ddp::detail
