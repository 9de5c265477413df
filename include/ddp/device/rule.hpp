#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "ddp/device/segment.hpp"

namespace ddp {

/// What an optimizer's rule reads and writes, for one element of one parameter.
///
/// `Number` stands for a `float` or a `double`, but may hold several elements at once, so a rule
/// cannot branch on it. It has + - * /, < and >, `sqrt`, `abs`, `min`, `max` and
/// `select(condition, a, b)`, and mixes with plain constants.
template <class N, std::size_t States, std::size_t Coefficients>
struct Element {
  using Number = N;

  // NOLINTBEGIN(*-avoid-c-arrays): these work in structured bindings on every device.
  Number value;
  /// The clipped mean gradient.
  Number grad;
  /// In the order of the optimizer's `state_names`. Zero before the first update.
  Number state[States > 0 ? States : 1];
  /// What the optimizer's `coefficients` returned for this step and this parameter.
  const Number (&coefficients)[Coefficients];  // NOLINT(*-ref-data-members)
  // NOLINTEND(*-avoid-c-arrays)
};

namespace detail {

/// The part of an optimizer that a kernel needs.
template <class O, std::size_t States, std::size_t Coefficients>
struct Rule {
  using Optimizer = O;
  static constexpr std::size_t states = States;
  static constexpr std::size_t coefficients = Coefficients;

  template <class Number>
  using ElementOf = Element<Number, States, Coefficients>;
};

/// What the host works out for an update. Tensors that are treated alike form a group.
struct CoefficientTable {
  /// In place of a group, for a tensor that the update leaves as it is.
  static constexpr std::int32_t untouched = -1;
  static constexpr std::array<std::int32_t, 1> one_tensor{0};

  /// Those of each group in turn.
  std::span<const double> numbers;
  /// By tensor.
  std::span<const std::int32_t> groups = one_tensor;
};

/// The arguments of the fused update.
struct UpdateJob {
  /// The targets are the values, and the sources their reduced gradients, in an arena.
  Segments segments;
  /// The optimizer's state arrays, on the device, each `state_pitch` elements after the last. For
  /// 16-bit values, one more follows: the master weights, of which the values are rounded copies.
  void* state = nullptr;
  std::int64_t state_pitch = 0;
};

}  // namespace detail
}  // namespace ddp
