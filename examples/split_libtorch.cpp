// Teaches a small language model in libtorch to count. Two ranks split its layers.
#include <torch/utils.h>

#include <ddp/ddp.hpp>
#include <ddp/torch.hpp>

namespace {

constexpr int words = 11;
constexpr int width = 16;

struct Net : torch::nn::Module {
  explicit Net(const ddp::Mesh& mesh)
      : parallel{mesh},
        vocabulary{mesh, words},
        hidden{mesh, 4 * width},
        embedding{register_module("embedding", ddp::SplitEmbedding{parallel, vocabulary, width})},
        up{register_module("up", ddp::ColumnLinear{parallel, width, hidden})},
        down{register_module("down", ddp::RowLinear{parallel, hidden, width})} {}

  torch::Tensor loss(const torch::Tensor& inputs, const torch::Tensor& targets) {
    const torch::Tensor x = embedding(inputs);
    const torch::Tensor h = torch::gelu(up(x));
    const torch::Tensor dropped =
        parallel.with_own_random(h.device(), [&] { return torch::dropout(h, 0.1, is_training()); });
    return parallel.cross_entropy(embedding->logits(x + down(dropped)), targets, vocabulary);
  }

  ddp::TensorParallel parallel;
  ddp::Split vocabulary, hidden;
  ddp::SplitEmbedding embedding;
  ddp::ColumnLinear up;
  ddp::RowLinear down;
};

int train(ddp::World& world) {
  torch::set_num_threads(1);
  torch::manual_seed(0);
  const ddp::Mesh mesh{world, {.tensor = 2}};
  Net net{mesh};
  ddp::TorchModel model{net};
  ddp::Trainer trainer{model, mesh, ddp::AdamW{.lr = 0.01}};

  const torch::Tensor inputs = torch::arange(words);
  const auto closure = [&](ddp::Backward& /*pass*/) {
    const torch::Tensor loss = net.loss(inputs, (inputs + 1) % words);
    loss.backward();
    return ddp::Loss{.sum = loss.item<double>(), .count = words};
  };
  while (trainer.steps() < 100) trainer.step(closure);
  return trainer.step(closure).loss < 0.1 ? 0 : 1;
}

}  // namespace

int main() { return ddp::launch({.ranks = 2}, train); }
