#pragma once

#include <cmath>
#include <concepts>
#include <cstdint>
#include <functional>
#include <utility>

#include "ddp/count.hpp"
#include "ddp/detail/meta.hpp"
#include "ddp/error.hpp"
#include "ddp/policy/role.hpp"

namespace ddp {

/// Gives `factor(steps)`, which multiplies the optimizer's `lr` after `steps` updates.
template <class P>
concept SchedulePolicy =
    detail::HasRole<P, role::Schedule> && requires(const P& policy, std::int64_t steps) {
      { policy.factor(steps) } -> std::convertible_to<double>;
    };

template <class P>
struct detail::Requirements<role::Schedule, P> {
  static constexpr bool is_met = SchedulePolicy<P>;

  static void explain() {
    static_assert(never<P>, "ddp: a schedule needs `double factor(std::int64_t steps) const`.");
  }
};

/// The default schedule, which leaves the optimizer's `lr` as it is.
struct ConstantRate {
  using Role = role::Schedule;

  /// Returns 1 for every step.
  [[nodiscard]] static double factor(std::int64_t /*steps*/) { return 1; }
};

/// Raises the factor linearly, from 1/steps at the first update to 1 at update `steps`.
struct Warmup {
  using Role = role::Schedule;

  Count steps = 0;

  /// Returns the factor on `lr` after `done` updates. Throws if `steps` is negative.
  [[nodiscard]] double factor(std::int64_t done) const {
    if (steps < 0) detail::throw_error("a warm-up cannot last ", steps, " steps");
    return done < steps ? static_cast<double>(done + 1) / static_cast<double>(steps) : 1;
  }
};

/// Makes a schedule of any function from the number of updates so far to a factor on the rate.
class Schedule {
 public:
  using Role = role::Schedule;

  /// Takes a function from the number of updates so far to the factor on `lr`.
  explicit Schedule(std::function<double(std::int64_t)> factor) : factor_{std::move(factor)} {}

  /// Returns the function's result for `steps`.
  [[nodiscard]] double factor(std::int64_t steps) const { return factor_(steps); }

 private:
  std::function<double(std::int64_t)> factor_;
};

namespace detail {

inline double batch_ratio(std::int64_t batch, std::int64_t base_batch) {
  if (batch < 1 || base_batch < 1) {
    throw_error("scaling the rate needs a batch (", batch, ") and a base_batch (", base_batch,
                ") of at least 1");
  }
  return static_cast<double>(batch) / static_cast<double>(base_batch);
}

/// Rises linearly from 1 at the first update to `target`. A target below 1 needs no warm-up.
inline double ramp_to(double target, std::int64_t warmup_steps, std::int64_t done) {
  if (warmup_steps < 0) throw_error("a warm-up cannot last ", warmup_steps, " steps");
  if (target <= 1 || done >= warmup_steps) return target;
  return 1 + (target - 1) * static_cast<double>(done) / static_cast<double>(warmup_steps);
}

}  // namespace detail

/// Scales a rate that was tuned at `base_batch`. A batch that is k times as large gets k times the
/// rate, which is reached gradually over `warmup_steps` (Goyal et al., arXiv:1706.02677).
struct LinearScaling {
  using Role = role::Schedule;

  Count batch = 0;
  Count base_batch = 0;
  Count warmup_steps = 0;

  /// Returns the factor on `lr` after `done` updates. It ramps to `batch / base_batch`.
  [[nodiscard]] double factor(std::int64_t done) const {
    return detail::ramp_to(detail::batch_ratio(batch, base_batch), warmup_steps, done);
  }
};

/// Works like `LinearScaling`, but scales the rate by the square root of k, which suits Adam.
struct SquareRootScaling {
  using Role = role::Schedule;

  Count batch = 0;
  Count base_batch = 0;
  Count warmup_steps = 0;

  /// Returns the factor on `lr` after `done` updates. It ramps to `sqrt(batch / base_batch)`.
  [[nodiscard]] double factor(std::int64_t done) const {
    return detail::ramp_to(std::sqrt(detail::batch_ratio(batch, base_batch)), warmup_steps, done);
  }
};

}  // namespace ddp
