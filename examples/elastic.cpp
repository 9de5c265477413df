// Runs a job that loses a rank in the middle of a step. Its result is bitwise identical to that of
// a job with only one rank.
#include <csignal>
#include <cstdint>
#include <iostream>
#include <random>
#include <stdexcept>

#include <ddp/ddp.hpp>

namespace {

/// Learns the mean of noisy samples.
struct Mean {
  ddp::Parameter<float> w{{1}};
  void visit_parameters(auto&& visit) { visit("w", w); }

  ddp::Loss backward(const ddp::MicroBatch& batch) {
    std::mt19937_64 random{static_cast<std::uint64_t>(batch.index)};
    ddp::Loss loss{.count = batch.ids.size()};
    for (const std::int64_t id : batch.ids) {
      const float error = w.value()[0] - std::normal_distribution{static_cast<float>(id)}(random);
      w.grad()[0] += error;
      loss.sum += error * error / 2;
    }
    return loss;
  }
};

void start_at_one(Mean& model, auto& trainer) {
  model.w.value()[0] = 1;
  trainer.values_changed();
}

float train(ddp::World& world) {
  Mean model;
  ddp::Trainer trainer{model, world, ddp::AdamW{.lr = 0.5}, ddp::Reproducible{}};
  ddp::Sampler sampler{world, {.samples = 50, .global_batch = 12, .micro_batch = 2}};
  const ddp::LiveState live{trainer, sampler};
  if (!live.was_restored()) start_at_one(model, trainer);
  while (trainer.steps() < 100) {
    for (const ddp::MicroBatch& batch : sampler.next_micro_batches()) {
      trainer.accumulate([&](ddp::Backward&) { return model.backward(batch); });
    }
    if (world.rank() == 2 && trainer.steps() == 40) static_cast<void>(std::raise(SIGKILL));
    trainer.step();
  }
  if (world.generation() > 0 && !live.was_restored()) throw std::logic_error{"steps were lost"};
  return model.w.value()[0];
}

}  // namespace

int main() {
  float alone = 0;
  ddp::launch_threads(1, [&](ddp::World& world) { alone = train(world); });

  return ddp::launch({.ranks = 3, .min_ranks = 2}, [&](ddp::World& world) {
    const float mean = train(world);
    if (world.rank() == 0) std::cout << mean << " on " << world.size() << " ranks\n";
    return mean == alone && world.size() == 2 ? 0 : 1;
  });
}
