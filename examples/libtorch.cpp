// Trains an ordinary libtorch module on two ranks. It learns whether an image has a bright row or a
// bright column.
#include <torch/torch.h>

#include <cstdint>
#include <iostream>
#include <string>

#include <ddp/ddp.hpp>
#include <ddp/torch.hpp>

struct Images {
  explicit Images(std::int64_t count)
      : pixels{torch::randn({count, 1, 8, 8})}, labels{torch::randint(2, {count})} {
    pixels.select(2, 3) += labels.view({count, 1, 1}) * 2;
    pixels.select(3, 4) += (1 - labels.view({count, 1, 1})) * 2;
  }

  torch::Tensor pixels;
  torch::Tensor labels;
};

int main() {
  return ddp::launch(2, [](ddp::World& world) {
    torch::set_num_threads(1);  // The cores, divided by the ranks on a machine.
    torch::manual_seed(0);
    const Images images{512};

    torch::nn::Sequential net{torch::nn::Conv2d{1, 8, 3}, torch::nn::BatchNorm2d{8},
                              torch::nn::ReLU{}, torch::nn::Flatten{}, torch::nn::Linear{288, 2}};
    const auto decay_only_weights = [](const std::string& /*name*/, const torch::Tensor& tensor) {
      return ddp::ParameterOptions{.weight_decay = tensor.dim() > 1};
    };
    ddp::TorchModel model{net, {.parameter_options = decay_only_weights}};
    ddp::Trainer trainer{model, world, ddp::AdamW{.lr = 0.01}, ddp::ClipNorm{1.0}};
    ddp::Sampler sampler{world, {.samples = 512, .global_batch = 32}};
    while (trainer.steps() < 100) {
      const torch::Tensor ids = torch::tensor(sampler.next());
      trainer.step([&](ddp::Backward& pass) {
        const torch::Tensor scores = net->forward(images.pixels.index({ids}));
        const torch::Tensor loss =
            torch::cross_entropy_loss(scores, images.labels.index({ids}), {}, at::Reduction::Sum);
        (loss * pass.loss_scale()).backward();
        return ddp::Loss{.sum = loss.item<double>(), .count = ids.size(0)};
      });
    }

    net->eval();
    const Images unseen{200};
    const auto right = (net->forward(unseen.pixels).argmax(1) == unseen.labels).sum().item<int>();
    if (world.rank() == 0) std::cout << right << " of 200 right\n";
    return right > 190 ? 0 : 1;
  });
}
