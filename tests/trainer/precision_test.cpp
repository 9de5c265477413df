// 16-bit models. Under `Sgd{.lr = 1}` a value that starts at 0 ends as minus the mean gradient.
#include <cstddef>
#include <cstdint>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/ddp.hpp"

#include "tests/support/checks.hpp"
#include "tests/support/inline_model.hpp"
#include "tests/support/noise.hpp"
#include "tests/support/platform.hpp"
#include "tests/support/ranks.hpp"
#include "tests/support/tensors.hpp"

namespace {

using ddp::bfloat16;
using ddp::float16;
using Floats = std::vector<float>;
using test::check_mentions;
using test::error_of;
using test::on_threads;
using test::Tensors;

template <class Precision, class Stage = ddp::Replicated, class Optimizer = ddp::Sgd>
using Trainer = ddp::Trainer<Tensors<typename Precision::Value>, test::Communicator, Precision,
                             Stage, Optimizer>;

constexpr ddp::Sgd unit_sgd{.lr = 1};

Floats widened(const auto& numbers) { return {numbers.begin(), numbers.end()}; }

TEST_CASE_TEMPLATE("512 micro-batches of gradient 1 add up to 512, not 256", Stage, ddp::Replicated,
                   ddp::Zero2) {
  on_threads(1, [](ddp::World& world) {
    Tensors<bfloat16> model{{1, Stage::shards_gradients ? 0U : 1U}, Stage::shards_gradients};
    Trainer<ddp::Bf16, Stage> trainer{model, world, unit_sgd};
    const std::vector<bfloat16> ones(model.values().size(), 1);
    trainer.step(model.adding(ones));
    CHECK(trainer.memory().accumulator == 0);
    for (int i = 0; i < 512; ++i)
      trainer.accumulate(model.adding(ones, {.sum = 1, .count = i == 0 ? 1 : 0}));
    trainer.step();
    CHECK(trainer.memory().accumulator > 0);
    trainer.step(model.adding(ones));
    trainer.accumulate(model.adding(ones));
    trainer.step(model.adding(ones));
    CHECK(widened(model.values()) == Floats(ones.size(), bfloat16{-1 - 512 - 1 - 1}));
  });
}

/// The values after 20 steps of AdamW, each too small to change most 16-bit values.
template <class Precision, class Stage>
Floats small_steps(ddp::World& world) {
  using T = typename Precision::Value;
  const auto numbers = [](std::int64_t stream, std::size_t count) {
    const Floats whole = test::whole_noise(stream, count);
    return std::vector<T>(whole.begin(), whole.end());
  };
  Tensors<T> model{{37, 21}};
  Trainer<Precision, Stage, ddp::AdamW> trainer{model, world, ddp::AdamW{.lr = 0.02}};
  for (const std::size_t i : {0U, 1U})
    test::write(model.value(i), numbers(world.rank(), model.value(i).size()));
  trainer.values_changed();
  while (trainer.steps() < 20) trainer.step(model.adding(numbers(5 + world.rank(), 58)));
  return widened(model.values());
}

TEST_CASE_TEMPLATE("16-bit values are the rounded values of a run in float", Stage, ddp::Replicated,
                   ddp::Zero1) {
  on_threads(2, [](ddp::World& world) {
    const Floats exact = small_steps<ddp::Fp32, ddp::Replicated>(world);
    const Floats rounded = widened(std::vector<bfloat16>(exact.begin(), exact.end()));
    CHECK(small_steps<ddp::Bf16, Stage>(world) == rounded);
    CHECK(small_steps<ddp::WithWire<ddp::Bf16, float>, Stage>(world) == rounded);
    CHECK(small_steps<ddp::WithWire<ddp::Fp32, bfloat16>, Stage>(world) == exact);
  });
}

/// The norm of a gradient of 256 on one rank and 1 on the other.
template <class Precision>
double norm_over_wire(ddp::World& world) {
  Tensors<typename Precision::Value> model{{1}};
  return Trainer<Precision, ddp::Replicated, ddp::AdamW>{model, world}
      .step(model.adding({world.rank() == 0 ? 256.0F : 1.0F}, {.count = 0.5}))
      .grad_norm;
}

TEST_CASE("the wire decides how a sum is rounded") {
  on_threads(2, [](ddp::World& world) {
    CHECK(norm_over_wire<ddp::Bf16>(world) == 256);
    CHECK(norm_over_wire<ddp::WithWire<ddp::Bf16, float>>(world) == 257);
    CHECK(norm_over_wire<ddp::WithWire<ddp::Fp32, bfloat16>>(world) == 256);
  });
}

TEST_CASE("float tensors among 16-bit ones keep all their bits, and count in the norm") {
  on_threads(2, [](ddp::World& world) {
    Tensors<bfloat16> narrow{{1}};
    Tensors<float> wide{{1, 1}};
    test::InlineModel model{[&](auto& visit) {
      visit("narrow", narrow);
      visit("wide", wide);
    }};
    ddp::Trainer<decltype(model), test::Communicator, ddp::Bf16, ddp::Sgd> trainer{model, world,
                                                                                   unit_sgd};
    const auto closure = [&](ddp::Backward& pass) {
      wide.adding({0, 1001})(pass);
      return narrow.adding({168})(pass);
    };
    trainer.accumulate(closure);
    CHECK(trainer.step(closure).grad_norm == 1015);
    CHECK(wide.values() == Floats{0, -1001});
    CHECK(widened(narrow.values()) == Floats{-168});
  });
}

/// A closure for a model of two numbers, whose gradient before scaling is `gradient`.
auto scaled(Tensors<float16>& model, float first, float second) {
  return [=, &model](ddp::Backward& pass) {
    return model.adding({first * pass.loss_scale(), second * pass.loss_scale()})(pass);
  };
}

TEST_CASE("the loss scale saves a gradient that float16 cannot hold") {
  on_threads(2, [](ddp::World& world) {
    Tensors<float16> model{{1, 1}};
    Trainer<ddp::Fp16> trainer{model, world, ddp::Sgd{.lr = 0x1p30}};
    const ddp::StepReport report = trainer.step(scaled(model, 0x3p-30F, 0x4p-30F));
    CHECK(report.loss_scale == 65'536);
    CHECK(report.grad_norm == 0x5p-30);
    CHECK(widened(model.values()) == Floats{-3, -4});
  });
}

TEST_CASE_TEMPLATE(
    "an overflow on one rank makes all skip and halve the scale, and leaves no trace", Stage,
    ddp::Replicated, ddp::Zero1, ddp::Zero3) {
  on_threads(3, [](ddp::World& world) {
    Tensors<float16> model{{1, 1}, true};
    const ddp::Schedule rising{[](std::int64_t steps) { return static_cast<double>(steps + 1); }};
    ddp::Trainer<Tensors<float16>, test::Communicator, ddp::Fp16, Stage, ddp::Sgd, ddp::Schedule>
        trainer{model, world, ddp::Sgd{.lr = 8, .momentum = 0.5}, rising};
    trainer.step(scaled(model, 0.125, 0.125));
    const ddp::StepReport skipped =
        trainer.step(scaled(model, 0.125, world.rank() == 2 ? 1 : 0.125));
    CHECK(!skipped.updated);
    CHECK(skipped.loss_scale == 65'536);
    CHECK(trainer.steps() == 1);
    CHECK(trainer.step(scaled(model, 0.125, 0.125)).loss_scale == 32'768);
    CHECK(widened(trainer.with_values([&] { return model.values(); })) == Floats(2, -1 - 2 * 1.5));
  });
}

TEST_CASE("the scale doubles after enough clean steps in a row, and may fall below 1") {
  on_threads(2, [](ddp::World& world) {
    Tensors<float16> model{{1, 1}};
    Trainer<ddp::Fp16> trainer{model, world, ddp::Fp16{.initial_scale = 1, .growth_interval = 2}};
    std::vector<double> scales;
    for (const float gradient : {1.0F, 1e6F, 1.0F, 0.0F, 1.0F, 1.0F, 1.0F, 1.0F}) {
      scales.push_back(
          (gradient > 0 ? trainer.step(scaled(model, gradient, 0)) : trainer.step()).loss_scale);
    }
    CHECK(scales == std::vector<double>{1, 1, 0.5, 0.5, 0.5, 1, 1, 2});
  });
  CHECK(ddp::Fp16{}.growth_interval == 2000);  // PyTorch's.
}

TEST_CASE("ranks whose precisions differ, and a scale that is no power of two, are refused") {
  on_threads(2, [](ddp::World& world) {
    Tensors<float16> half{{1}};
    Tensors<bfloat16> brain{{1}};
    check_mentions(error_of([&] {
                     if (world.rank() == 0) Trainer<ddp::Fp16>{half, world};
                     Trainer<ddp::Bf16>{brain, world};
                   }),
                   {"rank 0 has the policy ddp::Fp16", "rank 1 has the policy ddp::Bf16"});
    const auto error_for = [&](const ddp::Fp16& precision) {
      return error_of([&] { Trainer<ddp::Fp16>{half, world, precision}; });
    };
    check_mentions(error_for({.initial_scale = 1000}), {"power of two", "not 1000"});
    check_mentions(error_for({.growth_interval = 5 + world.rank()}),
                   {"interval of 5", "interval of 6"});
    check_mentions(error_of([&] {
                     ddp::Trainer<Tensors<float16>, test::Communicator, ddp::Bf16, ddp::Sgd>{half,
                                                                                             world};
                   }),
                   {"'0.w' holds float16", "is for bfloat16"});
  });
}

}  // namespace
