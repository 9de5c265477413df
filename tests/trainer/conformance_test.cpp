// ddp/testing.hpp passes what is right, and names what is wrong.
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>

#include <doctest/doctest.h>

#include "ddp/ddp.hpp"
#include "ddp/testing.hpp"

#include "examples/policies/by_layer.hpp"
#include "examples/policies/inverse_root.hpp"
#include "examples/policies/lamb.hpp"
#include "examples/policies/scaled_wire.hpp"
#include "tests/support/checks.hpp"
#include "tests/support/ranks.hpp"

namespace {

using ddp::testing::check_policy;

TEST_CASE("the shipped policies conform, and so do the examples'") {
  for (const int ranks : {1, 3}) {
    test::on_threads(ranks, [](ddp::World& world) {
      const auto check = [&](const auto&... policies) {
        const auto check_one = [&](const auto& policy) {
          CHECK(test::error_of([&] { check_policy(world, policy); }) == "no error");
        };
        (check_one(policies), ...);
      };
      check([&] { return ddp::Host{world}; }, [&] { return ddp::SharedMemory{world}; },
            [&] { return ddp::TcpRing{world}; });
      check(ddp::AdamW{}, ddp::Adam{}, ddp::Sgd{.momentum = 0.9}, Lamb{});
      check(ddp::SizedBuckets{}, ddp::OneBucket{}, ddp::BucketPerTensor{}, ddp::TunedBuckets{},
            ByLayer{});
      check(ddp::Fp64{}, ddp::Bf16{}, ddp::Fp16{}, ddp::WithWire<ddp::Fp32, ddp::bfloat16>{},
            ScaledWire{});
      check(ddp::Warmup{3}, ddp::Cosine{.warmup_steps = 2, .total_steps = 6}, InverseRoot{},
            ddp::LinearScaling{.batch = 8, .base_batch = 2, .warmup_steps = 3},
            ddp::SquareRootScaling{.batch = 8, .base_batch = 2});
      check(ddp::ClipNorm{0.01}, ddp::Reproducible{}, ddp::ReplicaCheck{}, ddp::NoiseScale{});
    });
  }
}

/// One type for many faults, since each type is a trainer to compile.
struct FaultyCommunicator : ddp::Host {
  enum class Fault : std::uint8_t {
    averages,
    ignores_root,
    counts_skips,
    forgets,
    hides_nan,
    drifts
  };

  FaultyCommunicator(ddp::World& world, Fault chosen)
      : Host{world}, rank{world.rank()}, fault{chosen} {}

  void broadcast(std::span<std::byte> data, int root) {
    Host::broadcast(data, fault == Fault::ignores_root ? 0 : root);
  }

  void reduce_bucket(const ddp::GradientBucket<float>& bucket) {
    all_reduce(bucket.gradients);
    for (float& x : bucket.gradients) {
      if (fault == Fault::averages) x /= 2;
      if (fault == Fault::hides_nan && std::isnan(x)) x = 0;
      if (fault == Fault::drifts && rank == 1) x = -x;
      x *= static_cast<float>(1 + steps);
    }
  }

  void after_step(const ddp::StepReport& report) {
    if (fault == Fault::counts_skips || (fault == Fault::forgets && report.updated)) ++steps;
  }

  int rank;
  Fault fault;
  int steps = 0;
};

TEST_CASE("a communicator's fault is named on every rank") {
  using enum FaultyCommunicator::Fault;
  const auto check = [](FaultyCommunicator::Fault fault, bool lossy, std::string_view text) {
    const auto body = [&](ddp::World& world) {
      check_policy(world, [&] { return FaultyCommunicator{world, fault}; }, {.lossy = lossy});
    };
    test::check_all_throw(2, body, {"FaultyCommunicator does not conform", text});
  };
  check(ignores_root, false, "broadcast is wrong");
  check(averages, false, "the mean gradient has the norm");
  check(hides_nan, true, "a NaN on one rank does not stop the update");
  check(counts_skips, true, "a skipped step changes the later ones");
  check(forgets, true, "a resumed run differs");
  const auto drift = [](ddp::World& world) {
    check_policy(world, [&] { return FaultyCommunicator{world, drifts}; }, {.lossy = true});
  };
  test::check_all_throw(2, drift, {"rank 0 and rank 1 have diverged"});
}

struct Normalising {
  using Role = ddp::role::Optimizer;

  double lr = 0.1;
  double sign = 1;
  double eps = 1e-8;

  static constexpr std::array<std::string_view, 0> state_names{};

  [[nodiscard]] std::array<double, 2> coefficients(const ddp::UpdateContext& context) const {
    return {sign * context.lr, eps};
  }

  DDP_RULE static void update(auto& element) {
    const auto& [rate, epsilon] = element.coefficients;
    element.value -= rate * element.grad / (abs(element.grad) + epsilon);
  }
};

struct OnlyFirst {
  using Role = ddp::role::BucketPolicy;
  static ddp::BucketPlan plan(const ddp::BucketContext& /*context*/) { return {{0}}; }
};

TEST_CASE("so are the faults of optimizers, bucket policies and schedules") {
  const auto check = [](const auto& policy, std::string_view text) {
    test::check_all_throw(2, [&](ddp::World& world) { check_policy(world, policy); }, {text});
  };
  check(Normalising{.sign = -1}, "do not move against their gradient");
  check(Normalising{.eps = 0}, "a value is not finite");
  check(OnlyFirst{}, "its plan for 2 gradients does not place each exactly once");
  check(ddp::Schedule{[](std::int64_t steps) { return 1 - static_cast<double>(steps) / 1000; }},
        "its factor after");
}

}  // namespace
