#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <vector>

#include "ddp/ddp.hpp"

#include "tests/support/checks.hpp"
#include "tests/support/noise.hpp"
#include "tests/support/ranks.hpp"
#include "tests/support/tensors.hpp"

namespace test {

template <class C>
using FitTrainer = ddp::Trainer<Tensors<>, C, ddp::ClipNorm, ddp::Schedule>;

struct Run {
  std::vector<double> values;
  std::vector<double> losses;
  bool replicas_agree = true;
};

/// Fits least squares on seeded data. An epoch has batches of 10, 10 and 3 samples, so some ranks
/// get no sample in the last one.
template <class C>
Run fit(ddp::World& world, double rate_factor = 1, int bucket_bytes = 2000) {
  constexpr std::size_t features = 6003;
  Tensors model{{5000, 3, 1000}};
  FitTrainer<C> trainer{model, world, ddp::AdamW{.lr = 1e-4, .eps = 1e-3},
                        ddp::SizedBuckets{.bytes = bucket_bytes},
                        ddp::Schedule{[=](std::int64_t) { return rate_factor; }}};
  ddp::Sampler sampler{world, {.samples = 23, .global_batch = 10}};
  Run run;
  while (trainer.steps() < 12) {
    const std::vector<float> weights = model.values();
    for (const std::int64_t id : sampler.next()) {
      std::vector<float> x = noise(id, features);
      float error = -1;
      for (std::size_t i = 0; i < features; ++i) error += weights[i] * x[i];
      for (float& element : x) element *= error;
      trainer.accumulate(model.adding(x, {.sum = error * error / 2, .count = 1}));
    }
    const ddp::StepReport report = trainer.step();
    const std::vector summary{report.loss, report.grad_norm, report.lr};
    const bool same_values = same_bits(model.values(), world.broadcast(model.values()));
    const bool same_report = same_bits(summary, world.broadcast(summary));
    run.replicas_agree = run.replicas_agree && same_values && same_report;
    run.losses.push_back(report.loss);
  }
  for (const float value : model.values()) run.values.push_back(value);
  return run;
}

/// Checks that W ranks match one rank with the large batch, and each other bit for bit.
template <class C>
void check_equivalence(std::initializer_list<int> world_sizes) {
  Run alone;
  on_threads(1, [&](ddp::World& world) { alone = fit<C>(world); });
  REQUIRE(alone.losses.back() < alone.losses.front() / 2);
  for (const int ranks : world_sizes) {
    on_threads(ranks, [&](ddp::World& world) {
      const Run run = fit<C>(world);
      CHECK(run.replicas_agree);
      CHECK(test::distance(run.values, alone.values) < 1e-5 * std::ranges::max(alone.values));
      CHECK(test::distance(run.losses, alone.losses) < 1e-5);
    });
  }
}

}  // namespace test
