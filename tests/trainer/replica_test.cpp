// Many ranks against one, and against each other.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/data/sampler.hpp"
#include "ddp/policy/clipping/clip_norm.hpp"
#include "ddp/policy/communicator/shared_memory.hpp"
#include "ddp/policy/communicator/tcp_ring.hpp"
#include "ddp/policy/schedule/schedule.hpp"
#include "ddp/trainer.hpp"

#include "tests/support/checks.hpp"
#include "tests/support/noise.hpp"
#include "tests/support/ranks.hpp"
#include "tests/support/tensors.hpp"

namespace {

constexpr std::size_t features = 6003;

template <class Communicator>
using Trainer = ddp::Trainer<test::Tensors<>, Communicator, ddp::ClipNorm, ddp::Schedule>;

struct Run {
  std::vector<double> values;
  std::vector<double> losses;
  bool replicas_agree = true;
};

/// Least squares on seeded data. An epoch is batches of 10, 10 and 3, so some ranks go without.
template <class Communicator>
Run fit(ddp::World& world, double rate_factor = 1, int bucket_bytes = 2000) {
  test::Tensors model{{5000, 3, 1000}};
  Trainer<Communicator> trainer{model, world, ddp::AdamW{.lr = 1e-4, .eps = 1e-3},
                                ddp::SizedBuckets{.bytes = bucket_bytes},
                                ddp::Schedule{[=](std::int64_t) { return rate_factor; }}};
  ddp::Sampler sampler{world, {.samples = 23, .global_batch = 10}};
  Run run;
  while (trainer.steps() < 12) {
    const std::vector<float> weights = model.values();
    for (const std::int64_t id : sampler.next()) {
      std::vector<float> x = test::noise(id, features);
      float error = -1;
      for (std::size_t i = 0; i < features; ++i) error += weights[i] * x[i];
      for (float& element : x) element *= error;
      trainer.accumulate(model.adding(x, {.sum = error * error / 2, .count = 1}));
    }
    const ddp::StepReport report = trainer.step();
    const std::vector summary{report.loss, report.grad_norm, report.lr};
    const bool same_values = test::same_bits(model.values(), world.broadcast(model.values()));
    const bool same_report = test::same_bits(summary, world.broadcast(summary));
    run.replicas_agree = run.replicas_agree && same_values && same_report;
    run.losses.push_back(report.loss);
  }
  for (const float value : model.values()) run.values.push_back(value);
  return run;
}

TEST_CASE_TEMPLATE("W ranks match one rank with the large batch, and each other bit for bit",
                   Communicator, ddp::Host, ddp::SharedMemory, ddp::TcpRing) {
  Run alone;
  test::on_threads(1, [&](ddp::World& world) { alone = fit<ddp::Host>(world); });
  REQUIRE(alone.losses.back() < alone.losses.front() / 2);
  for (const int ranks : {1, 2, 3, 8}) {
    test::on_threads(ranks, [&](ddp::World& world) {
      const Run run = fit<Communicator>(world);
      CHECK(run.replicas_agree);
      CHECK(test::distance(run.values, alone.values) < 1e-5 * std::ranges::max(alone.values));
      CHECK(test::distance(run.losses, alone.losses) < 1e-5);
    });
  }
}

TEST_CASE_TEMPLATE("replicas agree when each process takes another SIMD path", Communicator,
                   ddp::SharedMemory, ddp::TcpRing) {
  using ddp::detail::SimdPath;
  if (ddp::detail::widest_simd_path() != SimdPath::avx512) {
    MESSAGE("skipped in part: this processor lacks an instruction set");
  }
  const auto [status, errors] = test::on_processes({.ranks = 3}, [](ddp::World& world) {
    ddp::detail::simd_path() =
        std::min(static_cast<SimdPath>(world.rank()), ddp::detail::widest_simd_path());
    return fit<Communicator>(world).replicas_agree ? 0 : 1;
  });
  CHECK_MESSAGE(status == 0, errors);
}

TEST_CASE("over shared memory, even inexact sums do not depend on the size of the buckets") {
  test::on_threads(3, [](ddp::World& world) {
    const Run small = fit<ddp::SharedMemory>(world, 1, 1);
    const Run large = fit<ddp::SharedMemory>(world, 1, 1 << 20);
    CHECK(test::same_bits(small.values, large.values));
  });
}

TEST_CASE("over the ring, a step sends 2(W-1)/W of the gradient") {
  test::on_threads(3, [](ddp::World& world) {
    test::Tensors model{{4800, 9600}};
    Trainer<ddp::TcpRing> trainer{model, world, ddp::SizedBuckets{.bytes = 1},
                                  ddp::Schedule{[](std::int64_t) { return 1.0; }}};
    const std::int64_t before = trainer.communicator().bytes_sent();
    trainer.step(model.adding(model.values()));
    CHECK(trainer.communicator().bytes_sent() - before ==
          sizeof(float) * 14'400 * 4 / 3 + 2 * sizeof(ddp::detail::Call));
  });
}

TEST_CASE("replicas agree when their maths libraries differ in the last bits") {
  test::on_threads(2, [](ddp::World& world) {
    CHECK(fit<ddp::Host>(world, 1 + 1e-12 * world.rank()).replicas_agree);
  });
}

}  // namespace
