// Plans a large job. It then fits a line to noisy points, with a batch that grows with the gradient
// noise scale, and writes the run's metrics and its timeline.
#include <unistd.h>

#include <cmath>
#include <cstdint>
#include <filesystem>
#include <iostream>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include <ddp/ddp.hpp>
#include <ddp/scaling.hpp>

namespace {

namespace scaling = ddp::scaling;

bool plan() {
  const scaling::Job job{.parameters = 7.5e9, .stage = scaling::Stage::zero1, .tokens = 4096};
  const double bytes = scaling::state_bytes(job, 64);
  const scaling::Prediction time = scaling::predict(job, scaling::dgx_h100, 64);
  std::cout << bytes / 1e9 << " GB a rank, " << time.step().count() << " s a step\n";
  return bytes < scaling::h100.memory && time.efficiency() > 0.5;
}

bool choose_a_mesh() {
  const scaling::Job model{.parameters = 70e9, .tokens = 4096, .layers = 80, .width = 8192};
  const scaling::Proposal best = scaling::propose(model, scaling::dgx_h100, 512, 4e6);
  const ddp::MeshOptions mesh = best.mesh();
  std::cout << best.data << " x " << mesh.tensor << " x " << mesh.pipeline << " ranks\n";
  return best.memory <= scaling::h100.memory;
}

struct Line {
  ddp::Parameter<float> slope{{1}};
  void visit_parameters(auto&& visit) { visit("slope", slope); }

  /// The points lie around y = 3 x.
  ddp::Loss backward(const std::vector<std::int64_t>& ids) {
    ddp::Loss loss{.count = ids.size()};
    for (const std::int64_t id : ids) {
      std::mt19937_64 random{ddp::derive_seed(id)};
      std::normal_distribution<float> normal;
      const float x = normal(random);
      const float error = slope.value()[0] * x - (3 * x + 4 * normal(random));
      slope.grad()[0] += error * x;
      loss.sum += error * error / 2;
    }
    return loss;
  }
};

bool train(ddp::World& world, const std::string& run) {
  Line model;
  ddp::Trainer trainer{model,
                       world,
                       ddp::Sgd{.lr = 0.01},
                       ddp::NoiseScale{},
                       ddp::Progress{{.total_steps = 600}},
                       ddp::JsonLines{world, run + "/metrics.jsonl"},
                       ddp::TensorBoard{world, run, {.every_steps = 10}},
                       ddp::Trace{world, run + "/trace.json", {.skip = 100, .steps = 5}}};
  ddp::Sampler sampler{world, {.samples = 10'000, .global_batch = 8}};
  auto& noise = trainer.observer<ddp::NoiseScale>();
  ddp::BatchController controller{sampler, trainer.optimizer(), noise, {.max_batch = 64}};
  while (trainer.steps() < 600) {
    const std::vector<std::int64_t> ids = sampler.next();
    controller.after_step(trainer.step([&](ddp::Backward&) { return model.backward(ids); }));
    if (const std::optional<ddp::NoiseReport> report = noise.report())
      trainer.observer<ddp::JsonLines>().log(trainer.steps(), "critical", report->critical_batch);
  }
  return sampler.global_batch() > 8 && std::abs(model.slope.value()[0] - 3) < 0.3F;
}

}  // namespace

int main() {
  const std::filesystem::path run =
      std::filesystem::temp_directory_path() / ("ddp-scaling-" + std::to_string(::getpid()));
  const int status = ddp::launch(2, [&](ddp::World& world) { return train(world, run) ? 0 : 1; });
  const bool has_written = std::filesystem::exists(run / "trace.json");
  std::filesystem::remove_all(run);
  return status == 0 && has_written && plan() && choose_a_mesh() ? 0 : 1;
}
