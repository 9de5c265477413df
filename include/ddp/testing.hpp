/// The checks that the shipped policies pass, which you can run on your own policies.
#pragma once

#include <algorithm>
#include <chrono>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <numeric>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "ddp/detail/meta.hpp"
#include "ddp/detail/numeric.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/half.hpp"
#include "ddp/model/parameter.hpp"
#include "ddp/policy/buckets.hpp"
#include "ddp/policy/communicator/concept.hpp"
#include "ddp/policy/communicator/host.hpp"
#include "ddp/policy/optimizer/concept.hpp"
#include "ddp/policy/precision.hpp"
#include "ddp/policy/schedule/schedule.hpp"
#include "ddp/policy/selection.hpp"
#include "ddp/policy/sharding.hpp"
#include "ddp/step/backward.hpp"
#include "ddp/step/loss.hpp"
#include "ddp/testing/checks.hpp"
#include "ddp/testing/communicator_checks.hpp"
#include "ddp/trainer.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

template <Optimizer P>
void check_optimizer(const PolicyChecker& checker, const P& optimizer) {
  const auto& names = P::state_names;
  for (const std::string_view name : names) {
    checker.require(!name.empty() && name != "master" && name != "ema" &&
                        std::count(names.begin(), names.end(), name) == 1,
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

/// Checks the plans for gradients of 0 bytes to a terabyte, with and without dots in their names.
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

/// Checks the schedules for up to 8 ranks with up to 3 stages each, and up to 20 micro-batches.
template <PipeliningPolicy P>
void check_pipelining(const PolicyChecker& checker, const P& policy) {
  const auto list = [&](const PipelineContext& context) { return policy.actions(context); };
  std::string fault;
  try {
    for (int ranks = 1; ranks <= 8; ++ranks) {
      for (int stages = ranks; stages <= 3 * ranks; stages += ranks) {
        for (std::int64_t micro_batches = 0; micro_batches <= 20; ++micro_batches) {
          const PipelineContext context{0, ranks, stages, micro_batches};
          if (checked_schedule(list, context) != checked_schedule(list, context))
            throw_error("its actions depend on earlier calls");
        }
      }
    }
  } catch (const Error& error) {
    fault = error.what();
  }
  checker.require(fault.empty(), fault);
}

/// Collective. Runs the checks that need no trainer. Other roles show their faults only in
/// training.
template <class P>
void check_role(const PolicyChecker& checker, P policy) {
  if constexpr (Optimizer<P>) check_optimizer(checker, policy);
  if constexpr (BucketPolicy<P>) check_bucket_policy(checker, policy);
  if constexpr (SchedulePolicy<P>) check_schedule(checker, policy);
  if constexpr (PipeliningPolicy<P>) check_pipelining(checker, policy);
  if constexpr (Communicator<P>) CommunicatorChecks<P>{checker, policy}.run();
}

template <class T>
struct TestModel {
  TestModel() {
    for (const std::size_t size : TestTrainer::sizes) tensors.emplace_back(Shape{size});
  }

  void visit_parameters(auto&& visit) { visit("tensors", tensors); }

  std::vector<Parameter<T>> tensors;
};

/// Trains with `Policy`. The communicator is `C`, unless the policy is itself a communicator.
template <class Policy, Communicator C, Sharding Stage>
class TestTrainerWith final : public TestTrainer {
 public:
  TestTrainerWith(World& world, const auto& make) : trainer_{build(model_, world, make)} {}

  StepReport step(const std::vector<float>& gradient) override {
    if (gradient.empty()) return trainer_.step();
    return trainer_.step([&](Backward& pass) {
      std::size_t end = gradient.size();
      for (std::size_t t = sizes.size(); t-- > 0;) {
        std::vector<T> scaled(sizes[t]);
        for (std::size_t i = sizes[t]; i-- > 0;) scaled[i] = gradient[--end] * pass.loss_scale();
        Parameter<T>& tensor = model_.tensors[t];
        upload(scaled, tensor.grad(), ParameterAccess::memory(tensor).space);
        pass.ready(tensor);
      }
      return Loss{.sum = 1, .count = 1};
    });
  }

  [[nodiscard]] std::int64_t steps() const override { return trainer_.steps(); }

  std::vector<double> values() override {
    std::vector<double> all;
    trainer_.with_values([&] {
      for (Parameter<T>& tensor : model_.tensors) {
        for (const Wide<T> x : download(tensor.value(), ParameterAccess::memory(tensor).space))
          all.push_back(x);
      }
    });
    return all;
  }

  void save(const std::string& directory) override { trainer_.save(directory); }
  void load(const std::string& directory) override { trainer_.load(directory); }

 private:
  using T = typename std::conditional_t<Precision<Policy>, Policy, Fp32>::Value;
  using Trainer =
      std::conditional_t<Communicator<Policy>, ddp::Trainer<TestModel<T>, Policy, Stage>,
                         ddp::Trainer<TestModel<T>, Policy, Stage, C>>;

  static Trainer build(TestModel<T>& model, World& world, const auto& make) {
    if constexpr (BucketPolicy<Policy>) {
      return {model, world, make()};
    } else {
      return {model, world, make(), SizedBuckets{.bytes = 64, .first_bytes = 64}};
    }
  }

  TestModel<T> model_;
  Trainer trainer_;
};

}  // namespace ddp::detail

namespace ddp::testing {

/// The options of `check_policy`.
struct CheckOptions {
  /// Set this for a communicator whose `reduce_bucket` does not give the exact sum.
  bool lossy = false;
};

/// Collective. Runs the checks of a policy's role, and short training runs with the communicator
/// `C`. `make` must return an equal policy each time. If a check fails, every rank throws an
/// `Error` that says how. All ranks must see the same `$TMPDIR`.
template <Communicator C = Host, std::invocable Make>
void check_policy(World& world, const Make& make, const CheckOptions& options = {}) {
  using Policy = std::invoke_result_t<const Make&>;
  detail::assert_policies(detail::TypeList<Policy>{});
  const detail::PolicyChecker checker{world, detail::type_name<Policy>()};
  detail::check_role(checker, make());

  detail::check_training(
      checker,
      [&] { return std::make_unique<detail::TestTrainerWith<Policy, C, Replicated>>(world, make); },
      [&] { return std::make_unique<detail::TestTrainerWith<Policy, C, Zero3>>(world, make); },
      Optimizer<Policy>, !options.lossy);
}

/// Collective. Runs the same checks on copies of `policy`.
template <Communicator C = Host, std::copy_constructible Policy>
  requires(!std::invocable<Policy>)
void check_policy(World& world, const Policy& policy, const CheckOptions& options = {}) {
  check_policy<C>(world, [&] { return policy; }, options);
}

}  // namespace ddp::testing
