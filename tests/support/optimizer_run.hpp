/// The runs of tests/reference/optimizers.py, with each gradient on two ranks.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <map>
#include <string>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/policy/clipping/clip_norm.hpp"
#include "ddp/policy/precision.hpp"
#include "ddp/policy/sharding.hpp"
#include "ddp/trainer.hpp"

#include "tests/support/checks.hpp"
#include "tests/support/noise.hpp"
#include "tests/support/platform.hpp"
#include "tests/support/ranks.hpp"
#include "tests/support/reference.hpp"
#include "tests/support/tensors.hpp"

namespace test {

template <class Optimizer, class Precision = ddp::Fp32, class Stage = ddp::Replicated>
class OptimizerRun {
  using T = typename Precision::Value;

 public:
  /// `name` is that of the reference's rows, such as "adamw.clipped".
  OptimizerRun(ddp::World& world, const std::string& name, const Optimizer& optimizer)
      : name_{name},
        trainer_{model_, world, optimizer,
                 ddp::ClipNorm{
                     name.ends_with(".unclipped") ? std::numeric_limits<double>::infinity() : 3}} {
    for (std::size_t i = 0; i < 3; ++i) write(model_.value(i), noise_for(0, i));
    trainer_.values_changed();
  }

  auto& trainer() { return trainer_; }

  void follow_until(std::int64_t steps) {
    const std::vector<double> norms = reference("optimizers.txt", name_ + ".norms");
    while (trainer_.steps() < steps) {
      const double expected = norms.at(static_cast<std::size_t>(trainer_.steps()));
      const ddp::StepReport report = trainer_.step([&](ddp::Backward& pass) { return run(pass); });
      CHECK_MESSAGE(distance({report.grad_norm}, {expected}) < 1e-14, name_);
    }
  }

  void finish() {
    follow_until(8);
    CHECK_MESSAGE(distance(model_.values(), reference("optimizers.txt", name_ + ".values")) <
                      8 * std::numeric_limits<T>::epsilon(),
                  name_);
  }

 private:
  static Tensors<T> make_model() {
    Tensors<T> model{{19, 3, 5}, Stage::shards_gradients};
    model.options(1).weight_decay = false;
    model.options(2).lr_scale = 0.25;
    return model;
  }

  std::vector<T> noise_for(std::int64_t stream, std::size_t i) {
    return noise<T>(stream + static_cast<std::int64_t>(i), model_.value(i).size());
  }

  ddp::Loss run(ddp::Backward& pass) {
    std::map<std::int64_t, std::vector<std::size_t>> unused_by_step;
    if (name_.ends_with(".unused"))
      unused_by_step = {{0, {1}}, {1, {1, 2}}, {3, {0}}, {5, {1}}, {6, {0, 1, 2}}};
    const std::vector<std::size_t>& unused = unused_by_step[trainer_.steps()];
    for (std::size_t i = 0; i < 3; ++i) {
      if (std::ranges::count(unused, i) > 0) {
        pass.unused(model_.grad(i));
      } else {
        add(model_.grad(i), noise_for(10 * (trainer_.steps() + 1), i));
      }
    }
    return {.count = 1};
  }

  std::string name_;
  Tensors<T> model_ = make_model();
  ddp::Trainer<Tensors<T>, Communicator, Optimizer, Precision, ddp::ClipNorm, Stage> trainer_;
};

template <class Precision = ddp::Fp32, class Stage = ddp::Replicated, class Optimizer>
void check_optimizer_run(const std::string& name, const Optimizer& optimizer) {
  on_threads(2, [&](ddp::World& world) {
    OptimizerRun<Optimizer, Precision, Stage>{world, name, optimizer}.finish();
  });
}

}  // namespace test
