// This is ddp's side of bench/links. It runs one rank of the MLP of bench/libtorch_mlp.cpp.
// `libtorch_across_hosts ROWS WORK...` prints the seconds that each WORK takes on the slower rank.
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>
#include <torch/utils.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <iostream>
#include <map>
#include <span>
#include <string>
#include <vector>

#include <ddp/ddp.hpp>
#include <ddp/torch.hpp>

#include "bench/timing.hpp"

namespace {

constexpr int depth = 8;
constexpr std::int64_t width = 1024;

/// The trials follow each other without a pause, so whatever one leaves running delays the next.
double seconds_in_a_row(ddp::World& world, const auto& work) {
  for (int i = 0; i < 3; ++i) work();
  std::vector<double> times(9);
  for (double& time : times) time = bench::seconds_of(work);
  return world.max(bench::median_of(times));
}

struct Mlp {
  explicit Mlp(std::int64_t rows)
      : inputs{torch::randn({rows, width})}, targets{torch::randn({rows, width})} {
    for (int i = 0; i < depth; ++i) {
      net->push_back(torch::nn::Linear{width, width});
      net->push_back(torch::nn::ReLU{});
    }
  }

  ddp::Loss run_passes() {
    const torch::Tensor loss = (net->forward(inputs) - targets).square().sum();
    loss.backward();
    return {.sum = loss.item<double>(), .count = static_cast<double>(inputs.size(0))};
  }

  torch::nn::Sequential net;
  torch::Tensor inputs;
  torch::Tensor targets;
};

double time_passes(ddp::World& world, std::int64_t rows) {
  Mlp mlp{rows};
  return seconds_in_a_row(world, [&] {
    mlp.net->zero_grad();
    mlp.run_passes();
  });
}

double time_all_reduce(ddp::World& world) {
  ddp::Host host{world};
  const ddp::Memory gradients = host.allocate(depth * width * width * std::int64_t{sizeof(float)});
  return seconds_in_a_row(world, [&] { host.all_reduce(gradients.as<float>()); });
}

template <class... Policies>
double time_step(ddp::World& world, std::int64_t rows, Policies... policies) {
  Mlp mlp{rows};
  ddp::TorchModel model{mlp.net};
  ddp::Trainer trainer{model, world, ddp::AdamW{.lr = 1e-6}, policies...};
  const auto step = [&] {
    const ddp::StepReport report =
        trainer.step([&](ddp::Backward& /*pass*/) { return mlp.run_passes(); });
    if (!report.updated || report.grad_norm == 0) throw ddp::Error{"no update"};
  };
  if constexpr ((ddp::LearningBucketPolicy<Policies> || ...)) {
    while (trainer.steps() < ddp::TunedBuckets{}.learning_steps()) step();
  }
  return seconds_in_a_row(world, step);
}

void measure(ddp::World& world, std::int64_t rows, std::span<char*> names) {
  torch::set_num_threads(1);
  const std::map<std::string, std::function<double()>> works{
      {"passes", [&] { return time_passes(world, rows); }},
      {"all_reduce", [&] { return time_all_reduce(world); }},
      {"default", [&] { return time_step(world, rows); }},
      {"tuned", [&] { return time_step(world, rows, ddp::TunedBuckets{}); }},
      {"zero1", [&] { return time_step(world, rows, ddp::Zero1{}); }},
      {"overlap_gather",
       [&] { return time_step(world, rows, ddp::Zero1{.overlap_gather = true}); }}};
  for (const char* name : names) {
    const double seconds = works.at(name)();
    if (world.rank() == 0) std::cout << seconds << '\n';
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 3) {
    std::cerr << "usage: " << argv[0] << " ROWS WORK...; bench/links runs it\n";
    return 2;
  }
  return ddp::launch(
      1, [&](ddp::World& world) { measure(world, std::stoll(argv[1]), {argv + 2, argv + argc}); });
}
