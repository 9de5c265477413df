#pragma once

#include <cmath>
#include <limits>

#include "ddp/detail/annotations.hpp"
#include "ddp/detail/numeric.hpp"

namespace ddp::detail {

/// The inputs of a `Decision` that the host has before the gradient's norm is known.
struct DecisionInputs {
  /// This is the number of samples, times the gradient's scale.
  double count = 0;
  double max_norm = 0;
  /// This is the largest number of the type in which the update computes.
  double largest = std::numeric_limits<float>::max();
};

/// Says whether and how to apply a reduced gradient. Equal inputs give every rank the same one.
struct Decision {
  double grad_norm = 0;
  /// This factor turns the summed gradient into the clipped mean.
  double grad_factor = 0;
  bool update = false;
};

DDP_ANY_DEVICE inline Decision decide(double sum_of_squares, const DecisionInputs& inputs) {
  constexpr double clip_epsilon = 1e-6;  // PyTorch's `clip_grad_norm_` uses this value.
  if (inputs.count == 0) return {};
  const double norm = quotient(std::sqrt(sum_of_squares), inputs.count);
  if (!is_finite(norm)) return {.grad_norm = norm};
  const double padded_norm = norm + clip_epsilon;
  const double clip = padded_norm > inputs.max_norm ? quotient(inputs.max_norm, padded_norm) : 1;
  const double factor = quotient(clip, inputs.count);
  // A tiny count can make the mean of finite gradients overflow.
  if (factor > inputs.largest || norm * clip > inputs.largest) return {.grad_norm = infinity()};
  return {.grad_norm = norm, .grad_factor = factor, .update = true};
}

}  // namespace ddp::detail
