#pragma once

#include <concepts>

#include "ddp/detail/meta.hpp"
#include "ddp/policy/observer/finished_step.hpp"
#include "ddp/policy/role.hpp"

namespace ddp {

/// Hears of each step, on every rank. It may make collective calls of the world, and if it throws
/// the job fails. A trainer may have any number of observers, which it calls in their order.
///
/// It may also have `StepNeeds needs(std::int64_t steps) const`, which is asked before each step.
template <class P>
concept Observer = detail::HasRole<P, role::Observer> && std::move_constructible<P> &&
                   requires(P& policy, const FinishedStep& step) { policy.after_step(step); };

namespace detail {

template <>
struct Requirements<role::Observer> {
  template <class P>
  static constexpr bool is_met = Observer<P>;

  template <class P>
  static void explain() {
    static_assert(
        never<P>,
        "ddp: an observer needs `void after_step(const ddp::FinishedStep&)`, and must be movable.");
  }
};

}  // namespace detail
}  // namespace ddp
