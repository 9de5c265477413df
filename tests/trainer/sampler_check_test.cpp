// Samplers that differ between the ranks, or that a checkpoint lacks.
#include <string>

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

}  // namespace
