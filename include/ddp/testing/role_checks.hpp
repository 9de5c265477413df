/// The checks of a policy that need no trainer. Each is collective.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <string>
#include <string_view>
#include <vector>

#include "ddp/detail/numeric.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/policy/buckets.hpp"
#include "ddp/policy/communicator/concept.hpp"
#include "ddp/policy/optimizer/concept.hpp"
#include "ddp/policy/schedule/schedule.hpp"
#include "ddp/testing/communicator_checks.hpp"
#include "ddp/testing/policy_checker.hpp"

namespace ddp::detail {

template <Optimizer P>
void check_optimizer(const PolicyChecker& checker, const P& optimizer) {
  const auto& names = P::state_names;
  for (const std::string_view name : names) {
    checker.require(
        !name.empty() && name != "master" && std::count(names.begin(), names.end(), name) == 1,
        "the state name '", name, "' is empty, repeated or the library's own");
  }
  const auto first = optimizer.coefficients(UpdateContext{1, optimizer.lr, true});
  for (const std::int64_t step : {2L, 1000L, 1'000'000'000'000L}) {
    for (const double x : optimizer.coefficients(UpdateContext{step, 0, false}))
      checker.require(is_finite(x), "it gives the coefficient ", x, " in step ", step, " at lr 0");
  }
  checker.require(optimizer.coefficients(UpdateContext{1, optimizer.lr, true}) == first,
                   "its coefficients depend on earlier calls");
}

inline bool places_each_once(const BucketPlan& plan, std::size_t gradients) {
  std::vector<std::size_t> placed;
  for (const auto& bucket : plan) placed.insert(placed.end(), bucket.begin(), bucket.end());
  std::sort(placed.begin(), placed.end());
  std::vector<std::size_t> all(gradients);
  std::iota(all.begin(), all.end(), 0);
  return placed == all;
}

/// Plans for gradients from empty to a terabyte in size, with and without dots in their names.
template <BucketPolicy P>
void check_bucket_policy(const PolicyChecker& checker, const P& policy) {
  for (const std::size_t count : {1U, 2U, 3U, 200U}) {
    std::vector<std::string> names(count);
    std::vector<BucketContext::Gradient> gradients(count);
    for (std::size_t i = 0; i < count; ++i) {
      names[i] = i % 5 == 0 ? concat("w", i) : concat("layers.", i / 2, ".w", i % 2);
      const std::int64_t bytes = (std::int64_t{1} << (13 * i % 41)) / 4 * 4;
      gradients[i] = {names[i], bytes, bytes, std::chrono::milliseconds{7 * i % 10}};
    }
    const BucketContext context{gradients};
    const BucketPlan plan = policy.plan(context);
    checker.require(places_each_once(plan, count), "its plan for ", count,
                     " gradients does not place each exactly once");
    checker.require(BucketPlan(policy.plan(context)) == plan, "it gives two plans for one model");
    if constexpr (LearningBucketPolicy<P>) {
      const BucketContext measured{gradients, ReductionCost{std::chrono::microseconds{50}, 1e9}};
      checker.require(places_each_once(policy.plan(measured), count), "what it learns for ", count,
                       " gradients does not place each exactly once");
    }
  }
}

template <SchedulePolicy P>
void check_schedule(const PolicyChecker& checker, const P& schedule) {
  const double first = schedule.factor(0);
  for (std::int64_t steps = 0; steps < 1'000'000'000'000; steps += steps / 4 + 1) {
    const double factor = schedule.factor(steps);
    checker.require(is_non_negative(factor), "its factor after ", steps, " steps is ", factor);
  }
  checker.require(schedule.factor(0) == first, "its factor depends on earlier calls");
}

/// Runs the checks of the policy's role. The other roles show their faults only in training.
template <class P>
void check_role(const PolicyChecker& checker, P policy) {
  if constexpr (Optimizer<P>) check_optimizer(checker, policy);
  if constexpr (BucketPolicy<P>) check_bucket_policy(checker, policy);
  if constexpr (SchedulePolicy<P>) check_schedule(checker, policy);
  if constexpr (Communicator<P>) CommunicatorChecks<P>{checker, policy}.run();
}

}  // namespace ddp::detail
