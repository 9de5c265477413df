/// The network of tests/reference/libtorch.py.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tests/support/reference.hpp"
#include "tests/torch/support.hpp"

namespace test {

inline void fill_with_noise(const torch::nn::Module& module) {
  for (std::int64_t stream = 0; const torch::Tensor& tensor : module.parameters())
    tensor.detach().copy_(noise_tensor(stream++, tensor.sizes()));
}

/// Returns this rank's samples of five. The ranks have unequal parts, and a third rank has none.
inline torch::Tensor own_samples(const ddp::World& world) {
  const std::vector<std::int64_t> starts{0, 2, 5, 5};
  const auto rank = static_cast<std::size_t>(world.rank());
  return world.size() == 1 ? torch::arange(5) : torch::arange(starts.at(rank), starts.at(rank + 1));
}

/// Collects what a row of libtorch.txt holds.
struct Record {
  void add(const ddp::StepReport& report) {
    numbers.insert(numbers.end(), {report.loss, report.grad_norm});
  }

  /// Returns the distance from Python's run, given the final tensors.
  [[nodiscard]] double distance_from(const std::string& run,
                                     const std::vector<double>& tensors) const {
    std::vector<double> all = numbers;
    all.insert(all.end(), tensors.begin(), tensors.end());
    return distance(all, reference("libtorch.txt", run));
  }

  std::vector<double> numbers;
};

struct TiedNet : torch::nn::Module {
  TiedNet() {
    fill_with_noise(*this);
    // This is how libtorch's users tie two layers.
    head = register_module("head", torch::nn::Linear{torch::nn::LinearOptions{4, 7}.bias(false)});
    head->weight.set_data(embedding->weight);
  }

  /// Returns the summed loss of some of a step's five samples.
  torch::Tensor loss(std::int64_t step, const torch::Tensor& samples) {
    const auto run = [&](auto& block, const torch::Tensor& x) {
      return recomputes ? ddp::recompute(block, x) : ddp::run_block(block, x);
    };
    const torch::Tensor tokens = (samples * 2 + step) % 7;
    torch::Tensor x = run(embedding, tokens);
    for (const torch::nn::Linear& block : {first, second, first}) x = x + run(block, x).tanh();
    return torch::cross_entropy_loss(run(head, x), (tokens + 3) % 7, {}, at::Reduction::Sum);
  }

  ddp::StepReport step(auto& trainer, const ddp::World& world) {
    return trainer.step([&](ddp::Backward& /*pass*/) {
      ddp::Loss total{.count = own_samples(world).size(0)};
      for (const torch::Tensor& samples : own_samples(world).split(samples_in_a_backward)) {
        const torch::Tensor part = loss(trainer.steps(), samples);
        part.backward();
        total.sum += part.item<double>();
      }
      return total;
    });
  }

  [[nodiscard]] std::vector<double> values() const {
    return elements_of(
        {embedding->weight, first->weight, first->bias, second->weight, second->bias});
  }

  torch::nn::Embedding embedding = register_module("embedding", torch::nn::Embedding{7, 4});
  torch::nn::Linear first = register_module("first", torch::nn::Linear{4, 4});
  torch::nn::Linear second = register_module("second", torch::nn::Linear{4, 4});
  torch::nn::Linear head = nullptr;
  bool recomputes = false;
  std::int64_t samples_in_a_backward = 5;
};

}  // namespace test
