// Checkpoints that a release has written. Every later one must go on reading them.
#include <cstddef>
#include <cstdint>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/ddp.hpp"

#include "tests/checkpoint/small_run.hpp"
#include "tests/support/checks.hpp"
#include "tests/support/ranks.hpp"
#include "tests/support/tensors.hpp"

namespace {

/// What wrote tests/checkpoint/version_1, on two ranks.
struct FixtureRun {
  explicit FixtureRun(ddp::World& world)
      : trainer{model, world, ddp::Fp16{.initial_scale = 4, .growth_interval = 3},
                ddp::AdamW{.lr = 0.125}},
        sampler{world, {.samples = 10, .global_batch = 4, .seed = 5}} {}

  ddp::StepReport step() {
    for (const std::int64_t id : sampler.next()) {
      const auto size = static_cast<float>(id);
      trainer.accumulate([&](ddp::Backward& pass) {
        static_cast<void>(pass.loss_scale());  // The stored run took these for scaled gradients.
        return model.adding({size, -1, 2, size * size, 0})(pass);
      });
    }
    return trainer.step();
  }

  test::Tensors<ddp::float16> model{{3, 2}};
  ddp::Trainer<test::Tensors<ddp::float16>, ddp::Fp16> trainer;
  ddp::Sampler sampler;
};

TEST_CASE("a checkpoint of version 1 goes on as the run that wrote it") {
  test::on_threads(2, [](ddp::World& world) {
    FixtureRun unbroken{world};
    for (int i = 0; i < 4; ++i) unbroken.step();
    FixtureRun resumed{world};
    std::string note;
    int own = -1;
    resumed.trainer.load("tests/checkpoint/version_1", resumed.sampler, note, ddp::per_rank(own));
    CHECK(note == "version 1");
    CHECK(own == 10 * world.rank());
    CHECK(resumed.sampler == unbroken.sampler);
    for (int i = 0; i < 3; ++i) CHECK(resumed.step().loss_scale == unbroken.step().loss_scale);
    CHECK(resumed.trainer.steps() == 7);
    CHECK(test::same_bits(resumed.model.values(), unbroken.model.values()));
  });
}

/// State that is not plain numbers. The fixture fixes its fields.
struct Notebook {
  enum class Phase : std::uint8_t { early, late };

  Phase phase = Phase::early;
  std::minstd_rand random;  // NOLINT(cert-msc32-c, cert-msc51-cpp)
  std::vector<std::string> lines;
  std::optional<double> best;

  void visit_state(auto&& visit) {
    visit("phase", phase);
    visit("random", random);
    visit("lines", lines);
    visit("best", best);
  }

  friend bool operator==(const Notebook&, const Notebook&) = default;
};

/// What wrote tests/checkpoint/version_1_extras, on two ranks and after 13 steps. It has the
/// entries that the first lacks.
struct RunWithExtras {
  explicit RunWithExtras(ddp::World& world)
      : trainer{model, world, ddp::Sgd{.lr = 0.125, .momentum = 0.5}, ddp::Reproducible{},
                ddp::NoiseScale{{.window = 10, .log = nullptr}}},
        sampler{world, {.samples = 1000, .global_batch = 2, .seed = 5}},
        controller{sampler, trainer.optimizer(), noise(), {.max_batch = 64, .every_steps = 3}},
        second{world} {}

  ddp::NoiseScale& noise() { return trainer.observer<ddp::NoiseScale>(); }

  void run_to(std::int64_t steps) {
    while (trainer.steps() < steps) {
      for (const std::int64_t id : sampler.next())
        trainer.accumulate([&](ddp::Backward& pass) { return add_sample(pass, id); });
      controller.after_step(trainer.step());
      second.step();
      notebook.phase = Notebook::Phase::late;
      notebook.lines.push_back(std::to_string(notebook.random()));
      notebook.best = static_cast<double>(trainer.steps()) / 4;
    }
  }

  /// Every other step leaves out the second tensor.
  ddp::Loss add_sample(ddp::Backward& pass, std::int64_t id) {
    model.grad(0)[static_cast<std::size_t>(id % 3)] += static_cast<float>(id % 7 - 2);
    if (trainer.steps() % 2 == 0) {
      pass.unused(model.grad(1));
    } else {
      model.grad(1)[0] += 1;
    }
    return {.count = 1};
  }

  test::Tensors<float> model{{3, 2}};
  ddp::Trainer<test::Tensors<float>, ddp::Sgd, ddp::Reproducible, ddp::NoiseScale> trainer;
  ddp::Sampler sampler;
  ddp::BatchController controller;
  test::SmallRun second;
  Notebook notebook;
};

TEST_CASE("so does one with a second trainer, a growing batch and a notebook") {
  test::on_threads(2, [](ddp::World& world) {
    RunWithExtras unbroken{world};
    RunWithExtras resumed{world};
    resumed.trainer.load("tests/checkpoint/version_1_extras", resumed.sampler, resumed.controller,
                         resumed.second.trainer, resumed.notebook);
    CHECK(resumed.trainer.steps() == 13);
    for (const std::int64_t steps : {13, 25}) {
      unbroken.run_to(steps);
      resumed.run_to(steps);
      CHECK(test::same_bits(resumed.model.values(), unbroken.model.values()));
      CHECK(resumed.second.model.values() == unbroken.second.model.values());
      CHECK(resumed.sampler == unbroken.sampler);
      CHECK(resumed.noise().report().value_or(ddp::NoiseReport{}).critical_batch ==
            doctest::Approx(unbroken.noise().report().value_or(ddp::NoiseReport{}).critical_batch));
      CHECK(resumed.notebook == unbroken.notebook);
    }
    CHECK(resumed.noise().report());
    CHECK(resumed.sampler.global_batch() > 2);
  });
}

}  // namespace
