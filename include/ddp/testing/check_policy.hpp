#pragma once

#include <concepts>
#include <memory>
#include <type_traits>

#include "ddp/detail/meta.hpp"
#include "ddp/policy/communicator/concept.hpp"
#include "ddp/policy/communicator/host.hpp"
#include "ddp/policy/optimizer/concept.hpp"
#include "ddp/policy/selection.hpp"
#include "ddp/policy/sharding.hpp"
#include "ddp/testing/examiner.hpp"
#include "ddp/testing/role_checks.hpp"
#include "ddp/testing/subject.hpp"
#include "ddp/testing/training_checks.hpp"
#include "ddp/world/world.hpp"

namespace ddp::testing {

struct CheckOptions {
  /// For a communicator whose `reduce_bucket` does not give the exact sum.
  bool lossy = false;
};

/// Collective. Puts the policies that `make` returns, which must be alike, through the checks of
/// their role and through short training runs with the communicator `C`. If one fails, every rank
/// throws an `Error` that says how. All ranks must see the same `$TMPDIR`.
template <Communicator C = Host, std::invocable Make>
void check_policy(World& world, const Make& make, const CheckOptions& options = {}) {
  using Policy = std::invoke_result_t<const Make&>;
  detail::assert_policies(detail::TypeList<Policy>{});
  const detail::Examiner examiner{world, detail::type_name<Policy>()};
  detail::check_role(examiner, make());

  const detail::TrainingChecks checks{
      examiner,
      [&] { return std::make_unique<detail::SubjectWith<Policy, C, Replicated>>(world, make); },
      !options.lossy};
  if (Optimizer<Policy>) checks.check_descent();
  checks.check_skipped_steps();
  checks.check_resume();
  detail::SubjectWith<Policy, C, Zero3> sharded{world, make};
  checks.check_sharding(sharded);
}

/// The same for copies of one policy.
template <Communicator C = Host, std::copy_constructible Policy>
  requires(!std::invocable<Policy>)
void check_policy(World& world, const Policy& policy, const CheckOptions& options = {}) {
  check_policy<C>(world, [&] { return policy; }, options);
}

}  // namespace ddp::testing
