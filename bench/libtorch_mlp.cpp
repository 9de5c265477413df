// Times a step of a libtorch MLP on two ranks for bench/compare.
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>
#include <torch/utils.h>

#include <iostream>

#include <ddp/ddp.hpp>
#include <ddp/torch.hpp>

#include "bench/cores.hpp"
#include "bench/timing.hpp"

int main() {
  return ddp::launch(2, [](ddp::World& world) {
    bench::take_a_core(world.rank());
    torch::set_num_threads(1);
    torch::nn::Sequential net;
    for (int i = 0; i < 8; ++i) {
      net->push_back(torch::nn::Linear{1024, 1024});
      net->push_back(torch::nn::ReLU{});
    }
    const torch::Tensor inputs = torch::randn({32, 1024});
    const torch::Tensor targets = torch::randn({32, 1024});
    ddp::TorchModel model{net};
    ddp::Trainer trainer{model, world, ddp::AdamW{.lr = 1e-6}};
    const auto step = [&] {
      const ddp::StepReport report = trainer.step([&](ddp::Backward& /*pass*/) {
        const torch::Tensor loss = (net->forward(inputs) - targets).square().sum();
        loss.backward();
        return ddp::Loss{.sum = loss.item<double>(), .count = 32};
      });
      if (!report.updated || report.grad_norm == 0) throw ddp::Error{"no update"};
    };
    const double seconds = bench::median_of_trials([&] {
      world.barrier();
      return world.max(bench::seconds_of(step));
    });
    if (world.rank() == 0) std::cout << seconds << '\n';
  });
}
