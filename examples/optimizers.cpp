// Trains a model in two flat buffers with Muon beside AdamW. It freezes a tensor for a while,
// refuses a step whose gradient is too large, and evaluates an average of the weights.
#include <cstddef>
#include <iostream>
#include <string>
#include <vector>

#include <ddp/ddp.hpp>
#include <ddp/muon.hpp>

struct Model {
  std::vector<float> weights = std::vector<float>(200), gradients = weights;

  void visit_parameters(auto&& visit) {
    std::size_t start = 0;
    const auto next = [&](const char* name, const ddp::Shape& shape) {
      visit(name, ddp::HostSpan{&weights[start], shape}, ddp::HostSpan{&gradients[start], shape});
      start += static_cast<std::size_t>(shape.size());
    };
    next("embedding", {8, 8});
    next("blocks.0.weight", {8, 8});
    next("blocks.1.weight", {8, 8});
    next("bias", {8});
  }

  /// The loss is lowest when each weight is 1. A bad batch multiplies it by `scale`.
  ddp::Loss backward(float scale) {
    for (std::size_t i = 0; i < weights.size(); ++i) gradients[i] += scale * (weights[i] - 1);
    return {.sum = scale * loss(), .count = 1};
  }

  [[nodiscard]] double loss() const {
    double sum = 0;
    for (const double weight : weights) sum += (weight - 1) * (weight - 1) / 2;
    return sum;
  }
};

int main() {
  return ddp::launch(2, [](ddp::World& world) {
    Model model;
    const auto is_embedding = [](const std::string& name, const ddp::Shape& shape) {
      return name.ends_with("embedding") && shape.extents().size() == 2;
    };
    const ddp::ParameterGroups groups{
        ddp::group("blocks.*.weight", ddp::Muon{.lr = 0.1, .weight_decay = 0}),
        ddp::group(is_embedding, ddp::AdamW{.lr = 0.3, .beta1 = 0.8}),
        ddp::AdamW{.lr = 0.05, .weight_decay = 0}};  // This one takes the rest.
    ddp::Trainer trainer{model, world, groups, ddp::Zero1{}, ddp::Ema{.decay = 0.95}};
    trainer.freeze("blocks.0.*");

    int skipped = 0;
    for (int batch = 0; trainer.steps() < 400; ++batch) {
      if (trainer.steps() == 50) trainer.unfreeze("blocks.0.*");
      if (trainer.steps() == 300) trainer.optimizer().group<1>().lr = 0;
      const auto closure = [&](ddp::Backward&) { return model.backward(batch == 9 ? 1e6F : 1); };

      const ddp::StepReport report = trainer.reduce(closure);
      if (report.grad_norm < 100) {
        trainer.step();
      } else {
        const double norm = trainer.gradient_norms().at("embedding");
        if (world.rank() == 0) std::cout << "skipping a step; the embedding has " << norm << '\n';
        trainer.skip();
      }
      skipped += report.grad_norm < 100 ? 0 : 1;
    }

    const double loss = trainer.with_average([&] { return model.loss(); });
    if (world.rank() == 0) std::cout << "loss " << model.loss() << ", averaged " << loss << '\n';
    return skipped == 1 && loss < 0.05 ? 0 : 1;
  });
}
