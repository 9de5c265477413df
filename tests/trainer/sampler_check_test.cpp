// Samplers that differ between the ranks, or that a checkpoint lacks.
#include <cstdint>
#include <string>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/ddp.hpp"

#include "tests/checkpoint/small_run.hpp"
#include "tests/support/checks.hpp"
#include "tests/support/files.hpp"
#include "tests/support/ranks.hpp"

namespace {

using test::check_mentions;
using test::error_of;
using test::SmallRun;

TEST_CASE("samplers with other options, or at other places, are an error") {
  test::check_all_throw(2,
                        [](ddp::World& world) {
                          SmallRun run{world};
                          const ddp::Sampler sampler{
                              world,
                              {.samples = 1000, .global_batch = 4, .seed = 42 + world.rank()}};
                          run.step();
                        },
                        {"rank 0 has a sampler of 1000 samples with the seed 42", "the seed 43"});
  test::check_all_throw(2,
                        [](ddp::World& world) {
                          SmallRun run{world};
                          run.run_to(3);
                          if (world.rank() == 1) static_cast<void>(run.sampler.next());
                          run.step();
                        },
                        {"which has dealt 4 of them", "which has dealt 5 of them"});
}

TEST_CASE("a copy that looks ahead, and an evaluation, are each rank's own affair") {
  test::on_threads(2, [](ddp::World& world) {
    SmallRun run{world};
    ddp::Sampler ahead = run.sampler;
    const ddp::EvaluationPass pass = run.sampler.evaluation_pass();
    if (world.rank() == 0) CHECK(ahead.next() == *pass.begin());
    run.run_to(2);
    CHECK(run.is_whole_at(2));
  });
}

TEST_CASE("a sampler that was left out of a checkpoint is found before it repeats an update") {
  const test::Scratch scratch;
  const ddp::CheckpointOptions options{.directory = scratch.path()};
  test::on_threads(2, [&](ddp::World& world) {
    SmallRun run{world};
    ddp::Checkpoints checkpoints{options, run.trainer};
    run.run_to(3);
    checkpoints.finish();
  });
  const auto resume = [&](int batches_to_skip) {
    return error_of([&] {
      test::on_threads(2, [&](ddp::World& world) {
        SmallRun run{world};
        ddp::Checkpoints{options, run.trainer}.resume();
        for (int i = 0; i < batches_to_skip; ++i) static_cast<void>(run.sampler.next());
        run.step();
        CHECK(run.is_whole_at(4));
      });
    });
  };
  check_mentions(resume(0), {"it had dealt 3", "as an extra"});
  CHECK(resume(3) == "no error");
}

TEST_CASE("a sampler for validation may start again") {
  const test::Scratch scratch;
  for (const std::int64_t steps : {2, 4}) {
    test::on_threads(2, [&](ddp::World& world) {
      SmallRun run{world};
      ddp::Sampler validation{world, {.samples = 100, .global_batch = 4, .seed = 9}};
      ddp::Checkpoints checkpoints{{.directory = scratch.path()}, run.trainer, run.sampler};
      checkpoints.resume();
      for (; run.trainer.steps() < steps; run.step()) static_cast<void>(validation.next());
      checkpoints.finish();
      CHECK(run.is_whole_at(steps));
    });
  }
}

using Sets = std::vector<ddp::WeightedSet>;

TEST_CASE("weights that one rank has changed are an error that shows them") {
  test::check_all_throw(
      2,
      [](ddp::World& world) {
        SmallRun run{world};
        ddp::Sampler mixture{world, {.global_batch = 4}, {{10, 0.75}, {5, 0.25}}};
        if (world.rank() == 1) mixture.set_weights({0.75, 0.26});
        static_cast<void>(mixture.next());
        run.step();
      },
      {"a mixture of 10/5 samples", "the weights 0.75/0.25", "the weights 0.75/0.26"});
}

TEST_CASE("a mixture resumes on other ranks, with changed weights unless it starts with new ones") {
  const test::Scratch scratch;
  const Sets sets{{50, 0.7}, {11, 0.2}, {4, 0.1}};
  const auto begin = [](ddp::Sampler& mixture) {
    static_cast<void>(mixture.next());
    mixture.set_weights({0.3, 0, 0.6});
    static_cast<void>(mixture.next());
  };
  test::on_threads(2, [&](ddp::World& world) {
    SmallRun run{world};
    ddp::Sampler mixture{world, {.global_batch = 37}, sets};
    begin(mixture);
    run.trainer.save(scratch / "saved", mixture);
  });
  test::on_threads(3, [&](ddp::World& world) {
    SmallRun run{world};
    ddp::Sampler unbroken{world, {.global_batch = 37}, sets};
    begin(unbroken);
    ddp::Sampler same{world, {.global_batch = 37}, sets};
    run.trainer.load(scratch / "saved", same);
    CHECK(same == unbroken);

    ddp::Sampler other{world, {.global_batch = 37}, {{50, 1}, {11, 2}, {4, 3}}};
    run.trainer.load(scratch / "saved", other);
    CHECK(other.weights() == std::vector<double>{1, 2, 3});
    unbroken.set_weights({1, 2, 3});
    for (int i = 0; i < 3; ++i) CHECK(other.next() == unbroken.next());
  });
}

TEST_CASE("a load names the data set that has changed") {
  const test::Scratch scratch;
  test::on_threads(1, [&](ddp::World& world) {
    SmallRun run{world};
    ddp::Sampler saved{world, {.global_batch = 1}, {{60, 1}, {40, 1}}};
    run.trainer.save(scratch / "mixture", saved);
    run.trainer.save(scratch / "single", run.sampler);
    const auto load = [&](const char* name, const Sets& sets) {
      ddp::Sampler mixture{world, {.global_batch = 1}, sets};
      return error_of([&] { run.trainer.load(scratch / name, mixture); });
    };
    check_mentions(load("mixture", {{60, 1}, {41, 1}}),
                   {"data set 1", "with 40 samples, but has 41"});
    check_mentions(load("mixture", {{40, 1}, {60, 1}}),
                   {"data set 0", "with 60 samples, but has 40"});
    check_mentions(load("mixture", {{60, 1}, {40, 1}, {0, 0}}),
                   {"of 2 data sets", "of 3 data sets"});
    check_mentions(load("single", {{100, 1}}), {"saved with no mixture"});
    check_mentions(error_of([&] { run.trainer.load(scratch / "mixture", run.sampler); }),
                   {"has no mixture here"});
    CHECK(load("mixture", {{60, 1}, {40, 1}}) == "no error");
  });
}

TEST_CASE("a mixture that was left out of a checkpoint is found, even with new weights") {
  const test::Scratch scratch;
  const auto train = [&](ddp::World& world, double weight) {
    SmallRun run{world};
    ddp::Sampler mixture{world, {.global_batch = 4, .shuffle = false}, {{3, weight}, {1, 1}}};
    ddp::Checkpoints checkpoints{{.directory = scratch.path()}, run.trainer};
    checkpoints.resume();
    static_cast<void>(mixture.next());
    run.trainer.step(run.model.adding(std::vector<float>(5, 1)));
    checkpoints.finish();
  };
  test::on_threads(2, [&](ddp::World& world) { train(world, 1); });
  test::check_all_throw(2, [&](ddp::World& world) { train(world, 2); },
                        {"it had dealt 4", "as an extra"});
}

}  // namespace
