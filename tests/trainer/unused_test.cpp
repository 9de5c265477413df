// Parameters that a step leaves untouched.
#include <vector>

#include <doctest/doctest.h>

#include "ddp/ddp.hpp"

#include "tests/support/checks.hpp"
#include "tests/support/files.hpp"
#include "tests/support/optimizer_run.hpp"
#include "tests/support/platform.hpp"
#include "tests/support/ranks.hpp"

namespace {

using Floats = std::vector<float>;

constexpr ddp::AdamW adamw{.lr = 0.1, .beta1 = 0.8, .beta2 = 0.9, .eps = 0.01, .weight_decay = 0.2};

TEST_CASE("each parameter counts its own updates, as in PyTorch, across checkpoints and stages") {
  const test::Scratch scratch;
  test::on_threads(2, [&](ddp::World& world) {
    test::OptimizerRun<ddp::AdamW> plain{world, "adamw_options.unused", adamw};
    test::OptimizerRun<ddp::AdamW, ddp::Fp32, ddp::Zero2> sharded{world, "adamw_options.unused",
                                                                  adamw};
    plain.trainer().save(scratch / "start");
    plain.follow_until(4);
    plain.trainer().save(scratch / "halfway");
    plain.finish();
    sharded.trainer().load(scratch / "halfway");
    sharded.finish();
    plain.trainer().load(scratch / "start");
    plain.finish();
  });
}

/// Decay halves whatever is not left alone.
struct Decaying {
  struct Model {
    ddp::Parameter<float> tied{{1}};
    ddp::Parameter<float> single{{1}};

    void visit_parameters(auto&& visit) {
      visit("tied", tied);
      visit("single", single);
      visit("again", tied);
    }
  };

  explicit Decaying(ddp::World& world)
      : trainer{model, world, ddp::Sgd{.lr = 1, .weight_decay = 0.5}} {
    test::write(model.tied.value(), {8});
    test::write(model.single.value(), {8});
    trainer.values_changed();
  }

  auto leaving_out_single(bool is_left_out, double count = 1) {
    return [this, is_left_out, count](ddp::Backward& pass) {
      if (is_left_out) pass.unused(model.single);
      return ddp::Loss{.count = count};
    };
  }

  float tied() { return test::read(model.tied.value())[0]; }
  float single() { return test::read(model.single.value())[0]; }

  Model model;
  ddp::Trainer<Model, test::Communicator, ddp::Sgd> trainer;
};

TEST_CASE("one use, on any rank and in any micro-batch with data, updates a parameter") {
  test::on_threads(3, [](ddp::World& world) {
    Decaying run{world};
    run.trainer.step(run.leaving_out_single(world.rank() != 2));
    CHECK(run.single() == 4);
    if (world.rank() == 1) run.trainer.accumulate(run.leaving_out_single(false));
    run.trainer.step(run.leaving_out_single(true));
    CHECK(run.single() == 2);

    if (world.rank() == 0) run.trainer.step();
    if (world.rank() == 1) run.trainer.step(run.leaving_out_single(false, /*count=*/0));
    if (world.rank() == 2) run.trainer.step(run.leaving_out_single(true));
    CHECK(run.single() == 2);
    CHECK(run.tied() == 1);
  });
}

TEST_CASE("a loss without samples, such as a penalty, uses a parameter too") {
  test::on_threads(1, [](ddp::World& world) {
    Decaying run{world};
    run.trainer.accumulate([](ddp::Backward& /*pass*/) { return ddp::Loss{.sum = 1}; });
    run.trainer.step(run.leaving_out_single(true));
    CHECK(run.single() == 4);
  });
}

TEST_CASE("a parameter stays untouched under Zero3, with exact sums, and in other buckets") {
  test::on_threads(3, [](ddp::World& world) {
    Decaying::Model model;
    model.tied.value()[0] = model.single.value()[0] = 8;
    ddp::Trainer<Decaying::Model, test::Communicator, ddp::Zero3, ddp::Reproducible,
                 ddp::TunedBuckets>
        trainer{model, world, ddp::AdamW{.lr = 1, .weight_decay = 0.5},
                ddp::TunedBuckets{.steps = 1}};
    for (int step = 0; step < 3; ++step) {
      trainer.step([&](ddp::Backward& pass) {
        if (step != 1) pass.unused(model.single);
        return ddp::Loss{.count = 1};
      });
    }
    trainer.with_values([&] {
      CHECK(test::read(model.tied.value()) == Floats{1});
      CHECK(test::read(model.single.value()) == Floats{4});
    });
  });
}

TEST_CASE("a tied parameter is unused only if that is said for each of its visits") {
  test::on_threads(2, [](ddp::World& world) {
    Decaying run{world};
    run.trainer.step([&](ddp::Backward& pass) {
      pass.unused(run.model.tied);
      return ddp::Loss{.count = 1};
    });
    CHECK(run.tied() == 4);
    run.trainer.step([&](ddp::Backward& pass) {
      pass.unused(run.model);
      return ddp::Loss{.count = 1};
    });
    CHECK(run.tied() == 4);
    CHECK(run.single() == 4);
  });
}

TEST_CASE("a gradient cannot be both ready and unused") {
  test::check_all_throw(2,
                        [](ddp::World& world) {
                          Decaying run{world};
                          run.trainer.step([&](ddp::Backward& pass) {
                            pass.ready(run.model.single);
                            pass.unused(run.model.single);
                            return ddp::Loss{.count = 1};
                          });
                        },
                        {"twice", "'single'"});
}

}  // namespace
