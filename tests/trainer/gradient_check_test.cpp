// Closures whose gradients are not what they tell the trainer.
#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <span>
#include <string>
#include <string_view>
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
using Model = test::Tensors<>;
template <class Stage = ddp::Replicated>
using Trainer = ddp::Trainer<Model, test::Communicator, ddp::Sgd, Stage>;
constexpr ddp::Sgd unit_sgd{.lr = 1};
constexpr float not_a_number = std::numeric_limits<float>::quiet_NaN();

/// Two ranks run `round` twice on a tensor of each kind of storage, and both must throw.
template <class Stage>
void check_refused(const std::function<void(Trainer<Stage>&, Model&, std::size_t)>& round,
                   std::string_view cause) {
  for (const std::size_t tensor : {0U, 1U}) {
    test::on_threads(2, [&](ddp::World& world) {
      Model model{{1, 1}, Stage::shards_gradients};
      const std::string error = error_of([&] {
        Trainer<Stage> trainer{model, world, unit_sgd};
        for (int i = 0; i < 2; ++i) round(trainer, model, tensor);
      });
      check_mentions(error, {tensor == 0 ? "'0.w'" : "'1.w'", cause});
    });
  }
}

TEST_CASE_TEMPLATE("a gradient that changes after it was given up is named", Stage, ddp::Replicated,
                   ddp::Zero1, ddp::Zero2, ddp::Zero3) {
  for (const bool is_used : {true, false}) {
    check_refused<Stage>(
        [&](Trainer<Stage>& trainer, Model& model, std::size_t tensor) {
          trainer.step([&](ddp::Backward& pass) {
            const std::span gradient = model.grad(tensor);
            if (is_used) test::add(gradient, {1});
            is_used ? pass.ready(gradient) : pass.unused(gradient);
            test::add(gradient, {1});
            return ddp::Loss{.count = 1};
          });
        },
        "changed after ready() or unused()");
  }
  check_refused<Stage>(
      [](Trainer<Stage>& trainer, Model& model, std::size_t tensor) {
        trainer.step([&](ddp::Backward& pass) {
          test::add(model.grad(tensor), {1});
          pass.unused(model.grad(tensor));
          return ddp::Loss{.count = 1};
        });
      },
      "called it unused()");
  check_refused<Stage>(
      [](Trainer<Stage>& trainer, Model& model, std::size_t tensor) {
        trainer.accumulate(model.adding({1, 1}));
        test::write(model.grad(tensor), {0.5F});
        trainer.step();
      },
      "between two closures");
}

TEST_CASE("a write after its bucket was complete is found in the second step, and again later") {
  for (const std::int64_t mistake : {1, 256}) {
    test::on_threads(1, [&](ddp::World& world) {
      Model model{{1}};
      Trainer<> trainer{model, world, unit_sgd};
      const std::string error = error_of([&] {
        while (trainer.steps() < 300) {
          trainer.step([&](ddp::Backward& pass) {
            pass.ready(model);
            if (trainer.steps() == mistake) test::add(model.grad(0), {1});
            return ddp::Loss{.count = 1};
          });
        }
      });
      check_mentions(error, {"'0.w' changed after ready()"});
      CHECK(trainer.steps() == mistake);
    });
  }
}

TEST_CASE_TEMPLATE("a closure without a count may add nothing, in any step", Stage, ddp::Replicated,
                   ddp::Zero2) {
  for (const bool accumulates : {false, true}) {
    test::on_threads(2, [&](ddp::World& world) {
      Model model{{1, 1}, Stage::shards_gradients};
      Trainer<Stage> trainer{model, world, unit_sgd};
      const auto step = [&](float without_count) {
        if (accumulates) trainer.accumulate(model.adding({1, 1}));
        trainer.step(world.rank() == 0 ? model.adding({1, 1})
                                       : model.adding({without_count, 0}, {}));
      };
      for (int i = 0; i < 4; ++i) step(-0.0F);
      check_mentions(error_of([&] { step(1000); }), {"rank 1", "returned a count of 0"});
      CHECK(model.values() == Floats{-4, -4});
    });
  }
}

TEST_CASE("a loss that never has a gradient is an error") {
  test::on_threads(2, [](ddp::World& world) {
    Model model{{1}};
    Trainer<> trainer{model, world};
    const auto without_backward = [](ddp::Backward& /*pass*/) {
      return ddp::Loss{.sum = 2, .count = 1};
    };
    for (int i = 0; i < 9; ++i) trainer.step(without_backward);
    check_mentions(error_of([&] { trainer.step(without_backward); }), {"a gradient of exactly 0"});
  });
}

TEST_CASE("a loop that could never advance is an error") {
  for (const double loss : {0.0, 2.5}) {
    test::on_threads(1, [&](ddp::World& world) {
      Model model{{1}};
      Trainer<> trainer{model, world};
      const std::string error = error_of([&] {
        while (trainer.steps() < 1) {
          loss == 0 ? trainer.step() : trainer.step(model.adding({1}, {.sum = loss}));
        }
      });
      check_mentions(
          error, {loss == 0 ? "1000 steps in a row have had a count of 0" : "a loss but no count"});
    });
  }
}

TEST_CASE_TEMPLATE("a skip names the tensor and the rank, and a run of mostly skips fails", Stage,
                   ddp::Replicated, ddp::Zero2) {
  const test::CapturedErrors lines;
  test::on_threads(2, [](ddp::World& world) {
    Model model{{1, 2}, Stage::shards_gradients};
    Trainer<Stage> trainer{model, world, unit_sgd};
    int step = 0;
    const std::string error = error_of([&] {
      for (; step < 500; ++step)
        trainer.step(model.adding({1, 1, world.rank() == 1 && step % 50 != 0 ? not_a_number : 1}));
    });
    check_mentions(error, {"non-finite in 100 more of the recent steps"});
    CHECK(step == 104);
  });
  check_mentions(lines.text(),
                 {"skipping step 2, since the gradient of '1.w' is not finite on rank 1\n"});
}

TEST_CASE("one bad number in a large model is found in the sum, and then on its rank") {
  const test::CapturedErrors lines;
  test::on_threads(2, [](ddp::World& world) {
    Model model{{1, 70'000}};
    Trainer<> trainer{model, world, unit_sgd};
    for (int i = 0; i < 2; ++i) trainer.step();
    Floats gradient(70'001);
    gradient[300] = world.rank() == 1 ? not_a_number : 0;  // The third step's sample misses it.
    for (int i = 0; i < 2; ++i) CHECK(!trainer.step(model.adding(gradient)).updated);
  });
  CHECK(lines.text() ==
        "ddp: warning: skipping step 1, since the gradient of '1.w' is not finite when summed over "
        "the ranks\n"
        "ddp: warning: skipping step 1, since the gradient of '1.w' is not finite on rank 1\n");
}

TEST_CASE("a closure that forgets the loss scale is refused") {
  test::check_all_throw(
      2,
      [](ddp::World& world) {
        test::Tensors<ddp::float16> model{{1}};
        ddp::Trainer<decltype(model), test::Communicator, ddp::Sgd, ddp::Fp16> trainer{model,
                                                                                       world};
        trainer.step([&](ddp::Backward& /*pass*/) {
          test::add(model.grad(0), {1});
          return ddp::Loss{.count = 1};
        });
      },
      {"the loss scale is 65536", "pass.loss_scale()"});
}

TEST_CASE("a tensor whose gradient is all below Reproducible's resolution is named") {
  const auto error_for = [](float on_rank_0, float on_rank_1) {
    std::string error;
    test::on_threads(2, [&](ddp::World& world) {
      Model model{{1, 2}};
      ddp::Trainer<Model, test::Communicator, ddp::Reproducible> trainer{model, world};
      const float own = world.rank() == 0 ? on_rank_0 : on_rank_1;
      const std::string seen = error_of([&] { trainer.step(model.adding({1, own, 0})); });
      if (world.rank() == 0) error = seen;
    });
    return error;
  };
  check_mentions(error_for(0, 1e-10F), {"'1.w' rounds to 0", "lower the exponent"});
  CHECK(error_for(0, 0) == "no error");
  CHECK(error_for(1, -1) == "no error");
  CHECK(error_for(1, 1e-10F) == "no error");
}

}  // namespace
