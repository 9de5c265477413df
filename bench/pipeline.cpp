// `pipeline` prints the share of a step for which each schedule leaves a rank idle, beside the
// published figure. The stages only sleep, so the four ranks do not need four cores.
#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>
#include <iomanip>
#include <iostream>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <thread>

#include <ddp/ddp.hpp>

#include "bench/timing.hpp"
#include "examples/policies/gpipe.hpp"

namespace {

constexpr int ranks = 4;
constexpr int micro_batches = 16;
/// A micro-batch needs this time in all stages together, for each of its forward pass, its backward
/// pass and its weights' work.
constexpr std::chrono::milliseconds whole_pass{80};

struct SleepingModel {
  explicit SleepingModel(const ddp::Mesh& mesh) : pause{whole_pass / mesh.stages()} {
    for (int stage = 0; stage < mesh.stages(); ++stage) {
      if (mesh.holds(stage)) weights.emplace(stage, ddp::Parameter<float>{{1}});
    }
  }

  void visit_parameters(auto&& visit) {
    for (auto& [stage, weight] : weights) visit("w" + std::to_string(stage), weight);
  }

  void sleep() {
    seconds_asleep += bench::seconds_of([&] { std::this_thread::sleep_for(pause); });
  }

  auto forward(ddp::Forward& pass) {
    if (!pass.is_first()) pass.receive(message);
    sleep();
    if (pass.is_last()) {
      pass.report({.count = 1});
    } else {
      pass.send(message);
    }
    // The count includes the model's own pointer, which makes up for this pass's copy below.
    most_held = std::max<std::int64_t>(most_held, activations.use_count());

    return [this, saved = activations](ddp::Backward& back) {
      if (!back.is_last()) back.receive(message);
      sleep();
      back.later([this, &saved, stage = back.stage()] {
        sleep();
        weights.at(stage).grad()[0] += *saved;
      });
      if (!back.is_first()) back.send(message);
    };
  }

  std::chrono::milliseconds pause;
  std::map<int, ddp::Parameter<float>> weights;
  std::array<float, 1024> message{};
  /// Each backward function owns a copy, which stands for the activations of its pass.
  std::shared_ptr<float> activations = std::make_shared<float>(1.0F);
  double seconds_asleep = 0;
  std::int64_t most_held = 0;
};

/// The published idle share is (p - 1) / (k m + p - 1), for p ranks and m micro-batches. The factor
/// k is the number of a rank's stages, and three times that for a zero-bubble schedule.
template <class Schedule>
void print_row(ddp::World& world, std::string_view name, int stages, int k) {
  const ddp::Mesh mesh{world, {.pipeline = ranks, .stages = stages}};
  SleepingModel model{mesh};
  ddp::Trainer trainer{model, mesh, Schedule{}};
  const auto idle_share = [&] {
    model.seconds_asleep = 0;
    world.barrier();
    const double seconds = bench::seconds_of([&] {
      trainer.step(micro_batches, [&](ddp::Forward& pass) { return model.forward(pass); });
    });
    return world.sum(1 - model.seconds_asleep / seconds) / ranks;
  };
  const double measured = bench::median_of_trials(idle_share, 7);
  const double published = (ranks - 1.0) / (k * micro_batches + ranks - 1);
  const std::int64_t most_held = world.max(model.most_held);
  if (world.rank() != 0) return;
  std::cout << std::fixed << std::setprecision(1) << "| " << name << " | " << stages << " | "
            << 100 * measured << "% | " << 100 * published << "% | " << most_held << " |\n";
}

}  // namespace

int main() {
  return ddp::launch(ranks, [](ddp::World& world) {
    if (world.rank() == 0) {
      std::cout << "| Schedule | Stages | Idle share | Published | Most passes held |\n"
                   "| --- | --- | --- | --- | --- |\n";
    }
    print_row<GPipe>(world, "GPipe", ranks, 1);
    print_row<ddp::OneForwardOneBackward>(world, "1F1B", ranks, 1);
    print_row<ddp::OneForwardOneBackward>(world, "1F1B, interleaved", 2 * ranks, 2);
    print_row<ddp::ZeroBubble>(world, "Zero bubble", ranks, 3);
    print_row<ddp::ZeroBubble>(world, "Zero bubble, interleaved", 2 * ranks, 6);
  });
}
