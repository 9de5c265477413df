#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "ddp/ddp.hpp"

#include "tests/support/tensors.hpp"

namespace test {

/// A small job whose every value shows how many steps it has made: each takes 1 off.
struct SmallRun {
  explicit SmallRun(ddp::World& world, const std::vector<std::size_t>& sizes = {3, 2})
      : model{sizes},
        trainer{model, world, ddp::Sgd{.lr = 1}},
        sampler{world, {.samples = 100, .global_batch = 1, .shuffle = false}} {}

  void step() {
    static_cast<void>(sampler.next());
    trainer.step(model.adding(std::vector<float>(model.values().size(), 1)));
  }

  void run_to(std::int64_t steps) {
    while (trainer.steps() < steps) step();
  }

  /// Whether the values, the step count and the sampler all stand at `steps`.
  bool is_whole_at(std::int64_t steps) {
    const std::vector<std::int64_t> next = ddp::Sampler{sampler}.next();
    return trainer.steps() == steps &&
           model.values() ==
               std::vector<float>(model.values().size(), -static_cast<float>(steps)) &&
           (next.empty() || next.front() == steps % 100);
  }

  Tensors<float> model;
  ddp::Trainer<Tensors<float>, ddp::Sgd> trainer;
  ddp::Sampler sampler;
};

}  // namespace test
