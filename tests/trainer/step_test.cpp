// What a step computes. Under `Sgd{.lr = 1}` a value that starts at 0 ends as minus the mean
// gradient.
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <utility>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/policy/clipping/clip_norm.hpp"
#include "ddp/policy/optimizer/sgd.hpp"
#include "ddp/policy/schedule/schedule.hpp"
#include "ddp/trainer.hpp"

#include "tests/support/checks.hpp"
#include "tests/support/ranks.hpp"
#include "tests/support/tensors.hpp"

namespace {

using Floats = std::vector<float>;
using Model = test::Tensors<>;
using test::on_threads;

template <class M>
using SgdTrainer = ddp::Trainer<M, test::Communicator, ddp::Sgd>;
using FullTrainer = ddp::Trainer<Model, ddp::Schedule, ddp::ClipNorm, ddp::Sgd, test::Communicator>;

constexpr ddp::Sgd unit_sgd{.lr = 1};
constexpr float infinity = std::numeric_limits<float>::infinity();

TEST_CASE("the mean is over tokens, not over micro-batches or ranks") {
  for (const int ranks : {1, 2, 3}) {
    on_threads(ranks, [&](ddp::World& world) {
      Model model{{1, 1}};
      SgdTrainer<Model> trainer{model, world, unit_sgd};
      if (world.rank() == 0) trainer.accumulate(model.adding({4, 4}, {.sum = 8, .count = 1}));
      if (world.rank() == 1 % ranks)
        trainer.accumulate(model.adding({0, 0}, {.sum = 2, .count = 3}));
      const ddp::StepReport report = trainer.step();
      CHECK(model.values() == Floats{-1, -1});
      CHECK(report.loss == 2.5);
      CHECK(report.count == 4);
      CHECK(report.grad_norm == std::sqrt(2.0));
      CHECK(report.lr == 1);
      CHECK(report.loss_scale == 1);
      CHECK(report.updated);
    });
  }
}

TEST_CASE("a count may be a fraction") {
  on_threads(2, [](ddp::World& world) {
    Model model{{1}};
    SgdTrainer<Model> trainer{model, world, unit_sgd};
    CHECK(trainer.step(model.adding({1}, {.count = 0.25F})).count == 0.5);
    CHECK(model.values() == Floats{-4});
  });
}

TEST_CASE("a count so small that the mean overflows is a non-finite step") {
  on_threads(2, [](ddp::World& world) {
    Model model{{1}};
    SgdTrainer<Model> trainer{model, world, unit_sgd};
    CHECK(!trainer.step(model.adding({1e-37F}, {.count = 1e-40})).updated);
    CHECK(std::isinf(trainer.step(model.adding({1e30F}, {.count = 1e-10})).grad_norm));
    CHECK(model.values() == Floats{0});
  });
}

TEST_CASE("an infinite value, such as a mask's, stays what it is") {
  on_threads(1, [](ddp::World& world) {
    Model model{{1, 1}};
    test::write(model.value(1), {-infinity});
    SgdTrainer<Model>{model, world, unit_sgd}.step(model.adding({1, 0}));
    CHECK(model.values() == Floats{-1, -infinity});
  });
}

TEST_CASE("with a count of 0 everywhere there is no update and no NaN, however often") {
  on_threads(2, [](ddp::World& world) {
    Model model{{1, 1}};
    SgdTrainer<Model> trainer{model, world, ddp::Sgd{.lr = 1, .weight_decay = 0.5}};
    test::write(model.value(0), {3});
    trainer.values_changed();
    for (int i = 0; i < 101; ++i) trainer.step();
    const ddp::StepReport report = trainer.step(model.adding({0, 0}, {.count = 0}));
    CHECK(!report.updated);
    CHECK(report.loss == 0);
    CHECK(report.grad_norm == 0);
    CHECK(trainer.steps() == 0);
    CHECK(model.values() == Floats{3, 0});
  });
}

TEST_CASE("a short last window has the same mean, and the schedule counts updates") {
  on_threads(2, [](ddp::World& world) {
    Model model{{1, 1}};
    const ddp::Schedule rising{[](std::int64_t steps) { return static_cast<double>(steps + 1); }};
    FullTrainer trainer{model, world, unit_sgd, rising, ddp::ClipNorm{100}};
    std::vector<double> rates;
    for (int batch = 1; batch <= 5; ++batch) {
      trainer.accumulate(model.adding({1, 1}));
      if (batch % 2 == 0 || batch == 5) rates.push_back(trainer.step().lr);
    }
    CHECK(trainer.steps() == 3);
    CHECK(rates == std::vector<double>{1, 2, 3});
    CHECK(model.values() == Floats{-6, -6});
  });
}

TEST_CASE("a parameter that only one rank uses, or only an early micro-batch, is reduced") {
  on_threads(2, [](ddp::World& world) {
    Model model{{1, 1, 1}};
    SgdTrainer<Model> trainer{model, world, unit_sgd};
    const auto using_only = [&](std::size_t i) {
      return [&model, i](ddp::Backward& pass) {
        test::add(model.grad(i), {4});
        pass.ready(model.grad(i));
        return ddp::Loss{.count = 1};
      };
    };
    trainer.accumulate(using_only(1));
    trainer.step(using_only(world.rank() == 0 ? 0 : 2));
    CHECK(model.values() == Floats{-1, -2, -1});
  });
}

struct Tied {
  ddp::Parameter<float> w{{1}};
  test::Array<float> own{1}, down{1};

  void visit_parameters(auto&& visit) {
    visit("input.w", w);
    visit("input.own", own.view(), down.view());
    visit("output.w", w);
    visit("output.own", own.view(), down.view());
  }
};

TEST_CASE("a tied weight is one parameter, and announcing it early does no harm") {
  on_threads(2, [](ddp::World& world) {
    Tied model;
    model.w.value()[0] = 3;
    test::write(model.own.span(), {4});
    SgdTrainer<Tied> trainer{model, world, ddp::Sgd{.lr = 0.1}};
    const ddp::StepReport report = trainer.step([&](ddp::Backward& pass) {
      for (int use = 0; use < 2; ++use) {  // The loss is w * w, and each use adds w.
        test::add(model.w.grad(), {3});
        test::add(model.down.span(), {4});
        pass.ready(model.w, model.down.view());
      }
      return ddp::Loss{.sum = 25, .count = 1};
    });
    CHECK(test::read(model.w.value())[0] == doctest::Approx(2.4));
    CHECK(test::read(model.own.span())[0] == doctest::Approx(3.2));
    CHECK(report.grad_norm == 10);
  });
}

TEST_CASE("clipping sees the whole mean gradient") {
  on_threads(2, [](ddp::World& world) {
    Model model{{1, 1}};
    FullTrainer trainer{model, world, ddp::ClipNorm{1}, unit_sgd,
                        ddp::Schedule{[](std::int64_t) { return 1.0; }}};
    CHECK(trainer.step(model.adding(world.rank() == 0 ? Floats{6, 0} : Floats{0, 8})).grad_norm ==
          5);
    CHECK(test::distance(model.values(), {-0.6, -0.8}) < 1e-6);
  });
}

TEST_CASE("a non-finite gradient on one rank makes every rank skip, and leaves no trace") {
  on_threads(3, [](ddp::World& world) {
    Model model{{1, 1}};
    SgdTrainer<Model> trainer{model, world, ddp::Sgd{.lr = 1, .momentum = 0.5}};
    trainer.step(model.adding({1, 1}));
    for (const Floats& bad : {Floats{infinity, 1}, Floats{1, std::nanf("")}}) {
      const ddp::StepReport report =
          trainer.step(model.adding(world.rank() == 2 ? bad : Floats{1, 1}));
      CHECK(!report.updated);
      CHECK(!std::isfinite(report.grad_norm));
      CHECK(trainer.steps() == 1);
    }
    trainer.step(model.adding({1, 1}));
    CHECK(model.values() == Floats{-2.5, -2.5});
  });
}

TEST_CASE("a run fails when its non-finite steps outnumber its recent updates by 100") {
  on_threads(2, [](ddp::World& world) {
    Model model{{1}};
    SgdTrainer<Model> trainer{model, world};
    for (int i = 0; i < 99; ++i) trainer.step(model.adding({infinity}));
    trainer.step(model.adding({1}));
    trainer.step(model.adding({infinity}));
    test::check_mentions(test::error_of([&] { trainer.step(model.adding({infinity})); }),
                         {"non-finite in 100 more of the recent steps"});
  });
}

TEST_CASE("empty tensors, and fewer elements than ranks") {
  on_threads(4, [](ddp::World& world) {
    for (const std::vector<std::size_t>& sizes :
         {std::vector<std::size_t>{4, 0}, {0, 4}, {3}, {0, 3, 0, 0}, {0}}) {
      Model model{sizes};
      SgdTrainer<Model> trainer{model, world, unit_sgd};
      const std::size_t size = model.values().size();
      CHECK(trainer.step(model.adding(Floats(size, 2))).updated);
      CHECK(model.values() == Floats(size, -2));
    }
  });
}

TEST_CASE("a rank that runs out of batches steps on with none") {
  on_threads(2, [](ddp::World& world) {
    Model model{{1}};
    SgdTrainer<Model> trainer{model, world, unit_sgd};
    const int batches = 5 + world.rank();
    const Floats gradient{world.rank() == 0 ? 1.0F : 3.0F};
    for (int i = 0;
         (i < batches ? trainer.step(model.adding(gradient)) : trainer.step()).count > 0;)
      ++i;
    CHECK(trainer.steps() == 6);
    CHECK(model.values() == Floats{-(5 * 2 + 3)});
  });
}

TEST_CASE("gradients are zero when a step starts, whatever was written since") {
  on_threads(2, [](ddp::World& world) {
    Model model{{2, 1}};
    SgdTrainer<Model> trainer{model, world, unit_sgd};
    for (int step = 0; step < 2; ++step) {
      test::write(model.grad(0), {9, infinity});
      test::write(model.grad(1), {9});
      trainer.step(model.adding({1, 2, 3}));
    }
    CHECK(model.values() == Floats{-2, -4, -6});
  });
}

TEST_CASE("two trainers share a world, and one's closure may write the other's gradients") {
  on_threads(2, [](ddp::World& world) {
    Model generator{{1}};
    Model critic{{1, 1}};
    SgdTrainer<Model> first{generator, world, unit_sgd};
    SgdTrainer<Model> second{critic, world, unit_sgd};
    for (int step = 0; step < 3; ++step) {
      first.step([&](ddp::Backward& pass) {
        test::add(critic.grad(0), {100});
        test::add(critic.grad(1), {100});
        return generator.adding({1})(pass);
      });
      second.step(critic.adding({2, 3}));
    }
    CHECK(generator.values() == Floats{-3});
    CHECK(critic.values() == Floats{-6, -9});
  });
}

struct WithBuffer {
  Model trained{{1, 1}};
  test::Array<std::int64_t> seen{2};

  void visit_parameters(auto&& visit) {
    visit("trained", trained);
    visit("seen", ddp::buffer(seen.view()));
  }
};

TEST_CASE("all ranks start from rank 0's values and buffers, and take them again when told") {
  on_threads(3, [](ddp::World& world) {
    const auto mark = static_cast<float>(world.rank() + 1);
    WithBuffer model;
    model.trained.value(0)[0] = mark;
    test::write(model.trained.value(1), {10 * mark});
    test::write(model.seen.span(), {world.rank() + 5, 6});
    SgdTrainer<WithBuffer> trainer{model, world, unit_sgd};
    CHECK(model.trained.values() == Floats{1, 10});
    CHECK(test::read(model.seen.span()) == std::vector<std::int64_t>{5, 6});

    test::write(model.seen.span(), {world.rank(), 0});
    test::write(model.trained.value(0), {7 * mark});
    test::write(model.trained.value(1), {8 * mark});
    trainer.values_changed();
    trainer.step(model.trained.adding({1, 1}));
    CHECK(model.trained.values() == Floats{6, 7});
    CHECK(test::read(model.seen.span())[0] == 0);
    test::write(model.seen.span(), {world.rank(), 0});
    trainer.broadcast_buffers();
    CHECK(test::read(model.seen.span())[0] == 0);
  });
}

TEST_CASE("the optimizer is live") {
  on_threads(2, [](ddp::World& world) {
    Model model{{1}};
    SgdTrainer<Model> trainer{model, world, unit_sgd};
    trainer.step(model.adding({1}));
    trainer.optimizer().lr = 0.5;
    CHECK(trainer.step(model.adding({1})).lr == 0.5);
    CHECK(model.values() == Floats{-1.5});
  });
}

struct Single {
  ddp::Parameter<float> w{{1}};
  void visit_parameters(auto&& visit) { visit("w", w); }
};

TEST_CASE("a parameter outlives its trainer, a copy is detached, and a new trainer takes over") {
  on_threads(2, [](ddp::World& world) {
    Single model;
    const auto closure = [&](ddp::Backward& pass) {
      test::add(model.w.grad(), {1});
      pass.ready(model);
      return ddp::Loss{.count = 1};
    };
    std::optional<SgdTrainer<Single>> trainer{std::in_place, model, world, unit_sgd};
    trainer->step(closure);
    const Single saved = model;
    trainer->step(closure);
    CHECK(test::read(saved.w.value()) == Floats{-1});
    CHECK(test::read(model.w.value()) == Floats{-2});

    model = saved;
    trainer->values_changed();
    trainer->step(closure);
    trainer.reset();
    test::write(model.w.grad(), {5});
    CHECK(test::read(model.w.value()) == Floats{-2});

    trainer.emplace(model, world, unit_sgd).step(closure);
    CHECK(test::read(model.w.value()) == Floats{-3});
  });
}

}  // namespace
