// Trains 16-bit weights toward 1 on four processes, none of which ever holds the whole model.
#include <algorithm>
#include <cstddef>
#include <iostream>
#include <span>
#include <vector>

#include <ddp/ddp.hpp>

using Layer = ddp::Parameter<ddp::bfloat16>;

struct Model {
  std::vector<Layer> layers;
  void visit_parameters(auto&& visit) { visit("layers", layers); }

  /// The loss is half the sum of (w - 1)^2.
  ddp::Loss backward(ddp::Backward& pass) {
    double loss = 0;
    for (std::size_t i = layers.size(); i-- > 0;) {
      const ddp::ValueGuard guard = pass.use(layers[i]);
      const std::span value = layers[i].value(), grad = layers[i].grad();
      for (std::size_t k = 0; k < value.size(); ++k) {
        const float error = value[k] - 1;
        grad[k] += pass.loss_scale() * error;
        loss += error * error / 2;
      }
      pass.ready(layers[i]);
    }
    return {.sum = loss, .count = 1};
  }
};

int main() {
  return ddp::launch(4, [](ddp::World& world) {
    Model model;
    for (int i = 0; i < 16; ++i) model.layers.emplace_back(ddp::Shape{256, 128});
    const ddp::SizedBuckets buckets{.bytes = 64 << 10};
    ddp::Trainer trainer{model, world, ddp::Bf16{}, ddp::Zero3{}, ddp::Sgd{.lr = 0.5}, buckets};

    for (Layer& layer : model.layers) {
      trainer.with_values([&] { std::ranges::fill(layer.value(), ddp::bfloat16{3}); }, layer);
    }
    trainer.values_changed();

    ddp::StepReport report;
    while (trainer.steps() < 12) {
      report = trainer.step([&](ddp::Backward& pass) { return model.backward(pass); });
    }
    if (world.rank() == 0) {
      std::cout << "loss " << report.loss << ", " << trainer.memory().total() << " bytes a rank\n";
    }
    return report.updated && report.loss == 0 ? 0 : 1;
  });
}
