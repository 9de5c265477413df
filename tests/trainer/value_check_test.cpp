// Values and buffers that something other than the update writes.
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <string>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/ddp.hpp"

#include "tests/support/checks.hpp"
#include "tests/support/files.hpp"
#include "tests/support/platform.hpp"
#include "tests/support/ranks.hpp"
#include "tests/support/tensors.hpp"

namespace {

using test::check_mentions;
using test::error_of;
using Floats = std::vector<float>;
using Halves = std::vector<ddp::bfloat16>;
using Model = test::Tensors<>;
using HalfModel = test::Tensors<ddp::bfloat16>;
template <class Stage = ddp::Replicated, class M = Model>
using Trainer = ddp::Trainer<M, test::Communicator, ddp::Sgd, Stage>;
template <class Stage = ddp::Replicated>
using HalfTrainer = ddp::Trainer<HalfModel, test::Communicator, ddp::Sgd, Stage, ddp::Bf16>;
constexpr ddp::Sgd unit_sgd{.lr = 1};

/// Rank 2 writes to a tensor in the fourth step, or just before it.
template <class Stage>
void train_and_write(ddp::World& world, std::size_t tensor, bool is_in_closure) {
  Model model{{1, 1}};
  Trainer<Stage> trainer{model, world, unit_sgd};
  const auto write = [&] {
    if (world.rank() == 2 && trainer.steps() == 3) test::write(model.value(tensor), {7});
  };
  while (trainer.steps() < 5) {
    if (!is_in_closure) write();
    trainer.step([&](ddp::Backward& pass) {
      if (is_in_closure) write();
      return model.adding({1, 1})(pass);
    });
  }
}

TEST_CASE_TEMPLATE("a write on one rank is an error, in a step or between two", Stage,
                   ddp::Replicated, ddp::Zero1) {
  for (const bool is_in_closure : {false, true}) {
    for (const std::size_t tensor : {0U, 1U}) {
      const char* name = tensor == 0 ? "'0.w'" : "'1.w'";
      test::on_threads(3, [&](ddp::World& world) {
        const std::string error =
            error_of([&] { train_and_write<Stage>(world, tensor, is_in_closure); });
        check_mentions(error, {"trainer.values_changed()"});
        // A GPU's fingerprint comes a step later, when a gather has overwritten the evidence.
        if (!Stage::shards_state) check_mentions(error, {"rank 2 has diverged from 2", name});
      });
    }
  }
}

TEST_CASE("one element of a large model is found within a few steps, and before any save") {
  const test::Scratch scratch;
  test::on_threads(2, [&](ddp::World& world) {
    Model model{{100'000}};
    Trainer<> trainer{model, world, unit_sgd};
    for (int i = 0; i < 2; ++i) trainer.step();
    if (world.rank() == 1) test::write(model.value(0).subspan(77'777, 1), {1});
    check_mentions(error_of([&] { trainer.save(scratch / "all"); }), {"have diverged", "'0.w'"});
    check_mentions(error_of([&] { trainer.export_weights(scratch / "file"); }), {"have diverged"});
    check_mentions(error_of([&] {
                     for (int i = 0; i < 4; ++i) trainer.step();
                   }),
                   {"have diverged"});
  });
  CHECK(test::names_in(scratch.path()).empty());
}

TEST_CASE_TEMPLATE("what all ranks write to 16-bit values counts", Stage, ddp::Replicated,
                   ddp::Zero1) {
  const test::Scratch scratch;
  HalfModel fives{{1}};
  fives.value(0)[0] = 5;
  ddp::export_weights(fives, scratch / "fives");
  test::on_threads(2, [&](ddp::World& world) {
    HalfModel model{{1}};
    HalfTrainer<Stage> trainer{model, world, unit_sgd};
    ddp::import_weights(model, scratch / "fives");
    trainer.step(model.adding({1}));
    CHECK(float{model.values()[0]} == 4);
  });
}

/// Only the storage that the model owns, which two trainers can share.
template <class T>
struct Trunk {
  void visit_parameters(auto&& visit) { visit("w", value.view(), grad.view()); }

  float after(int rounds, auto& first, auto& second, T second_gradient) {
    const auto adding = [&](T gradient) {
      return [this, gradient](ddp::Backward& /*pass*/) {
        test::add(grad.span(), {gradient});
        return ddp::Loss{.count = 1};
      };
    };
    for (int round = 0; round < rounds; ++round) {
      first.step(adding(1));
      second.step(adding(second_gradient));
    }
    return test::read(value.span())[0];
  }

  test::Array<T> value{1};
  test::Array<T> grad{1};
};

TEST_CASE("two trainers on one trunk each see what the other has done") {
  test::on_threads(2, [](ddp::World& world) {
    const auto run = [&]<class T, class Policy>(Trunk<T> trunk, Policy /*policy*/) {
      using Each = ddp::Trainer<Trunk<T>, test::Communicator, ddp::Sgd, Policy>;
      Each first{trunk, world, unit_sgd};
      Each second{trunk, world, unit_sgd};
      return trunk.after(5, first, second, 10);
    };
    CHECK(run(Trunk<float>{}, ddp::Zero1{}) == -55);
    CHECK(run(Trunk<ddp::bfloat16>{}, ddp::Bf16{}) == -55);
  });
}

TEST_CASE("two 16-bit trainers on one trunk keep each other's small steps") {
  test::on_threads(1, [](ddp::World& world) {
    for (const float gradient : {1.0F, -0.5F}) {
      Trunk<ddp::bfloat16> trunk;
      test::write(trunk.value.span(), {1});
      using Each = ddp::Trainer<Trunk<ddp::bfloat16>, test::Communicator, ddp::Sgd, ddp::Bf16>;
      Each first{trunk, world, ddp::Sgd{.lr = 0.001}};
      Each second{trunk, world, ddp::Sgd{.lr = 0.001}};
      // Each trainer holds back at most half of the spacing of 1/256.
      CHECK(std::abs(trunk.after(200, first, second, gradient) - (0.8 - 0.2 * gradient)) <=
            1.0 / 256);
    }
  });
}

TEST_CASE_TEMPLATE("an edit of one element leaves the others' master weights alone", Stage,
                   ddp::Replicated, ddp::Zero3) {
  test::on_threads(2, [](ddp::World& world) {
    HalfModel model{{2}};
    model.value(0)[0] = 1;
    HalfTrainer<Stage> trainer{model, world, ddp::Sgd{.lr = 0.001}};
    for (int step = 0; step < 200; ++step) {
      trainer.step(model.adding({1, 1}));
      trainer.with_values([&] { test::write(model.value(0).last(1), {0}); });
      trainer.values_changed();
    }
    const Halves values = trainer.with_values([&] { return model.values(); });
    CHECK(float{values[0]} == float{ddp::bfloat16{0.8F}});
    CHECK(float{values[1]} == 0);
  });
}

/// A buffer on the trainer's device moves halfway to a target, and is the gradient. One on the host
/// adds up the targets.
struct Drifting {
  void visit_parameters(auto&& visit) {
    visit("", tensors);
    visit("mean", ddp::buffer(mean.view()));
    visit("total", ddp::buffer(total));
    visit("own", ddp::constant(own));
  }

  auto toward(float target) {
    return [this, target](ddp::Backward& pass) {
      const float next = (test::read(mean.span())[0] + target) / 2;
      test::write(mean.span(), {next});
      total += target;
      return tensors.adding({next})(pass);
    };
  }

  Model tensors{{1}};
  test::Array<float> mean{1};
  double total = 0;
  int own = 0;
};

TEST_CASE("a constant that one rank has written before the first step is an error") {
  const auto body = [](ddp::World& world) {
    Drifting model;
    Trainer<ddp::Replicated, Drifting> trainer{model, world, unit_sgd};
    if (world.rank() == 0) model.own = 7;
    trainer.step(model.toward(1));
  };
  test::check_all_throw(2, body, {"first in 'own'", "values_changed()"});
}

TEST_CASE("all ranks follow rank 0's buffers, so a load changes nothing") {
  const test::Scratch scratch;
  test::on_threads(2, [&](ddp::World& world) {
    for (const bool loads : {false, true}) {
      Drifting model;
      Trainer<ddp::Replicated, Drifting> trainer{model, world, unit_sgd};
      for (int step = 0; step < 6; ++step) {
        trainer.step(model.toward(world.rank() == 0 ? 8 : -8));
        if (step == 0) model.own = world.rank();
        if (!loads || step != 2) continue;
        trainer.save(scratch.path());
        trainer.load(scratch.path());
      }
      // The mean gradient is half of rank 0's last buffer: 0, 4, 6, 7, 7.5 and 7.75.
      CHECK(model.tensors.values() == Floats{-16.125});
      CHECK(model.total == 48);
      CHECK(model.own == (loads ? 0 : world.rank()));
    }
  });
}

TEST_CASE("a step that is not finite takes its buffers back") {
  const test::CapturedErrors quiet;
  test::on_threads(2, [](ddp::World& world) {
    Drifting model;
    Trainer<ddp::Replicated, Drifting> trainer{model, world, unit_sgd};
    trainer.step(model.toward(8));
    model.total = 100;
    trainer.accumulate(
        model.toward(world.rank() == 0 ? std::numeric_limits<float>::infinity() : 0));
    CHECK(!trainer.step(model.toward(1)).updated);
    CHECK(test::read(model.mean.span()) == Floats{4});
    CHECK(model.total == 100);
  });
}

struct Single {
  void visit_parameters(auto&& visit) { visit("w", w, options); }

  ddp::Parameter<float> w{{2}};
  ddp::ParameterOptions options;
};

TEST_CASE("a new Parameter of the same shape is written in place, but options cannot change") {
  test::on_threads(2, [](ddp::World& world) {
    Single model;
    model.w.value()[0] = 9;
    Trainer<ddp::Replicated, Single> trainer{model, world, unit_sgd};
    model.w = ddp::Parameter<float>{{2}};
    trainer.step([&](ddp::Backward& /*pass*/) {
      test::add(model.w.grad(), {1, 2});
      return ddp::Loss{.count = 1};
    });
    CHECK(test::read(model.w.value()) == Floats{-1, -2});
    world.barrier();
    model.options.lr_scale = 0.5;
    check_mentions(error_of([&] { trainer.step(); }), {"the options of 'w' have changed"});
  });
}

TEST_CASE("the values of a Zero3 trainer that has ended go to the next, at any stage") {
  test::on_threads(3, [](ddp::World& world) {
    Model model{{40, 0, 3}, /*only_parameters=*/true};
    Floats gradient(43);
    for (float next = 0; float& element : gradient) element = ++next;
    Trainer<ddp::Zero3>{model, world, unit_sgd}.step(model.adding(gradient));
    Trainer<ddp::Zero3>{model, world, unit_sgd, ddp::SizedBuckets{.bytes = 1}}.step(
        model.adding(gradient));
    Trainer<>{model, world, unit_sgd}.step(model.adding(gradient));
    for (float& element : gradient) element *= -3;
    CHECK(model.values() == gradient);
  });
}

}  // namespace
