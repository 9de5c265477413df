// Two groups of ranks train side by side, with observers attached. One rank is slow to load its
// data.
#include <chrono>
#include <iostream>
#include <thread>

#include <ddp/ddp.hpp>

namespace {

struct LossPrinter {
  using Role = ddp::role::Observer;

  static void after_step(const ddp::FinishedStep& step) {
    if (step.world.rank() == 0 && step.steps % 10 == 0) std::cout << step.report.loss << '\n';
  }
};

struct Model {
  ddp::Parameter<float> w{{1}};
  void visit_parameters(auto&& visit) { visit("w", w); }
};

/// Returns the rank that was found to be slow, or -1.
int train(ddp::World& world, std::chrono::milliseconds loading) {
  Model model;
  ddp::Trainer trainer{model, world, ddp::Stragglers{}, ddp::ReplicaCheck{.every_steps = 10},
                       LossPrinter{}};
  while (trainer.steps() < 25) {
    std::this_thread::sleep_for(loading);
    trainer.step([&](ddp::Backward&) {
      const float error = model.w.value()[0] - 1;
      model.w.grad()[0] += error;
      return ddp::Loss{.sum = error * error / 2, .count = 1};
    });
  }
  const ddp::StragglerReport& report = trainer.observer<ddp::Stragglers>().report();
  return report.straggler ? report.straggler->rank : -1;
}

}  // namespace

int main() {
  return ddp::launch(4, [](ddp::World& world) {
    ddp::World group = world.split(world.rank() % 2);  // The even ranks, or the odd ones.
    const int slow = train(group, std::chrono::milliseconds{world.rank() == 3 ? 50 : 0});
    return world.rank() % 2 == 0 || slow == 1 ? 0 : 1;
  });
}
