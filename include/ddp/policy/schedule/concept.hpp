#pragma once

#include <concepts>
#include <cstdint>

#include "ddp/detail/meta.hpp"
#include "ddp/policy/role.hpp"

namespace ddp {

/// Gives `factor(steps)`: what multiplies the optimizer's `lr` after `steps` updates.
template <class P>
concept SchedulePolicy =
    detail::HasRole<P, role::Schedule> && requires(const P& policy, std::int64_t steps) {
      { policy.factor(steps) } -> std::convertible_to<double>;
    };

template <>
struct detail::Requirements<role::Schedule> {
  template <class P>
  static constexpr bool is_met = SchedulePolicy<P>;

  template <class P>
  static void explain() {
    static_assert(never<P>, "ddp: a schedule needs `double factor(std::int64_t steps) const`.");
  }
};

}  // namespace ddp
