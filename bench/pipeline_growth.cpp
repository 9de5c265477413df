// For bench/compare: `pipeline_growth STAGES MICRO_BATCHES` prints the seconds of building a
// trainer on a pipeline of two ranks, of its first step, of a later step, and then a rank's bytes.
// The stages compute nothing, so all that time is ddp's.
#include <array>
#include <iostream>
#include <map>
#include <optional>
#include <string>

#include <ddp/ddp.hpp>

#include "bench/cores.hpp"
#include "bench/resident.hpp"
#include "bench/timing.hpp"

namespace {

constexpr int parameters = 1'000'000;

struct Stages {
  explicit Stages(const ddp::Mesh& mesh) {
    for (int stage = 0; stage < mesh.stages(); ++stage) {
      if (mesh.holds(stage))
        weights.emplace(stage, ddp::Parameter<float>{{parameters / mesh.stages()}});
    }
  }

  void visit_parameters(auto&& visit) {
    for (auto& [stage, weight] : weights) visit("w" + std::to_string(stage), weight);
  }

  auto forward(ddp::Forward& pass) {
    if (!pass.is_first()) pass.receive(message);
    pass.is_last() ? pass.report({.count = 1}) : pass.send(message);
    return [this](ddp::Backward& back) {
      if (!back.is_last()) back.receive(message);
      weights.at(back.stage()).grad()[0] += 1;
      if (!back.is_first()) back.send(message);
    };
  }

  std::map<int, ddp::Parameter<float>> weights;
  std::array<float, 1024> message{};
};

void measure(ddp::World& world, int stages, int micro_batches) {
  const double idle = bench::bytes_per_rank(world);
  const ddp::Mesh mesh{world, {.pipeline = 2, .stages = stages}};
  Stages model{mesh};
  std::optional<ddp::Trainer<Stages, ddp::ZeroBubble>> trainer;
  const auto step = [&] {
    return world.max(bench::seconds_of([&] {
      trainer->step(micro_batches, [&](ddp::Forward& pass) { return model.forward(pass); });
    }));
  };
  const double building = world.max(bench::seconds_of([&] { trainer.emplace(model, mesh); }));
  const double first = step();
  const double later = bench::median_of_trials(step, 11);
  const double bytes = bench::bytes_per_rank(world) - idle;
  if (world.rank() == 0)
    std::cout << building << ' ' << first << ' ' << later << ' ' << bytes << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: pipeline_growth STAGES MICRO_BATCHES; bench/compare runs it\n";
    return 2;
  }
  return ddp::launch(2, [&](ddp::World& world) {
    bench::take_a_core(world.rank());
    measure(world, std::stoi(argv[1]), std::stoi(argv[2]));
  });
}
