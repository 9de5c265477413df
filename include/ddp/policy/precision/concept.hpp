#pragma once

#include "ddp/detail/meta.hpp"
#include "ddp/policy/role.hpp"

namespace ddp {

/// Chooses `Scalar`, the type of the model's values and gradients and of the optimizer's state.
template <class P>
concept Precision =
    detail::HasRole<P, role::Precision> && detail::OneOf<typename P::Scalar, float, double>;

template <>
struct detail::Requirements<role::Precision> {
  template <class P>
  static constexpr bool is_met = Precision<P>;

  template <class P>
  static void explain() {
    static_assert(never<P>, "ddp: a precision needs `using Scalar = float;` or `= double;`.");
  }
};

}  // namespace ddp
