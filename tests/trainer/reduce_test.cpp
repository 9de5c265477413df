// A step in two halves: `reduce`, and then `step` or `skip`.
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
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

using Model = test::Tensors<>;
using Norms = std::map<std::string, double>;
using Plain = ddp::Trainer<Model, test::Communicator, ddp::Sgd>;

/// Asks for the norms on rank 0 alone, and keeps what it is shown.
struct NormWatcher {
  using Role = ddp::role::Observer;

  bool asks = false;
  Norms norms{};
  std::vector<bool> updates{};

  [[nodiscard]] ddp::StepNeeds needs(std::int64_t /*steps*/) const {
    return {.gradient_norms = asks};
  }
  void after_step(const ddp::FinishedStep& step) {
    norms.clear();
    for (const auto& [name, norm] : step.gradient_norms) norms.emplace(name, norm);
    updates.push_back(step.report.updated);
  }
};

template <class Stage, class Summation>
void check_halves() {
  using Trainer =
      ddp::Trainer<Model, test::Communicator, ddp::ClipNorm, NormWatcher, Stage, Summation>;
  test::on_threads(3, [&](ddp::World& world) {
    Model halved{{49, 4, 0}, Stage::shards_gradients};
    Model whole{{49, 4, 0}, Stage::shards_gradients};
    Trainer trainer{halved, world, ddp::ClipNorm{1}, NormWatcher{world.rank() == 0}};
    Trainer baseline{whole, world, ddp::ClipNorm{1}};
    // Ranks 1 and 2 give 1 and 2 times this, and rank 0 has no data. The mean is then 3 and 10.
    std::vector<float> gradient(53, 2.0F * static_cast<float>(world.rank()));
    for (std::size_t i = 49; i < 53; ++i) gradient[i] = world.rank() == 1 ? 20 : 0;
    const Norms norms{{"0.w", 21}, {"1.w", 20}, {"2.w", 0}};

    for (const bool applies : {true, false, true, false, false, true}) {
      const ddp::Loss loss{.sum = 3, .count = 1};
      const ddp::StepReport report =
          world.rank() == 0 ? trainer.reduce() : trainer.reduce(halved.adding(gradient, loss));
      CHECK((report.loss == 3 && report.count == 2 && report.grad_norm == 29 && !report.updated));
      CHECK(trainer.gradient_norms() == norms);
      const ddp::StepReport last = applies ? trainer.step() : trainer.skip();
      CHECK((last.loss == 3 && last.count == 2 && last.grad_norm == 29 && last.updated == applies));
      CHECK(trainer.template observer<NormWatcher>().norms == norms);
      CHECK(trainer.template observer<NormWatcher>().updates.back() == applies);

      if (applies)
        world.rank() == 0 ? baseline.step() : baseline.step(whole.adding(gradient, loss));
      CHECK(baseline.template observer<NormWatcher>().norms.empty());
      CHECK(trainer.steps() == baseline.steps());
      CHECK(test::same_bits(trainer.with_values([&] { return halved.values(); }),
                            baseline.with_values([&] { return whole.values(); })));
    }
    CHECK(trainer.template observer<NormWatcher>().updates.size() == 6);
  });
}

TEST_CASE("reduce and step give the bits of a whole step, and skip leaves no trace") {
  check_halves<ddp::Replicated, ddp::Fastest>();
  check_halves<ddp::Zero1, ddp::Reproducible>();
  check_halves<ddp::Zero3, ddp::Fastest>();
}

TEST_CASE("the step uses a rate that was set after reduce, and skip drops what was accumulated") {
  test::on_threads(2, [&](ddp::World& world) {
    Model model{{1, 1}};
    Plain trainer{model, world};
    trainer.accumulate(model.adding({100, 100}));
    CHECK(trainer.skip().count == 2);
    trainer.optimizer().lr = 1 / trainer.reduce(model.adding({0, 4})).grad_norm;
    CHECK(trainer.step().lr == 0.25);
    CHECK(model.values() == std::vector<float>{0, -1});
  });
}

TEST_CASE("skipping a gradient that overflowed lowers the loss scale, and the norms name it") {
  using Half = ddp::float16;
  test::on_threads(2, [&](ddp::World& world) {
    test::Tensors<Half> model{{1, 1}};
    ddp::Trainer<decltype(model), test::Communicator, ddp::Fp16> trainer{model, world};
    const auto closure = [&](ddp::Backward& pass) {
      return model.adding({Half{pass.loss_scale()}, Half{pass.loss_scale() / 1024}})(pass);
    };
    const ddp::StepReport first = trainer.reduce(closure);
    CHECK(!std::isfinite(trainer.gradient_norms().at("0.w")));
    CHECK(trainer.gradient_norms().at("1.w") == 1.0 / 1024);
    trainer.skip();
    CHECK(trainer.reduce(closure).loss_scale == first.loss_scale / 2);
    trainer.skip();
  });
}

TEST_CASE("the metrics have each tensor's norm of the mean gradient, and no rank's own") {
  const test::Scratch scratch;
  test::on_threads(2, [&](ddp::World& world) {
    Model model{{1, 1}};
    ddp::Trainer<Model, test::Communicator, ddp::Sgd, ddp::JsonLines> trainer{
        model, world,
        ddp::JsonLines{world, scratch / "log", {.every_steps = 2, .gradient_norms = true}}};
    for (const float x : {1.0F, 2.0F})
      trainer.step(model.adding({x, world.rank() == 0 ? x : 4 * x}));
  });
  test::check_mentions(test::read_file(scratch / "log"),
                       {R"("grad_norm/0.w":2,"grad_norm/1.w":5})"});
}

struct Counting : Model {
  using Model::Model;

  void visit_parameters(auto&& visit) {
    Model::visit_parameters(visit);
    visit("calls", ddp::buffer(calls));
  }

  int calls = 0;
};

TEST_CASE("skip undoes what the closures wrote to buffers") {
  test::on_threads(2, [&](ddp::World& world) {
    Counting model{{1}};
    ddp::Trainer<Counting, test::Communicator, ddp::Sgd> trainer{model, world};
    for (const bool applies : {true, false, true}) {
      trainer.reduce([&](ddp::Backward& pass) { return ++model.calls, model.adding({1})(pass); });
      applies ? trainer.step() : trainer.skip();
      CHECK(model.calls == trainer.steps());
    }
  });
}

TEST_CASE("each mistake around reduce fails the job, and names its cause") {
  const test::Scratch scratch;
  const auto after_reduce = [](const std::function<void(Plain&, Model&, int)>& mistake) {
    return test::error_of([&] {
      test::on_threads(2, [&](ddp::World& world) {
        Model model{{1, 1}};
        Plain trainer{model, world};
        trainer.reduce(model.adding({1, 1}));
        mistake(trainer, model, world.rank());
      });
    });
  };
  const auto check = [&](const char* cause,
                         const std::function<void(Plain&, Model&, int)>& mistake) {
    test::check_mentions(after_reduce(mistake), {cause});
  };
  check("call step() without a closure",
        [](Plain& trainer, Model& model, int) { trainer.step(model.adding({1, 1})); });
  check("or skip()", [](Plain& trainer, Model&, int) { trainer.reduce(); });
  check("skip",
        [](Plain& trainer, Model&, int rank) { rank == 0 ? trainer.step() : trainer.skip(); });
  check("not after accumulate() or reduce()",
        [&](Plain& trainer, Model&, int) { trainer.save(scratch.path()); });
  check("gradient_norms() must come between", [](Plain& trainer, Model&, int) {
    trainer.step();
    static_cast<void>(trainer.gradient_norms());
  });
  check("gradient_norms", [](Plain& trainer, Model&, int rank) {
    if (rank == 0) static_cast<void>(trainer.gradient_norms());
    trainer.step();
  });
  for (const std::size_t tensor : {0U, 1U}) {
    check("changed between reduce() and step()", [&](Plain& trainer, Model& model, int) {
      test::write(model.grad(tensor), {0.5F});
      trainer.step();
    });
    check("a gradient changed", [&](Plain& trainer, Model& model, int) {
      for (int step = 0; step < 5; ++step) {
        trainer.step();
        trainer.reduce(model.adding({1, 1}));
      }
      test::write(model.grad(tensor), {0.5F});
      trainer.step();
    });
  }
}

TEST_CASE("a sharded gradient cannot be read after reduce, when it would be zero") {
  test::on_threads(2, [](ddp::World& world) {
    Model model{{1}};
    ddp::Trainer<Model, test::Communicator, ddp::Sgd, ddp::Zero2> trainer{model, world};
    trainer.reduce(model.adding({1}));
    test::check_mentions(test::error_of([&] { model.grad(0); }), {"'0.w'", "after reduce()"});
    CHECK(trainer.step().updated);
  });
}

TEST_CASE("a loop that skips every step is an error") {
  test::check_mentions(test::error_of([] {
                         test::on_threads(1, [](ddp::World& world) {
                           Model model{{1}};
                           Plain trainer{model, world};
                           while (trainer.steps() < 1) {
                             trainer.reduce(model.adding({1}));
                             trainer.skip();
                           }
                         });
                       }),
                       {"1000 steps in a row have been skipped"});
}

}  // namespace
