// This is ddp's side of bench/links. It runs one rank of an MLP of 8 x 1024^2.
// `across_hosts WORK...` prints the seconds that each WORK takes on the slower rank.
#include <cstddef>
#include <functional>
#include <iostream>
#include <map>
#include <span>
#include <string>
#include <vector>

#include <ddp/ddp.hpp>

#include "bench/mlp.hpp"
#include "bench/timing.hpp"

namespace {

constexpr bench::MlpShape shape{.depth = 8, .width = 1024, .batch = 1024};

void measure(ddp::World& world, std::span<char*> names) {
  bench::Mlp model{shape};
  ddp::Backward unheard;
  ddp::Trainer trainer{model, world, ddp::AdamW{.lr = 1e-6}, ddp::SizedBuckets{.bytes = 4 << 20}};
  const ddp::Memory gradients =
      trainer.communicator().allocate(shape.depth * shape.width * shape.width * sizeof(float));
  const auto step = [&](bool announces) {
    trainer.step([&](ddp::Backward& pass) {
      model.forward(pass);
      return model.backward(pass, announces);
    });
  };
  const std::map<std::string, std::function<void()>> works{
      {"backward", [&] { model.backward(unheard); }},
      {"all_reduce", [&] { trainer.communicator().all_reduce(gradients.as<float>()); }},
      {"step", [&] { step(true); }},
      {"step_without_overlap", [&] { step(false); }}};
  model.forward(unheard);
  // The workloads are interleaved, since the machine's speed drifts.
  std::vector<std::vector<double>> results(names.size());
  for (int trial = 0; trial < 10; ++trial) {
    for (std::size_t i = 0; i < names.size(); ++i) {
      world.barrier();
      const double seconds = world.max(bench::seconds_of(works.at(names[i])));
      if (trial > 0) results[i].push_back(seconds);
    }
  }
  for (const std::vector<double>& times : results) {
    if (world.rank() == 0) std::cout << bench::median_of(times) << '\n';
  }
}

}  // namespace

int main(int argc, char** argv) {
  return ddp::launch(1, [&](ddp::World& world) { measure(world, {argv + 1, argv + argc}); });
}
