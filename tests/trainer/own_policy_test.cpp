// The policies in examples/policies that work on the host.
#include <cstddef>
#include <limits>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/ddp.hpp"

#include "examples/policies/by_layer.hpp"
#include "examples/policies/lamb.hpp"
#include "examples/policies/scaled_wire.hpp"
#include "examples/policies/top_k.hpp"
#include "tests/support/checks.hpp"
#include "tests/support/files.hpp"
#include "tests/support/layers.hpp"
#include "tests/support/ranks.hpp"
#include "tests/support/tensors.hpp"

namespace {

using Floats = std::vector<float>;
using Model = test::Tensors<>;
constexpr ddp::Sgd unit_sgd{.lr = 1};

TEST_CASE("TopK sends the rest later, also after a skipped step and a resume") {
  const test::Scratch scratch;
  test::on_threads(2, [&](ddp::World& world) {
    const auto one_at_a_time = [&] { return TopK<ddp::Host>{world, 1e-9}; };
    Model model{{3}};
    ddp::Trainer trainer{model, world, unit_sgd, one_at_a_time()};
    trainer.step(model.adding(world.rank() == 0 ? Floats{8, 4, 2} : Floats{0, 2, 16}));
    CHECK(model.values() == Floats{-4, 0, -8});

    const float spoiler = world.rank() == 0 ? std::numeric_limits<float>::infinity() : 64;
    CHECK(!trainer.step(model.adding({32, spoiler, 32})).updated);
    trainer.save(scratch.path());

    Model other{{3}};
    ddp::Trainer resumed{other, world, unit_sgd, one_at_a_time()};
    resumed.load(scratch.path());
    for (const Floats& expected : {Floats{-4, -3, -8}, Floats{-4, -3, -9}}) {
      trainer.step(model.adding({0, 0, 0}));
      resumed.step(other.adding({0, 0, 0}));
      CHECK(model.values() == expected);
      CHECK(other.values() == expected);
    }
  });
}

struct Doubling {
  using Role = ddp::role::Precision;
  using Value = float;
  using Wire = float;
  static ddp::LossScaling loss_scaling() { return {.initial_scale = 4, .growth_interval = 1}; }
};

TEST_CASE("TopK loses nothing to micro-batches under Zero2, or to a loss scale that changes") {
  test::on_threads(2, [](ddp::World& world) {
    Model model{{4}, /*only_parameters=*/true};
    ddp::Trainer trainer{model,        world,     unit_sgd, TopK<ddp::Host>{world, 1e-9},
                         ddp::Zero2{}, Doubling{}};
    const auto closure = [&](ddp::Backward& pass) {
      const float scale = pass.loss_scale() * (trainer.steps() == 0 ? 1.0F : 0.0F);
      return model.adding({scale, 2 * scale, 3 * scale, 4 * scale})(pass);
    };
    for (int step = 0; step < 3; ++step) {
      trainer.accumulate(closure);
      trainer.step(closure);
    }
    CHECK(model.values() == Floats{-1, -2, -3, -4});
  });
}

TEST_CASE("TopK forgets what it kept for other buckets") {
  const test::Scratch scratch;
  test::on_threads(1, [&](ddp::World& world) {
    Model model{{2, 2}};
    for (const int bytes : {1 << 20, 1}) {
      ddp::Trainer trainer{model, world, unit_sgd, TopK<ddp::Host>{world, 1e-9},
                           ddp::SizedBuckets{.bytes = bytes, .first_bytes = bytes}};
      if (bytes == 1) trainer.load(scratch.path());
      trainer.step(model.adding(bytes == 1 ? Floats(4) : Floats{1, 2, 3, 4}));
      trainer.save(scratch.path());
    }
    CHECK(model.values() == Floats{0, 0, 0, -4});
  });
}

TEST_CASE(
    "ScaledWire keeps a gradient that is too small for float16, and backs off from a large one") {
  test::on_threads(2, [](ddp::World& world) {
    Model model{{1}};
    ddp::Trainer trainer{model, world, unit_sgd, ScaledWire{}};
    const auto step = [&](float gradient) {
      return trainer.step(
          [&](ddp::Backward& pass) { return model.adding({gradient * pass.loss_scale()})(pass); });
    };
    step(0x1p-30F);
    CHECK(model.values() == Floats{-0x1p-30F});
    CHECK(!step(32).updated);
    CHECK(step(32).loss_scale == 512);
    CHECK(model.values() == Floats{-32});
  });
}

TEST_CASE("ByLayer joins the neighbours whose names differ only after the last dot") {
  const std::vector<ddp::BucketContext::Gradient> gradients{
      {"head"}, {"blocks.1.bias"}, {"blocks.1.weight"}, {"blocks.0.weight"}};
  CHECK(ByLayer::plan({gradients}) == ddp::BucketPlan{{0}, {1, 2}, {3}});
}

struct Reader {
  using Role = ddp::role::Observer;

  Model* model = nullptr;
  Floats values{};

  void after_step(const ddp::FinishedStep& step) {
    values = step.with_values([&] { return model->values(); });
  }
};

TEST_CASE("an observer can read the weights under Zero3") {
  test::on_threads(3, [&](ddp::World& world) {
    Model model{{2, 1}, /*only_parameters=*/true};
    ddp::Trainer trainer{model, world, unit_sgd, ddp::Zero3{}, Reader{&model}};
    trainer.step(model.adding({1, 2, 3}));
    CHECK(trainer.observer<Reader>().values == Floats{-1, -2, -3});
  });
}

TEST_CASE("LAMB works on a 16-bit model's master weights, alike at each stage and in any buckets") {
  const auto train = []<class Stage>(ddp::World& world, Stage stage) {
    test::Layers<ddp::bfloat16> model{{40, 3, 0, 300}};
    ddp::Trainer trainer{model,
                         world,
                         Lamb{.lr = 1e-3},
                         ddp::Bf16{},
                         stage,
                         ddp::TunedBuckets{.steps = 2},
                         ddp::Reproducible{}};
    std::vector<double> seen;
    for (int i = 0; i < 30; ++i)
      trainer.step([&](ddp::Backward& pass) { return model.pass(world.rank(), pass, seen); });
    return trainer.with_values([&] { return model.values(); });
  };
  test::on_threads(3, [&](ddp::World& world) {
    const std::vector<double> values = train(world, ddp::Replicated{});
    CHECK(train(world, ddp::Zero1{}) == values);
    CHECK(train(world, ddp::Zero3{}) == values);
    // A step is less than half the spacing of the values from 0.5 up, so rounding would undo it.
    const std::vector<double> start = test::Layers<ddp::bfloat16>{{40, 3, 0, 300}}.values();
    int moved = 0;
    for (std::size_t i = 0; i < start.size(); ++i)
      moved += start[i] > 0.5 && values[i] != start[i] ? 1 : 0;
    CHECK(moved > 50);
  });
}

}  // namespace
