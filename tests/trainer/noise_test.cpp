// The noise scale, where it is known: each sample's gradient is `mean` plus independent normal
// noise of variance 1, in each of 64 elements. So it is 64 / (64 mean^2).
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <random>
#include <sstream>
#include <string>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/ddp.hpp"

#include "tests/support/checks.hpp"
#include "tests/support/files.hpp"
#include "tests/support/ranks.hpp"
#include "tests/support/tensors.hpp"

namespace {

struct Noisy {
  Noisy(ddp::World& world, double scale, const ddp::NoiseOptions& options, double lr = 0.01)
      : mean{1 / std::sqrt(scale)},
        trainer{model, world, ddp::Sgd{.lr = lr}, ddp::ClipNorm{1e-3}, ddp::NoiseScale{options}} {}

  /// A closure for that many samples. The sum of their noise is drawn at once.
  auto closure(double samples, std::uint64_t seed) {
    std::mt19937_64 random{seed};
    std::normal_distribution<double> normal;
    std::vector<float> sum(64);
    for (float& x : sum)
      x = static_cast<float>(samples * mean + std::sqrt(samples) * normal(random));
    return model.adding(sum, {.count = samples});
  }

  /// One step, with this rank's micro-batches of these sizes.
  ddp::StepReport step(const ddp::World& world, const std::vector<double>& sizes) {
    auto seed = static_cast<std::uint64_t>(1000 * trainer.steps() + 10L * world.rank());
    for (const double size : sizes) trainer.accumulate(closure(size, ++seed));
    return trainer.step();
  }

  ddp::NoiseScale& noise() { return trainer.observer<ddp::NoiseScale>(); }

  double mean;
  test::Tensors<float> model{{40, 24}};
  ddp::Trainer<decltype(model), ddp::Sgd, ddp::ClipNorm, ddp::NoiseScale> trainer;
};

TEST_CASE("the estimate has the paper's formula") {
  ddp::detail::NoiseEstimate estimate;
  for (int i = 0; i < 10; ++i) {
    CHECK(!estimate.report());
    estimate.add({.count = 8, .value = 9}, {.count = 32, .value = 3}, 100);
    estimate.add({8, std::numeric_limits<double>::infinity()}, {32, 3}, 100);
  }
  const ddp::NoiseReport report = estimate.report().value_or(ddp::NoiseReport{});
  CHECK(report.critical_batch == doctest::Approx(64));
  CHECK(report.extra_samples() == doctest::Approx(0.5));
  CHECK(report.extra_steps() == doctest::Approx(2));

  for (int i = 0; i < 200; ++i) estimate.add({8, 5}, {32, 2}, 10);
  CHECK(estimate.report().value_or(report).critical_batch == doctest::Approx(32));
  for (int i = 0; i < 200; ++i) estimate.add({8, 9}, {32, 2}, 10);
  CHECK(!estimate.report());  // The true gradient's square would be negative.
  CHECK(estimate.is_drowned());
}

TEST_CASE("the noise scale is found within 10%, however the batch is cut") {
  using Parts = std::vector<std::vector<double>>;  // By rank.
  for (const Parts& parts : {Parts{{16}, {16}, {16}, {16}}, Parts{{3}, {}, {50, 4}, {9}},
                             Parts{{8, 8, 40}}, Parts{{0.5}, {60.25}}}) {
    for (const double exact : {10.0, 200.0}) {
      test::on_threads(static_cast<int>(parts.size()), [&](ddp::World& world) {
        Noisy job{world, exact, {.window = 1000, .log = nullptr}};
        for (int step = 0; step < 1000; ++step)
          job.step(world, parts[static_cast<std::size_t>(world.rank())]);
        const double found = job.noise().report().value_or(ddp::NoiseReport{}).critical_batch;
        CHECK(world.broadcast(found) == found);
        INFO("exact ", exact, ", found ", found);
        CHECK(std::abs(found / exact - 1) < 0.1);
      });
    }
  }
}

TEST_CASE("it reports after each window, and passes over steps that did not update") {
  test::on_threads(2, [](ddp::World& world) {
    std::ostringstream log;
    Noisy job{world, 4, {.window = 10, .every_steps = 3, .log = &log}};
    while (job.trainer.steps() < 35) {
      job.step(world, {8});
      job.step(world, {});
      job.trainer.step(
          job.model.adding(std::vector<float>(64, std::numeric_limits<float>::infinity())));
    }
    CHECK(log.str().empty() == (world.rank() != 0));
    if (world.rank() != 0) return;
    CHECK(log.str().starts_with("ddp: step 30: the simple noise scale is about "));
    test::check_mentions(log.str(), {"the recent mean batch is 16", "may be a few times more"});
    CHECK(log.str().find('\n') == log.str().size() - 1);
  });
}

TEST_CASE("one rank that does not accumulate is told why there is no estimate") {
  const test::CapturedErrors errors;
  test::on_threads(1, [](ddp::World& world) {
    Noisy job{world, 4, {}};
    for (int step = 0; step < 30; ++step) job.step(world, {8});
    CHECK(!job.noise().report());
  });
  test::check_mentions(errors.text(), {"use two ranks, or call accumulate()"});
  test::check_mentions(test::error_of([] { ddp::NoiseScale{{.window = 9}}; }),
                       {"'window' must be at least 10, not 9"});
}

/// Samples of 10 tokens, at a noise scale of 1,000 tokens.
struct Growing {
  struct Start {
    std::int64_t samples = 100'000;
    std::int64_t batch = 20;
    double lr = 0.01;
  };

  Growing(ddp::World& on, const ddp::BatchControllerOptions& options)
      : Growing{on, options, Start{}} {}

  Growing(ddp::World& on, const ddp::BatchControllerOptions& options, const Start& start)
      : world{&on},
        job{on, 1000, {.window = 400, .log = nullptr}, start.lr},
        sampler{on, {.samples = start.samples, .global_batch = start.batch}},
        controller{sampler, job.trainer.optimizer(), job.noise(), options} {}

  /// The batches that it grows to.
  std::vector<std::int64_t> train_to(std::int64_t steps) {
    std::vector<std::int64_t> batches;
    while (job.trainer.steps() < steps) {
      const double tokens = 10 * static_cast<double>(sampler.next().size());
      if (controller.after_step(job.step(*world, {tokens})))
        batches.push_back(sampler.global_batch());
    }
    return batches;
  }

  [[nodiscard]] double rate_factor() const { return job.trainer.optimizer().lr / 0.01; }

  ddp::World* world;
  Noisy job;
  ddp::Sampler sampler;
  ddp::BatchController controller;
};

TEST_CASE("the controller doubles the batch up to the critical one, and the rate follows") {
  test::on_threads(2, [](ddp::World& world) {
    Growing free{world, {.max_batch = 1000, .every_steps = 200}};
    const std::vector<std::int64_t> batches = free.train_to(1000);
    REQUIRE(batches.size() >= 3);
    CHECK(std::vector{batches[0], batches[1]} == std::vector<std::int64_t>{40, 80});
    CHECK(std::abs(batches.back() - 100) <= 15);
    CHECK(free.rate_factor() ==
          doctest::Approx(std::sqrt(static_cast<double>(batches.back()) / 20)));

    Growing capped{world, {.max_batch = 50, .rule = ddp::RateRule::linear, .every_steps = 200}};
    CHECK(capped.train_to(600) == std::vector<std::int64_t>{40, 50});
    CHECK(capped.rate_factor() == doctest::Approx(2.5));

    Growing small_data{world, {.max_batch = 1000, .every_steps = 200}, {.samples = 30}};
    CHECK(small_data.train_to(600) == std::vector<std::int64_t>{30});

    test::check_mentions(test::error_of([&] { Growing{world, {}}; }),
                         {"'max_batch' must be at least 1"});
  });
}

TEST_CASE("an epoch's short last batch does not make the batch look too small") {
  test::on_threads(2, [](ddp::World& world) {
    Growing run{world, {.max_batch = 1000, .every_steps = 1}, {.samples = 402, .batch = 200}};
    while (run.job.trainer.steps() < 200) run.job.step(*run.world, {1000});
    CHECK(run.train_to(230).empty());
  });
}

TEST_CASE("a batch that the program has made smaller grows again") {
  test::on_threads(2, [](ddp::World& world) {
    Growing run{world, {.max_batch = 1000, .every_steps = 200}, {.batch = 200}};
    CHECK(run.train_to(400).empty());
    run.sampler.set_global_batch(20);
    CHECK(run.train_to(600) == std::vector<std::int64_t>{40});
  });
}

TEST_CASE("a run with a controller resumes as if it had never stopped") {
  const test::Scratch scratch;
  test::on_threads(2, [&](ddp::World& world) {
    const ddp::BatchControllerOptions options{.max_batch = 1000, .every_steps = 100};
    Growing whole{world, options};
    CHECK(!whole.train_to(250).empty());
    whole.job.trainer.save(scratch / "saved", whole.sampler, whole.controller);

    Growing resumed{world, options};
    resumed.job.trainer.load(scratch / "saved", resumed.sampler, resumed.controller);
    CHECK(resumed.train_to(500) == whole.train_to(500));
    CHECK(test::same_bits(resumed.job.model.values(), whole.job.model.values()));
  });
}

TEST_CASE("a resumed run that asks for another batch or another rate gets a pair that suits") {
  const test::Scratch scratch;
  test::on_threads(2, [&](ddp::World& world) {
    const ddp::BatchControllerOptions options{.max_batch = 40, .rule = ddp::RateRule::linear};
    Growing saved{world, options};
    REQUIRE(saved.train_to(200) == std::vector<std::int64_t>{40});
    saved.job.trainer.save(scratch / "saved", saved.sampler, saved.controller);

    const auto check = [&](const Growing::Start& start, std::int64_t batch, double lr) {
      Growing resumed{world, options, start};
      resumed.job.trainer.load(scratch / "saved", resumed.sampler, resumed.controller);
      CHECK(resumed.sampler.global_batch() == batch);
      CHECK(resumed.job.trainer.optimizer().lr == doctest::Approx(lr));
    };
    check({.batch = 30}, 30, 0.01);
    check({.lr = 0.1}, 40, 0.2);
    check({.batch = 30, .lr = 0.1}, 30, 0.1);
  });
}

TEST_CASE("the controller scales the rate of every group, and frozen gradients are no noise") {
  test::on_threads(2, [](ddp::World& world) {
    test::Tensors<> model{{1, 1}};
    ddp::Trainer trainer{
        model, world, ddp::NoiseScale{{.log = nullptr}},
        ddp::ParameterGroups{ddp::group("0.w", ddp::Sgd{.lr = 1}), ddp::Sgd{.lr = 3}}};
    ddp::Sampler sampler{world, {.samples = 100, .global_batch = 2}};
    ddp::BatchController controller{
        sampler,
        trainer.optimizer(),
        trainer.observer<ddp::NoiseScale>(),
        {.max_batch = 4, .rule = ddp::RateRule::linear, .every_steps = 10}};
    const auto train = [&](const std::vector<float>& gradient) {
      for (int step = 0; step < 100; ++step)
        controller.after_step(trainer.step(model.adding(gradient)));
    };
    const float noise = world.rank() == 0 ? 100 : -100;
    trainer.freeze("1.w");
    train({1, noise});
    CHECK(sampler.global_batch() == 2);
    trainer.unfreeze("1.w");
    train({1, noise});
    CHECK(sampler.global_batch() == 4);
    CHECK((trainer.optimizer().group<0>().lr == 2 && trainer.optimizer().group<1>().lr == 6));
  });
}

TEST_CASE("the batch doubles when the gradient is lost in the noise") {
  test::on_threads(2, [](ddp::World& world) {
    Growing run{world, {.max_batch = 1000, .every_steps = 10}};
    const auto opposed = run.job.model.adding(std::vector<float>(64, world.rank() == 0 ? 1 : -1));
    for (int step = 0; step < 10; ++step) run.controller.after_step(run.job.trainer.step(opposed));
    CHECK(run.job.noise().is_drowned());
    CHECK(run.sampler.global_batch() == 40);
  });
}

}  // namespace
