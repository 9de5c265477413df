#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <type_traits>
#include <vector>

#include "ddp/detail/meta.hpp"
#include "ddp/half.hpp"
#include "ddp/model/parameter.hpp"
#include "ddp/policy/buckets.hpp"
#include "ddp/policy/communicator/host.hpp"
#include "ddp/policy/precision.hpp"
#include "ddp/policy/selection.hpp"
#include "ddp/policy/sharding.hpp"
#include "ddp/step/backward.hpp"
#include "ddp/step/loss.hpp"
#include "ddp/testing/policy_checker.hpp"
#include "ddp/testing/role_checks.hpp"
#include "ddp/testing/training_checks.hpp"
#include "ddp/trainer.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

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

  detail::check_training(checker,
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
