#include <cstdint>

#include <doctest/doctest.h>

#include "ddp/trainer.hpp"

#include "tests/support/ranks.hpp"
#include "tests/support/rules.hpp"

namespace {

struct Huge {
  ddp::Parameter<float> beyond{{1}};  // It lies after `w` in the arena.
  ddp::Parameter<float> w{{(std::int64_t{1} << 31U) + 5}};

  void visit_parameters(auto&& visit) {
    visit("beyond", beyond);
    visit("w", w);
  }
};

TEST_CASE("the last of 2^31 + 5 elements is updated") {
  test::on_threads(1, [](ddp::World& world) {
    Huge model;
    ddp::Trainer trainer{model, world, test::Descent{}};
    const ddp::StepReport report = trainer.step([&](ddp::Backward& /*pass*/) {
      model.w.grad().back() = 3;
      model.beyond.grad().back() = 4;
      return ddp::Loss{.count = 1};
    });
    CHECK(report.grad_norm == 5);
    CHECK(model.w.value().back() == -3);
    CHECK(model.w.value()[4] == 0);
    CHECK(model.beyond.value().back() == -4);
  });
}

}  // namespace
