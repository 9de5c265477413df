// Fits a parabola with nothing but std::vector. Each micro-batch is one sample.
#include <cmath>
#include <cstdint>
#include <iostream>
#include <vector>

#include <ddp/ddp.hpp>

struct Parabola {
  std::vector<double> c = {0, 0, 0}, dc = c;
  void visit_parameters(auto&& visit) { visit("c", c, dc); }

  [[nodiscard]] double error(double x, double y) const {
    return c[0] + c[1] * x + c[2] * x * x - y;
  }

  ddp::Loss backward(double x, double y) {
    const double e = error(x, y);
    dc[0] += e;
    dc[1] += e * x;
    dc[2] += e * x * x;
    return {.sum = e * e / 2, .count = 1};
  }
};

int main() {
  const auto x_of = [](std::int64_t id) { return static_cast<double>(id) / 50 - 1; };
  const auto y_of = [](double x) { return 1 - 2 * x + 3 * x * x; };

  return ddp::launch(3, [&](ddp::World& world) {
    Parabola model;
    ddp::Trainer trainer{model, world, ddp::Fp64{}, ddp::Sgd{.lr = 0.3, .momentum = 0.8}};
    ddp::Sampler sampler{world, {.samples = 100, .global_batch = 20}};
    while (trainer.steps() < 300) {
      for (const std::int64_t id : sampler.next()) {
        const double x = x_of(id);
        trainer.accumulate([&](ddp::Backward&) { return model.backward(x, y_of(x)); });
      }
      const ddp::StepReport report = trainer.step();
      if (world.rank() == 0 && trainer.steps() % 100 == 0) std::cout << report.loss << '\n';
    }

    const double x = 2.0 + world.rank();  // Each rank checks a point of its own.
    const double worst = world.max(std::abs(model.error(x, y_of(x))));
    return worst < 1e-6 ? 0 : 1;
  });
}
