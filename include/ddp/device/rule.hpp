#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>

#include "ddp/device/context.hpp"
#include "ddp/device/decision.hpp"
#include "ddp/device/fixed_point.hpp"
#include "ddp/device/segment.hpp"
#include "ddp/half.hpp"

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
  /// The state is in the order of the optimizer's `state_names`, and is zero before the first
  /// update.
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

/// The coefficients of one update. Tensors that have the same ones share a row.
struct CoefficientTable {
  /// This index marks a tensor that the update skips.
  static constexpr std::int32_t untouched = -1;

  /// The coefficients of each row in turn. A row is as long as its optimizer needs.
  std::span<const double> numbers;
  /// For each tensor, the index in `numbers` at which its row starts.
  std::span<const std::int32_t> rows;
};

/// The copies of the values that other ranks keep in shared memory. Only the CPU's kernel writes
/// them.
struct PeerCopies {
  /// For each copy, the bytes from an element of this rank to the same element there.
  const std::ptrdiff_t* distances = nullptr;
  std::size_t count = 0;
  /// The kernel stores a `Segment::tensor` here if a copy of it differed before the update.
  std::int64_t* differing = nullptr;
};

/// The arrays of one fused update.
struct UpdateJob {
  /// The targets are the values, and the sources are their reduced gradients.
  Segments segments;
  /// The optimizer's state arrays, on the device, each `state_pitch` elements after the last. For
  /// 16-bit values, one more follows: the master weights, of which the values are rounded copies.
  void* state = nullptr;
  std::int64_t state_pitch = 0;
  /// If this is set, it is laid out as a state array is, and becomes `value + (average - value) *
  /// decay`, or the value if `decay` is 0. That happens for untouched tensors too.
  void* average = nullptr;
  double decay = 0;
  PeerCopies peers{};
};

/// The arguments of an optimizer's kernel. All addresses are the device's.
struct UpdateArguments {
  UpdateJob job;
  /// These are the numbers of a `CoefficientTable`. They are `double`s on the CPU, and have the
  /// update's type on a GPU.
  const void* coefficients = nullptr;
  const std::int32_t* rows = nullptr;
  const Decision* decision = nullptr;
};

/// An optimizer's kernel for one type of value and one type of gradient.
using UpdateFunction = void (*)(const UpdateArguments& arguments, CUstream_st* stream);

/// The type in which the gradients of `float` tensors among 16-bit ones are reduced.
template <class Value, class Wire>
using FloatWire = std::conditional_t<Narrow<Value> && !std::same_as<Wire, Fixed>, float, Wire>;

/// Calls `X(Value, Wire)` for each pair of types that a precision and a summation can choose. The
/// compiled core has the kernels for all of them.
// clang-format off
#define DDP_FOR_EACH_FORMAT(X)                                              \
  X(float, float) X(float, bfloat16) X(float, float16) X(float, Fixed)      \
  X(bfloat16, bfloat16) X(bfloat16, float) X(bfloat16, Fixed)               \
  X(float16, float16) X(float16, float) X(float16, Fixed)                   \
  X(double, double) X(double, Fixed)
// clang-format on

}  // namespace detail
}  // namespace ddp
