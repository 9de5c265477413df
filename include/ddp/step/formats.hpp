#pragma once

#include <array>
#include <span>

#include "ddp/detail/data_type.hpp"
#include "ddp/device/fixed_point.hpp"
#include "ddp/device/rule.hpp"
#include "ddp/half.hpp"

namespace ddp::detail {

/// The types of one kind of tensor.
struct Format {
  /// The type of its values and gradients in the model.
  DataType value = data_type_of<float>();
  /// The type in which its gradients are reduced.
  DataType wire = value;
  /// The type of the update's arithmetic and of the optimizer's state.
  DataType wide = value;

  [[nodiscard]] bool has_master() const { return value != wide; }
  [[nodiscard]] bool is_fixed_point() const { return wire == data_type_of<Fixed>(); }
};

/// A trainer has at most two kinds of tensor: its precision's, and `float`s among 16-bit ones.
template <class T>
using PerKind = std::array<T, 2>;

template <class Value, class Wire>
std::span<const Format> formats_of() {
  static constexpr PerKind<Format> formats{
      Format{data_type_of<Value>(), data_type_of<Wire>(), data_type_of<Wide<Value>>()},
      Format{data_type_of<float>(), data_type_of<FloatWire<Value, Wire>>()}};
  return {formats.data(), Narrow<Value> ? 2U : 1U};
}

}  // namespace ddp::detail
