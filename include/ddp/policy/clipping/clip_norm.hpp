#pragma once

#include <concepts>
#include <limits>

#include "ddp/detail/meta.hpp"
#include "ddp/policy/role.hpp"

namespace ddp {

/// Limits the norm of the mean gradient to `max_norm()`, which the trainer calls once a step.
template <class P>
concept Clipping = detail::HasRole<P, role::Clipping> && requires(const P& policy) {
  { policy.max_norm() } -> std::convertible_to<double>;
};

template <class P>
struct detail::Requirements<role::Clipping, P> {
  static constexpr bool is_met = Clipping<P>;

  static void explain() {
    static_assert(never<P>, "ddp: a clipping policy needs `double max_norm() const`.");
  }
};

/// The default clipping policy, which leaves the gradient as it is.
struct NoClipping {
  using Role = role::Clipping;

  /// Returns a limit that no finite norm exceeds.
  [[nodiscard]] static double max_norm() { return std::numeric_limits<double>::max(); }
};

/// Multiplies the mean gradient by min(1, max / (norm + 1e-6)), like PyTorch's `clip_grad_norm_`.
struct ClipNorm {
  using Role = role::Clipping;

  double max = 1;

  /// Returns the norm to which a larger gradient is scaled down.
  [[nodiscard]] double max_norm() const { return max; }
};

}  // namespace ddp
