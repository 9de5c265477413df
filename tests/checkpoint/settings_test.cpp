// Hyperparameters in checkpoints, and extras that have names.
#include <string>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/ddp.hpp"

#include "tests/checkpoint/small_run.hpp"
#include "tests/support/checks.hpp"
#include "tests/support/files.hpp"
#include "tests/support/ranks.hpp"
#include "tests/support/tensors.hpp"

namespace {

using test::check_mentions;
using test::error_of;

TEST_CASE("a hyperparameter that changed in the run comes back, unless another was asked for") {
  const test::Scratch scratch;
  test::on_threads(2, [&](ddp::World& world) {
    test::Tensors model{{1}};
    const auto trainer_with = [&](const ddp::AdamW& optimizer) {
      return ddp::Trainer<test::Tensors<>, ddp::AdamW>{model, world, optimizer};
    };
    {
      auto first = trainer_with({});
      first.optimizer() = {.lr = 1, .beta1 = 0.5, .beta2 = 0.25, .eps = 2, .weight_decay = 3};
      first.save(scratch.path());
    }
    auto second = trainer_with({.eps = 7});
    second.load(scratch.path());
    const auto [lr, beta1, beta2, eps, weight_decay] = second.optimizer();
    CHECK(std::vector{lr, beta1, beta2, eps, weight_decay} ==
          std::vector{1.0, 0.5, 0.25, 7.0, 3.0});
  });
}

TEST_CASE("extras with names may be swapped, added and left out, but not renamed") {
  const test::Scratch scratch;
  const test::CapturedErrors lines;
  test::on_threads(2, [&](ddp::World& world) {
    test::SmallRun run{world};
    const std::string& folder = scratch.path();
    run.trainer.save(folder, ddp::named("a", 1), 2,
                     ddp::named("b", ddp::per_rank(3 + world.rank())));

    int a = 0;
    int unnamed = 0;
    int b = 0;
    int added = 9;
    run.trainer.load(folder, ddp::named("b", ddp::per_rank(b)), ddp::named("added", added),
                     ddp::named("a", a), unnamed);
    CHECK(std::vector{a, unnamed, b, added} == std::vector{1, 2, 3 + world.rank(), 9});
    CHECK(error_of([&] { run.trainer.load(folder, ddp::named("a", a)); }) == "no error");

    const auto error_with = [&](auto&&... extras) {
      return error_of([&] { run.trainer.load(folder, extras...); });
    };
    check_mentions(error_with(unnamed, ddp::named("A", a), ddp::named("b", ddp::per_rank(b))),
                   {"no extra 'A', but has 'a'"});
    check_mentions(error_with(unnamed, added), {"no tensor '1'", "ddp::named"});
    check_mentions(error_with(ddp::named("a", a), ddp::named("a", b)),
                   {"two extras are named 'a'"});
    check_mentions(error_with(ddp::named("0", a)), {"cannot be named '0'"});
  });
  check_mentions(lines.text(), {"has no extra 'added', which stays as it is"});
}

}  // namespace
