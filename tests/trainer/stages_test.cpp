// Every stage of sharding against `Replicated`, in every precision.
#include <vector>

#include <doctest/doctest.h>

#include "ddp/ddp.hpp"

#include "tests/support/checks.hpp"
#include "tests/support/layers.hpp"
#include "tests/support/platform.hpp"
#include "tests/support/ranks.hpp"

namespace {

/// All that a rank sees in four clipped steps. Ranks run from no to three micro-batches, and the
/// last of them in `step` or not. In the third step only rank 0 has any.
template <class Stage, class Precision>
std::vector<double> run(ddp::World& world, Precision precision) {
  using Model = test::Layers<typename Precision::Value>;
  Model model{{40, 3, 0, 300, 1, 17}, world.rank()};
  ddp::Trainer<Model, test::Communicator, Precision, Stage, ddp::ClipNorm> trainer{
      model, world, precision, ddp::AdamW{.lr = 0.05}, ddp::SizedBuckets{.bytes = 64}};
  std::vector<double> seen;
  for (int step = 0; step < 4; ++step) {
    int sample = 100 * step + 10 * world.rank();
    const auto closure = [&](ddp::Backward& pass) { return model.pass(++sample, pass, seen); };
    const int kind = step == 2 && world.rank() > 0 ? 0 : (step + 3 * world.rank() + 1) % 6;
    for (int i = 0; i < kind / 2; ++i) trainer.accumulate(closure);
    const ddp::StepReport report = kind % 2 == 1 ? trainer.step(closure) : trainer.step();
    CHECK(report.updated);
    seen.insert(seen.end(), {report.loss, report.count, report.grad_norm, report.loss_scale});
  }
  for (const double value : trainer.with_values([&] { return model.values(); }))
    seen.push_back(value);
  return seen;
}

void check_stages(const auto& precision) {
  for (const int ranks : {1, 2, 3, 8}) {
    test::on_threads(ranks, [&](ddp::World& world) {
      CAPTURE(ranks);
      const std::vector<double> replicated = run<ddp::Replicated>(world, precision);
      CHECK(test::same_bits(run<ddp::Zero1>(world, precision), replicated));
      CHECK(test::same_bits(run<ddp::Zero2>(world, precision), replicated));
      CHECK(test::same_bits(run<ddp::Zero3>(world, precision), replicated));
    });
  }
}

TEST_CASE_TEMPLATE("every stage gives the results of Replicated", Precision, ddp::Fp32, ddp::Fp64,
                   ddp::Bf16, ddp::WithWire<ddp::Bf16, float>,
                   ddp::WithWire<ddp::Fp32, ddp::bfloat16>) {
  check_stages(Precision{});
}

TEST_CASE("every stage gives the results of Replicated under a loss scale that grows") {
  check_stages(ddp::Fp16{.initial_scale = 4, .growth_interval = 2});
}

}  // namespace
