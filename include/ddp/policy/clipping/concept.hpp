#pragma once

#include <concepts>

#include "ddp/detail/meta.hpp"
#include "ddp/policy/role.hpp"

namespace ddp {

/// Gives `max_norm()`, the limit on the norm of the mean gradient. It is asked once a step.
template <class P>
concept Clipping = detail::HasRole<P, role::Clipping> && requires(const P& policy) {
  { policy.max_norm() } -> std::convertible_to<double>;
};

template <>
struct detail::Requirements<role::Clipping> {
  template <class P>
  static constexpr bool is_met = Clipping<P>;

  template <class P>
  static void explain() {
    static_assert(never<P>, "ddp: a clipping policy needs `double max_norm() const`.");
  }
};

}  // namespace ddp
