#include <array>
#include <cstdint>
#include <string_view>

#include <doctest/doctest.h>

#include "ddp/trainer.hpp"

#include "tests/support/ranks.hpp"

namespace {

/// Keeps no state, so that the test needs only the values and the gradients.
struct Descent {
  using Role = ddp::role::Optimizer;
  double lr = 1;
  static constexpr std::array<std::string_view, 0> state_names{};
  static std::array<double, 1> coefficients(const ddp::UpdateContext& context) {
    return {context.lr};
  }
  DDP_RULE static void update(auto& element) {
    element.value -= element.coefficients[0] * element.grad;
  }
};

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
    ddp::Trainer trainer{model, world, Descent{}};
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
