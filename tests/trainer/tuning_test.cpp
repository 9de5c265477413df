// What the trainer measures for observers and bucket policies, and its move to other buckets.
#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/ddp.hpp"

#include "tests/support/checks.hpp"
#include "tests/support/layers.hpp"
#include "tests/support/noise.hpp"
#include "tests/support/platform.hpp"
#include "tests/support/ranks.hpp"
#include "tests/support/tensors.hpp"

namespace {

using ddp::BucketPlan;
using Kind = ddp::StepEvent::Kind;

/// Small buckets, and after `steps` whatever `second` says.
struct Scripted {
  using Role = ddp::role::BucketPolicy;

  [[nodiscard]] std::int64_t learning_steps() const { return steps; }
  [[nodiscard]] BucketPlan plan(const ddp::BucketContext& context) const {
    return context.cost ? second(context) : ddp::SizedBuckets{.bytes = 64}.plan(context);
  }

  std::int64_t steps = 0;
  std::function<BucketPlan(const ddp::BucketContext&)> second{};
};

/// The odd gradients and then the even ones, each from the last to the first.
BucketPlan interleaved(const ddp::BucketContext& context) {
  BucketPlan plan(2);
  for (std::size_t i = context.gradients.size(); i-- > 0;) plan[1 - i % 2].push_back(i);
  return plan;
}

/// Keeps what it is told of the last step.
struct Witness {
  using Role = ddp::role::Observer;

  [[nodiscard]] ddp::StepNeeds needs(std::int64_t /*steps*/) const { return wanted; }

  void after_step(const ddp::FinishedStep& step) {
    first = step.first_gradient;
    events.assign(step.events.begin(), step.events.end());
    buckets.clear();
    for (const ddp::StepEvent& event : events) {
      if (event.kind != Kind::reduce) continue;
      for (const std::string_view name : event.names) buckets.append(name) += ' ';
      buckets += "| ";
    }
  }

  [[nodiscard]] std::vector<ddp::StepEvent> all(Kind kind) const {
    std::vector<ddp::StepEvent> found = events;
    std::erase_if(found, [&](const ddp::StepEvent& event) { return event.kind != kind; });
    return found;
  }

  ddp::StepNeeds wanted{.first_gradient = true, .events = true};
  std::optional<ddp::FirstGradient> first{};
  std::vector<ddp::StepEvent> events{};
  std::string buckets{};
};

template <class S, class P, class Sum = ddp::Fastest>
struct Setting {
  using Model = test::Layers<typename P::Value>;
  using Trainer = ddp::Trainer<Model, test::Communicator, S, P, Sum, Scripted, Witness>;

  /// A loss scale must not make the gradients of `Layers` overflow.
  static P precision() {
    if constexpr (std::same_as<P, ddp::Fp16>) return {.initial_scale = 4};
    return {};
  }
};

using ReplicatedHalves = Setting<ddp::Replicated, ddp::Fp16>;
using Zero1Integers = Setting<ddp::Zero1, ddp::Fp32, ddp::Reproducible>;
using Zero2Floats = Setting<ddp::Zero2, ddp::Fp32>;
using Zero3Halves = Setting<ddp::Zero3, ddp::Bf16>;

const std::vector<int>& layer_sizes() {
  static const std::vector<int> sizes{40, 3, 0, 300, 1, 17};
  return sizes;
}

TEST_CASE_TEMPLATE("training goes on in other buckets with the same bits", Given, ReplicatedHalves,
                   Zero1Integers, Zero2Floats, Zero3Halves) {
  test::on_threads(3, [](ddp::World& world) {
    std::array<std::vector<double>, 2> seen;
    std::array<std::string, 2> buckets;
    for (const std::size_t learns : {0U, 1U}) {
      typename Given::Model model{layer_sizes(), world.rank()};
      typename Given::Trainer trainer{model, world, Given::precision(), ddp::AdamW{.lr = 0.05},
                                      Scripted{learns == 1 ? 2 : 0, interleaved}};
      for (int sample = 100 * world.rank(); trainer.steps() < 4;) {
        const auto closure = [&](ddp::Backward& pass) {
          return model.pass(++sample, pass, seen[learns]);
        };
        if (world.rank() == 1) trainer.accumulate(closure);
        REQUIRE(trainer.step(closure).updated);
      }
      for (const double value : trainer.with_values([&] { return model.values(); }))
        seen[learns].push_back(value);
      buckets[learns] = trainer.template observer<Witness>().buckets;
    }
    CHECK(test::same_bits(seen[0], seen[1]));
    CHECK(buckets[0] != buckets[1]);
    CHECK(buckets[1].starts_with("layers.1 layers.3 layers.5 | layers.0 layers.2 layers.4 "));
  });
}

TEST_CASE_TEMPLATE("an observer gets the norm of the first closure's mean gradient", Given,
                   ReplicatedHalves, Zero1Integers, Zero2Floats, Zero3Halves) {
  const auto norm_of = [](int sample) {
    double squares = 0;
    std::vector<int> sizes = layer_sizes();
    sizes.push_back(5);
    for (const int size : sizes) {
      for (const float x : test::noise(100 * sample + size, static_cast<std::size_t>(size)))
        squares += std::pow(std::trunc(3.9F * x), 2);
    }
    return std::sqrt(squares);
  };
  test::on_threads(3, [&](ddp::World& world) {
    typename Given::Model model{layer_sizes()};
    typename Given::Trainer trainer{model, world, Given::precision()};
    std::vector<double> seen;
    for (int step = 0; step < 3; ++step) {
      const int closures = (world.rank() + step) % 3;
      const int first = 10 * step + 3 * world.rank();
      int sample = first;
      const auto closure = [&](ddp::Backward& pass) {
        return ddp::Loss{.sum = model.pass(sample++, pass, seen).sum, .count = 4};
      };
      if (closures == 2) trainer.accumulate(closure);
      closures == 0 ? trainer.step() : trainer.step(closure);

      const auto told = trainer.template observer<Witness>().first.value_or(ddp::FirstGradient{-1});
      CHECK(told.count == (closures == 0 ? 0 : 4));
      CHECK(told.norm == doctest::Approx(closures == 0 ? 0 : norm_of(first) / 4));
    }
  });
}

/// Notes the layout of each bucket that it reduces.
struct LayoutLog : test::Communicator {
  using test::Communicator::Communicator;

  void reduce_bucket(const ddp::GradientBucket<float>& bucket) {
    layouts.push_back(bucket.layout);
    test::all_reduce(*this, bucket);
  }

  std::vector<int> layouts;
};

using Mixed = test::Tensors<float>;
using Watched = ddp::Trainer<Mixed, LayoutLog, ddp::Zero1, ddp::Sgd, Scripted, Witness>;

TEST_CASE("storage that the model owns is measured, and keeps its momentum in other buckets") {
  test::on_threads(2, [](ddp::World& world) {
    Mixed model{{16, 16, 16, 16}};
    Watched trainer{model, world, ddp::Sgd{.lr = 1, .momentum = 0.5}, Scripted{1, interleaved}};
    for (int step = 0; step < 3; ++step) {
      trainer.accumulate(model.adding(std::vector<float>(64, 3)));
      trainer.step(model.adding(std::vector<float>(64, -1)));
      CHECK(trainer.observer<Witness>().first.value_or(ddp::FirstGradient{}).norm == 24);
    }
    CHECK(model.values() == std::vector<float>(64, -(1 + 1.5F + 1.75F)));
    CHECK(trainer.communicator().layouts == std::vector{0, 0, 0, 0, 1, 1, 1, 1});
  });
}

TEST_CASE("a policy learns the order of the announcements, and rank 0's plan is the one for all") {
  test::on_threads(2, [](ddp::World& world) {
    Mixed model{{16, 16, 16, 16}};
    int calls = 0;
    const auto by_readiness = [&](const ddp::BucketContext& context) {
      ++calls;
      CHECK(context.cost.value_or(ddp::ReductionCost{}).bandwidth > 0);
      CHECK(context.gradients[0].wire_bytes == 64);
      BucketPlan plan{{0}, {1}, {2}, {3}};
      std::ranges::sort(plan, {}, [&](const auto& one) { return context.gradients[one[0]].ready; });
      return plan;
    };
    Watched trainer{model, world, Scripted{3, by_readiness}};
    for (int step = 0; step < 5; ++step) {
      trainer.step([&](ddp::Backward& pass) {
        for (const std::size_t i : {1U, 0U, 2U}) {
          test::add(model.grad(i), std::vector<float>(16, 1));
          pass.ready(model.grad(i));
        }
        test::add(model.grad(3), std::vector<float>(16, 1));
        return ddp::Loss{.count = 1};
      });
      CHECK(trainer.observer<Witness>().buckets ==
            (step < 3 ? "3.w | 2.w | 1.w | 0.w | " : "1.w | 0.w | 2.w | 3.w | "));
    }
    CHECK(calls == (world.rank() == 0 ? 1 : 0));
  });
}

TEST_CASE("a second plan that loses a gradient fails the job, and one rank learns nothing") {
  const auto train = [](std::int64_t steps) {
    return [steps](ddp::World& world) {
      Mixed model{{1, 1}};
      Watched trainer{model, world, Scripted{steps, [](const auto&) { return BucketPlan{{0}}; }}};
      while (trainer.steps() < 2) trainer.step(model.adding({1, 1}));
    };
  };
  test::check_all_throw(2, train(1), {"places '0.w' 0 times"});
  test::check_all_throw(2, train(-1), {"for 0 to 1000 steps, not for -1"});
  test::on_threads(1, train(1));
}

TEST_CASE("a step's events follow each other, and only who asks gets them") {
  test::on_threads(2, [](ddp::World& world) {
    Mixed model{{16, 32}};
    const bool asks = world.rank() == 0;
    Watched trainer{model, world, Witness{.wanted = {asks, asks}}};
    const auto before = std::chrono::steady_clock::now();
    trainer.accumulate(model.adding(std::vector<float>(48)));
    trainer.step(model.adding(std::vector<float>(48)));

    const Witness& witness = trainer.observer<Witness>();
    CHECK(witness.first.has_value() == asks);
    CHECK(witness.events.empty() != asks);
    if (!asks) return;
    const auto compute = witness.all(Kind::compute);
    const auto reduce = witness.all(Kind::reduce);
    const auto update = witness.all(Kind::update);
    const auto gather = witness.all(Kind::gather);
    REQUIRE(std::vector{compute.size(), reduce.size(), update.size(), gather.size()} ==
            std::vector<std::size_t>{2, 2, 1, 2});
    CHECK(std::ranges::is_sorted(
        std::array{before, compute[0].start, compute[0].end, compute[1].start, reduce[0].start,
                   reduce[0].end, reduce[1].start, reduce[1].end, update[0].start, update[0].end,
                   gather[0].start, gather[1].end, std::chrono::steady_clock::now()}));
    CHECK(reduce[0].bytes == 128);
    CHECK(gather[0].bucket == 1);  // The forward pass needs the last bucket first.
    CHECK(gather[0].names.front() == "0.w");
  });
}

}  // namespace
