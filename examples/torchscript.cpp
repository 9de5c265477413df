// Fine-tunes a TorchScript model under a new head, on two ranks, and prints each step's loss. It
// uses libtorch's own data set, optimizer and scheduler.
#include <torch/script.h>
#include <torch/torch.h>

#include <CLI/CLI.hpp>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <iostream>
#include <optional>
#include <string>
#include <vector>

#include <ddp/ddp.hpp>
#include <ddp/torch.hpp>

namespace nn = torch::nn;

class Images : public torch::data::Dataset<Images> {
 public:
  explicit Images(const torch::jit::Module& file)
      : pixels_{file.attr("pixels").toTensor()}, labels_{file.attr("labels").toTensor()} {}

  torch::data::Example<> get(std::size_t index) override {
    return {pixels_[static_cast<std::int64_t>(index)], labels_[static_cast<std::int64_t>(index)]};
  }
  [[nodiscard]] std::optional<std::size_t> size() const override { return labels_.size(0); }

  [[nodiscard]] std::int64_t classes() const { return labels_.max().item<std::int64_t>() + 1; }

 private:
  torch::Tensor pixels_, labels_;
};

struct Classifier {
  ddp::TorchModel backbone, head;

  void visit_parameters(auto&& visit) {
    visit("backbone", backbone);
    visit("head", head);
  }
};

struct Flags {
  std::string backbone, images, checkpoint;
  std::int64_t steps = 10;
};

void train(const Flags& flags, ddp::World& world) {
  torch::set_num_threads(1);
  Images images{torch::jit::load(flags.images)};
  torch::jit::Module backbone = torch::jit::load(flags.backbone);
  backbone.eval();  // Its BatchNorm layers keep their pretrained statistics.
  const std::int64_t width = backbone.forward({images.get(0).data.unsqueeze(0)}).toTensor().size(1);
  nn::Linear linear{width, images.classes()};
  nn::init::zeros_(linear->weight);
  nn::init::zeros_(linear->bias);
  nn::Sequential head{ddp::SyncBatchNorm{world, width}, linear};
  Classifier model{ddp::TorchModel{backbone}, ddp::TorchModel{head}};

  std::vector<torch::Tensor> parameters = head->parameters();
  for (const torch::Tensor& tensor : backbone.parameters()) parameters.push_back(tensor);
  torch::optim::SGD optimizer{parameters, torch::optim::SGDOptions{0.01}.momentum(0.9)};
  torch::optim::StepLR scheduler{optimizer, /*step_size=*/5, /*gamma=*/0.5};
  ddp::Trainer trainer{model, world, ddp::TorchOptimizer{optimizer}, ddp::ClipNorm{1.0}};

  ddp::Sampler sampler{world,
                       {.samples = images.size().value_or(0),
                        .global_batch = 8,
                        .shuffle = false,
                        .drop_last = true}};
  auto batches = images.map(torch::data::transforms::Stack<>{});
  ddp::Loader loader{sampler, [&](const std::vector<std::int64_t>& ids) {
                       return batches.get_batch(std::vector<std::size_t>(ids.begin(), ids.end()));
                     }};

  while (trainer.steps() < flags.steps) {
    const torch::data::Example<> batch = loader.next();
    const ddp::StepReport report = trainer.step([&](ddp::Backward& /*pass*/) {
      const torch::Tensor scores = head->forward(backbone.forward({batch.data}).toTensor());
      const torch::Tensor loss =
          torch::cross_entropy_loss(scores, batch.target, {}, at::Reduction::Sum);
      loss.backward();
      return ddp::Loss{.sum = loss.item<double>(), .count = batch.target.size(0)};
    });
    scheduler.step();
    if (world.rank() == 0) std::cout << report.loss << '\n';
  }
  if (!flags.checkpoint.empty()) trainer.save(flags.checkpoint, loader, scheduler);
}

int main(int argc, char** argv) try {
  Flags flags;
  CLI::App app{"Fine-tunes a TorchScript model under a new head, and prints the losses."};
  app.add_option("backbone", flags.backbone, "a saved module that turns images into features")
      ->required()
      ->check(CLI::ExistingFile);
  app.add_option("images", flags.images, "a saved module with the tensors 'pixels' and 'labels'")
      ->required()
      ->check(CLI::ExistingFile);
  app.add_option("--steps", flags.steps, "updates to make")->check(CLI::NonNegativeNumber);
  app.add_option("--checkpoint", flags.checkpoint, "where to save the result");
  CLI11_PARSE(app, argc, argv);
  return ddp::launch(2, [&](ddp::World& world) { train(flags, world); });
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
