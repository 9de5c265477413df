#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <string_view>

#include "ddp/model/shape.hpp"
#include "ddp/policy/stream.hpp"

namespace ddp {

/// What a `TensorOptimizer` reads and writes, for one parameter. The arrays are on its device, and
/// all lie in the same `order`. `T` is `double` under `Fp64`, and else `float`.
template <class T, std::size_t States, std::size_t Coefficients>
struct WholeTensor {
  using Number = T;

  std::string_view name;
  Shape shape;
  Order order = Order::row_major;
  /// For a 16-bit parameter, its master weights.
  std::span<T> value;
  /// The clipped mean gradient, in memory that the optimizer may use as it likes.
  std::span<T> grad;
  /// In the order of the optimizer's `state_names`. Zero before the first update.
  std::array<std::span<T>, States> state{};
  /// What the optimizer's `coefficients` returned for this step and this parameter.
  std::array<double, Coefficients> coefficients{};
  /// On CUDA, where to enqueue the work.
  Stream stream{};
};

}  // namespace ddp
