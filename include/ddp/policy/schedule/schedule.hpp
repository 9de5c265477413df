#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <utility>

#include "ddp/count.hpp"
#include "ddp/detail/annotations.hpp"
#include "ddp/detail/meta.hpp"
#include "ddp/policy/role.hpp"

namespace ddp {

/// Gives `factor(steps)`, which multiplies the optimizer's `lr` after `steps` updates.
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

/// The default schedule, which leaves the optimizer's `lr` as it is.
struct ConstantRate {
  using Role = role::Schedule;

  [[nodiscard]] static double factor(std::int64_t /*steps*/) { return 1; }
};

/// Raises the factor linearly, from 1/steps at the first update to 1 at update `steps`.
struct Warmup {
  using Role = role::Schedule;

  Count steps = 0;

  [[nodiscard]] DDP_DECL double factor(std::int64_t done) const;
};

/// Makes a schedule of any function from the number of updates so far to a factor on the rate.
class Schedule {
 public:
  using Role = role::Schedule;

  explicit Schedule(std::function<double(std::int64_t)> factor) : factor_{std::move(factor)} {}

  [[nodiscard]] double factor(std::int64_t steps) const { return factor_(steps); }

 private:
  std::function<double(std::int64_t)> factor_;
};

/// Scales a rate that was tuned at `base_batch`. A batch that is k times as large gets k times the
/// rate, which is reached gradually over `warmup_steps` (Goyal et al., arXiv:1706.02677).
struct LinearScaling {
  using Role = role::Schedule;

  Count batch = 0;
  Count base_batch = 0;
  Count warmup_steps = 0;

  [[nodiscard]] DDP_DECL double factor(std::int64_t done) const;
};

/// Works like `LinearScaling`, but scales the rate by the square root of k, which suits Adam.
struct SquareRootScaling {
  using Role = role::Schedule;

  Count batch = 0;
  Count base_batch = 0;
  Count warmup_steps = 0;

  [[nodiscard]] DDP_DECL double factor(std::int64_t done) const;
};

}  // namespace ddp

#if !defined(DDP_SEPARATE_COMPILATION)
#include "ddp/policy/schedule/impl/schedule.ipp"
#endif
