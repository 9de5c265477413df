#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <span>
#include <type_traits>

#include "ddp/detail/data_type.hpp"
#include "ddp/device/fixed_point.hpp"
#include "ddp/half.hpp"

namespace ddp::detail {

/// The types of one kind of tensor.
struct Format {
  /// Of its values and gradients in the model.
  DataType value = data_type_of<float>();
  /// Of its gradients as they are reduced.
  DataType wire = value;
  /// Of the update's arithmetic and state.
  DataType wide = value;

  [[nodiscard]] bool has_master() const { return value != wide; }
  [[nodiscard]] bool is_fixed_point() const { return wire == data_type_of<Fixed>(); }
};

/// A trainer has at most two kinds of tensor: its precision's, and `float`s among 16-bit ones.
inline constexpr std::size_t max_kinds = 2;

template <class T>
using PerKind = std::array<T, max_kinds>;

template <class Value, class Wire>
std::span<const Format> formats_of() {
  using MixedWire = std::conditional_t<std::same_as<Wire, Fixed>, Fixed, float>;
  static constexpr PerKind<Format> formats{
      Format{data_type_of<Value>(), data_type_of<Wire>(), data_type_of<Wide<Value>>()},
      Format{data_type_of<float>(), data_type_of<MixedWire>()}};
  return std::span{formats}.first(Narrow<Value> ? 2 : 1);
}

}  // namespace ddp::detail
