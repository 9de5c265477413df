// All time here is simulated: each rank has a clock that only the test moves.
#include <chrono>
#include <cstdint>
#include <random>
#include <sstream>

#include <doctest/doctest.h>

#include "ddp/ddp.hpp"

#include "tests/support/checks.hpp"
#include "tests/support/finished_step.hpp"
#include "tests/support/ranks.hpp"
#include "tests/support/tensors.hpp"

namespace {

using namespace std::chrono_literals;
using ddp::detail::Clock;
using ddp::detail::Seconds;
using Cause = ddp::Straggler::Cause;

Clock::time_point& fake_time() {
  thread_local Clock::time_point now;
  return now;
}

/// Its reductions run on the trainer's thread, and so on its clock.
struct SlowLink : ddp::Host {
  using Host::Host;
  static bool may_overlap() { return false; }
  void reduce_bucket(const ddp::GradientBucket<float>& bucket) {
    fake_time() += 7ms;
    all_reduce(bucket.gradients);
  }
};

struct SlowSchedule {
  using Role = ddp::role::Schedule;
  static double factor(std::int64_t /*steps*/) {
    fake_time() += 2ms;
    return 1;
  }
};

TEST_CASE("a rank that loads its data late is named, with time outside the step as the cause") {
  test::on_threads(4, [](ddp::World& world) {
    ddp::detail::ActivityTimes::of_this_thread().use_clock([] { return fake_time(); });
    test::Tensors model{{3}};
    std::ostringstream log;
    ddp::Trainer<decltype(model), SlowLink, SlowSchedule, ddp::Stragglers> trainer{
        model, world, ddp::Stragglers{{.log = &log}}};
    const auto closure = [&](ddp::Backward& pass) {
      fake_time() += 10ms;
      return model.adding({1, 1, 1})(pass);
    };
    const auto train = [&](Clock::duration lateness) {
      for (int step = 0; step < 50; ++step) {
        trainer.accumulate(closure);
        fake_time() += world.rank() == 2 ? 1ms + lateness : 1ms;
        trainer.step(closure);
      }
      return trainer.observer<ddp::Stragglers>().report();
    };

    const ddp::StragglerReport report = train(50ms);
    const ddp::Straggler straggler = report.straggler.value_or(ddp::Straggler{});
    CHECK(straggler.rank == 2);
    CHECK(straggler.cause == Cause::outside);
    CHECK(straggler.delay.count() == doctest::Approx(0.05));
    for (int rank = 0; const auto& [outside, compute, waiting, update] : report.ranks) {
      CHECK(test::distance({outside.count(), compute.count(), waiting.count(), update.count()},
                           {rank++ == 2 ? 0.051 : 0.001, 0.02, 0.007, 0.002}) < 1e-9);
    }
    CHECK(report.ranks.size() == 4);
    CHECK(!train(0ms).straggler);
    CHECK(log.str() ==
          (world.rank() > 0
               ? ""
               : "ddp: step 25: rank 2 holds the others up by 50 ms a step, outside the step\n"
                 "ddp: step 75: rank 2 keeps up again\n"));
  });
}

struct Finding {
  int step = 0;
  ddp::Straggler straggler{};
};

/// Feeds the observer steps of about 100 ms, with `noise` as their relative spread, a stall of one
/// rank now and then, and a rank 0 that sometimes saves. The last rank slows down by a fifth at
/// `onset`.
Finding first_finding(ddp::World& world, double noise, int onset, int steps) {
  ddp::Stragglers stragglers{{.log = nullptr}};
  std::mt19937 random{static_cast<unsigned>(1000 * onset + world.rank())};
  std::normal_distribution<double> jitter{1, noise};
  for (int step = 1; step <= steps; ++step) {
    const double pace =
        jitter(random) * (step > onset && world.rank() == world.size() - 1 ? 1.2 : 1);
    const bool stalls = random() % 50 == 0 || (world.rank() == 0 && step % 20 == 0);
    const ddp::StepTimes times{.outside = stalls ? 2s : 5ms * pace,
                               .compute = 85ms * pace,
                               .waiting = Seconds{static_cast<double>(random() % 100) / 1000},
                               .update = 10ms * pace};
    stragglers.after_step(test::finished_step(world, step, {}, times));
    if (const auto& found = stragglers.report().straggler) return {step, *found};
  }
  return {};
}

TEST_CASE("a rank 20% slower than the rest is named within 50 steps, whenever it begins") {
  for (const int ranks : {2, 3, 8}) {
    test::on_threads(ranks, [](ddp::World& world) {
      for (int onset = 0; onset < 50; ++onset) {
        CAPTURE(onset);
        const Finding finding = first_finding(world, 0.05, onset, onset + 50);
        CHECK(finding.step > onset);
        CHECK(finding.straggler.rank == world.size() - 1);
        CHECK(finding.straggler.cause == Cause::compute);
      }
    });
  }
}

TEST_CASE("a loader that stalls at every third step is named") {
  test::on_threads(3, [](ddp::World& world) {
    ddp::Stragglers stragglers{{.log = nullptr}};
    for (int step = 1; step <= 25; ++step) {
      const bool stalls = world.rank() == 1 && step % 3 == 0;
      const ddp::StepTimes times{.outside = stalls ? 60ms : 5ms, .compute = 10ms};
      stragglers.after_step(test::finished_step(world, step, {}, times));
    }
    const ddp::Straggler straggler = stragglers.report().straggler.value_or(ddp::Straggler{});
    CHECK(straggler.rank == 1);
    CHECK(straggler.cause == Cause::outside);
  });
}

TEST_CASE("an even job raises no alarm, however noisy") {
  for (const int ranks : {1, 2, 8}) {
    test::on_threads(ranks, [](ddp::World& world) {
      for (const double noise : {0.0, 0.05, 0.25})
        CHECK(first_finding(world, noise, 5000, 5000).step == 0);
    });
  }
}

TEST_CASE("the straggler observer refuses options that cannot work") {
  test::check_mentions(test::error_of([] { ddp::Stragglers{{.window = 1}}; }),
                       {"'window' must be at least 10"});
  test::check_mentions(test::error_of([] { ddp::Stragglers{{.tolerance = -1}}; }),
                       {"'tolerance' cannot be -1"});
}

}  // namespace
