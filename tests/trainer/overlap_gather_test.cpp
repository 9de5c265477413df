// The gather of the new values, when it goes on after the step has returned.
#include <signal.h>  // NOLINT(modernize-deprecated-headers): <csignal> need not declare POSIX.
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <cstddef>
#include <functional>
#include <iostream>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/ddp.hpp"
#include "ddp/detail/posix/at_fork.hpp"

#include "tests/support/checks.hpp"
#include "tests/support/child.hpp"
#include "tests/support/files.hpp"
#include "tests/support/noise.hpp"
#include "tests/support/ranks.hpp"
#include "tests/support/tensors.hpp"
#include "tests/support/watched_gathers.hpp"

namespace {

using namespace std::chrono_literals;
using Floats = std::vector<float>;
using Model = test::Tensors<>;
using Watched = test::WatchedGathers;
using Trainer = ddp::Trainer<Model, Watched, ddp::Sgd, ddp::SizedBuckets, ddp::Zero1, ddp::Ema>;
constexpr ddp::Zero1 overlapping{.overlap_gather = true};
constexpr ddp::SizedBuckets one_each{.bytes = 1};
constexpr ddp::Sgd sgd{.lr = 0.5};
constexpr std::size_t size = 64;

void dawdle() { std::this_thread::sleep_for(2ms); }

Model three_parameters() { return Model{{size, size, size}, /*only_parameters=*/true}; }

/// The gradient is the value less 1, so after n steps of `sgd` each value is 1 - 2^-n.
void descend(auto& trainer, Model& model, int steps = 1) {
  for (int step = 0; step < steps; ++step) {
    trainer.step([&](ddp::Backward& pass) {
      Floats gradient = model.values();
      for (float& x : gradient) x -= 1;
      return model.adding(gradient)(pass);
    });
  }
}

bool are_after(int steps, std::span<const float> values) {
  return std::ranges::all_of(values, [&](float x) { return x == 1 - std::ldexp(1.0F, -steps); });
}

TEST_CASE_TEMPLATE("the option changes no bit, even if ranks differ in it or buckets change", Stage,
                   ddp::Zero1, ddp::Zero2) {
  for (const bool only_parameters : {true, Stage::shards_gradients}) {
    Floats expected;
    for (const int overlapping_ranks : {0, 1, 3}) {
      test::on_threads(3, [&](ddp::World& world) {
        Model model{{33, 1, 5000, 0, 17, 300}, only_parameters};
        ddp::Trainer trainer{model,
                             world,
                             Watched{world, dawdle},
                             ddp::Reproducible{},
                             ddp::TunedBuckets{.steps = 3},
                             Stage{.overlap_gather = world.rank() < overlapping_ranks}};
        for (int step = 0; step < 7; ++step) {
          const auto closure = [&](ddp::Backward& pass) {
            Floats gradient = test::whole_noise(10 * step + world.rank(), 5351);
            test::add(std::span{gradient}, model.values());
            return model.adding(gradient)(pass);
          };
          if (world.rank() == 1) trainer.accumulate(closure);
          trainer.step(closure);
        }
        if (world.rank() == 0 && expected.empty()) expected = model.values();
        world.barrier();
        CHECK(test::same_bits(model.values(), expected));
      });
    }
  }
}

TEST_CASE("a step returns before its gathers, and a reader waits only for its own tensor") {
  const test::Scratch scratch;
  test::on_threads(2, [&](ddp::World& world) {
    Model model = three_parameters();
    std::atomic<int> allowed = 3;
    const auto wait_for_turn = [&] {
      while (allowed == 0) std::this_thread::yield();
      --allowed;
    };
    Trainer trainer{model, world, Watched{world, wait_for_turn}, sgd, one_each, overlapping};
    ddp::Checkpoints checkpoints{{.directory = scratch / "run"}, trainer};
    checkpoints.resume();
    descend(trainer, model, 2);  // It would never return, were there no overlap.
    CHECK(!checkpoints.after_step().saved);
    for (std::size_t i = 0; i < 3; ++i) {
      ++allowed;
      const std::jthread other{[&] { CHECK(are_after(2, model.value(i))); }};
      CHECK(are_after(2, model.value(i)));
    }
  });
}

TEST_CASE("a closure that keeps its spans gets the values before its step") {
  test::on_threads(2, [](ddp::World& world) {
    Model model = three_parameters();
    Trainer trainer{model, world, Watched{world, dawdle}, sgd, one_each, overlapping};
    std::span<float> kept;
    for (int step = 0; step < 5; ++step) {
      CHECK(are_after(step, model.values()));  // Such a read must not make the spans unsafe.
      trainer.step([&](ddp::Backward& pass) {
        if (kept.empty()) kept = model.value(1);
        CHECK(are_after(step, kept));
        const float value = (model.value(0)[0] + model.value(2)[0]) / 2;
        return model.adding(Floats(3 * size, value - 1))(pass);
      });
      CHECK(are_after(step + 1, kept));
    }
  });
}

TEST_CASE("a span that is read too early never shows an old value") {
  test::on_threads(2, [](ddp::World& world) {
    Model model = three_parameters();
    std::atomic<bool> is_held = false;
    const auto hold = [&] { is_held.wait(true); };
    Trainer trainer{model, world, Watched{world, hold}, sgd, one_each, overlapping};
    descend(trainer, model);
    const std::span<float> kept = model.value(2);
    is_held = true;
    descend(trainer, model);
    CHECK(std::ranges::count(kept, 0.75F) == size / 2);
    CHECK(std::ranges::count_if(kept, [](float x) { return std::isnan(x); }) == size / 2);
    is_held = false;
    is_held.notify_all();
  });
}

TEST_CASE("whatever reads the values between steps waits for them") {
  const test::Scratch scratch;
  test::on_threads(2, [&](ddp::World& world) {
    Model model = three_parameters();
    std::optional<Trainer> trainer;
    trainer.emplace(model, world, Watched{world, dawdle}, sgd, one_each, overlapping);
    const std::span<float> kept = model.value(2);
    const auto nothing = [] {};
    const std::vector<std::function<void()>> readers{
        [&] { trainer->with_values(nothing); },
        [&] { trainer->evaluate(nothing); },
        [&] { trainer->with_average(nothing); },
        [&] { trainer->values_changed(); },
        [&] { trainer->save(scratch / "run"); },
        [&] { trainer->export_weights(scratch / "weights"); },
        [&] { trainer->unfreeze("*"); },
        [&] { ddp::for_each_parameter(model, [](const auto& /*parameter*/) {}); },
        [&] { CHECK(are_after(10, Model{model}.values())); },
        [&] { trainer.reset(); }};
    descend(*trainer, model);
    for (int steps = 1; const std::function<void()>& read : readers) {
      descend(*trainer, model);
      read();
      CHECK(are_after(++steps, kept));
    }
  });
}

TEST_CASE("a load and a second trainer come after the gather") {
  const test::Scratch scratch;
  test::on_threads(2, [&](ddp::World& world) {
    Model model = three_parameters();
    Trainer trainer{model, world, Watched{world, dawdle}, sgd, one_each, overlapping};
    descend(trainer, model, 2);
    trainer.save(scratch / "run");
    descend(trainer, model, 2);
    trainer.load(scratch / "run");
    descend(trainer, model);
    ddp::Trainer second{model, world, sgd};
    descend(second, model);
    CHECK(are_after(4, model.values()));
  });
}

TEST_CASE("a communicator that is used between steps never meets a gather") {
  struct Chatty : Watched {
    using Watched::Watched;
    void after_step(const ddp::StepReport& /*report*/) { all_reduce(numbers); }
    Floats numbers = Floats(4);
  };
  test::on_threads(2, [](ddp::World& world) {
    Model model = three_parameters();
    Trainer trainer{model, world, Watched{world, dawdle}, sgd, one_each, overlapping};
    descend(trainer, model, 2);
    Watched& kept = trainer.communicator();
    for (Floats numbers{1}; numbers[0] < 8; descend(trainer, model)) kept.all_reduce(numbers);
    ddp::Trainer second{model, world, Chatty{world, dawdle}, sgd, one_each, overlapping};
    descend(second, model, 3);
    CHECK(are_after(8, model.values()));
  });
}

TEST_CASE("a forked child has all the values") {
  const test::JobResult job = test::on_processes({.ranks = 2}, [](ddp::World& world) {
    Model model = three_parameters();
    const auto slowly = [] { std::this_thread::sleep_for(20ms); };
    Trainer trainer{model, world, Watched{world, slowly}, sgd, one_each, overlapping};
    descend(trainer, model, 2);
    const auto read = [&] { ::_exit(are_after(2, model.values()) ? 0 : 1); };
    return test::succeeds_in_child(read) ? 0 : 1;
  });
  CHECK_MESSAGE(job.status == 0, job.errors);
}

TEST_CASE("a child that is forked during a step gets an error for a value in flight") {
  // A value that arrives before the fork may have been a NaN when the child's copy was made.
  for (const bool arrives : {false, true}) {
    const test::JobResult job = test::on_processes({.ranks = 2}, [&](ddp::World& world) {
      // The oldest handler runs last, so its step stands for that of another thread.
      const auto step = std::make_shared<std::function<void()>>();
      ddp::detail::ForkHandlers::add(step, [&]() -> ddp::detail::ForkHandlers::Finish {
        (*step)();
        return {};
      });
      Model model = three_parameters();
      Trainer trainer{model, world, Watched{world, dawdle}, sgd, one_each, overlapping};
      descend(trainer, model);
      *step = [&] {
        descend(trainer, model);
        if (arrives) model.value(2);
      };
      const bool has_read = test::succeeds_in_child([&] { model.value(2); });
      return !has_read && are_after(2, model.values()) ? 0 : 1;
    });
    CHECK(job.status == 0);
    test::check_mentions(job.errors, {"was forked before a weight had arrived"});
  }
}

TEST_CASE("a communicator may fork within a gather") {
  const test::JobResult job = test::on_processes({.ranks = 2}, [](ddp::World& world) {
    Model model = three_parameters();
    const auto fork = [] { test::succeeds_in_child([] {}); };
    Trainer trainer{model, world, Watched{world, fork}, sgd, one_each, overlapping};
    descend(trainer, model, 2);
    return are_after(2, model.values()) ? 0 : 1;
  });
  CHECK_MESSAGE(job.status == 0, job.errors);
}

TEST_CASE("the warning of a skipped step names a kept span as a cause") {
  const test::JobResult job = test::on_processes({.ranks = 2}, [](ddp::World& world) {
    Model model = three_parameters();
    std::atomic<bool> is_held = false;
    const auto hold = [&] { is_held.wait(true); };
    Trainer trainer{model, world, Watched{world, hold}, sgd, one_each, overlapping};
    descend(trainer, model);
    const std::span<float> kept = model.value(2);
    is_held = true;
    descend(trainer, model);
    const Floats gradient(3 * size, kept.front() + kept.back());
    is_held = false;
    is_held.notify_all();
    return trainer.step(model.adding(gradient)).updated ? 1 : 0;
  });
  CHECK(job.status == 0);
  test::check_mentions(job.errors, {"skipping step 3", "a span kept from an earlier step"});
}

TEST_CASE("an elastic job gathers within the step") {
  const test::JobResult job =
      test::on_processes({.ranks = 2, .min_ranks = 1}, [](ddp::World& world) {
        Model model = three_parameters();
        Trainer trainer{model, world, Watched{world, dawdle}, sgd, one_each, overlapping};
        const ddp::LiveState live{trainer};
        const std::span<float> kept = model.value(2);
        descend(trainer, model, 3);
        return are_after(3, kept) ? 0 : 1;
      });
  CHECK_MESSAGE(job.status == 0, job.errors);
}

TEST_CASE("a rank that is killed during the gather is an error for a reader") {
  const test::JobResult job = test::on_processes({.ranks = 2}, [](ddp::World& world) {
    Model model = three_parameters();
    const auto die = [&, gathers = 0]() mutable {
      if (++gathers == 6 && world.rank() == 1) ::kill(::getpid(), SIGKILL);
    };
    Trainer trainer{model, world, Watched{world, die}, sgd, one_each, overlapping};
    const std::string error = test::error_of([&] {
      descend(trainer, model, 2);
      model.value(2);
    });
    std::cerr << "the reader saw: " << error << '\n';
    test::succeeds_in_child([&] { model.value(2); });
    return 0;
  });
  CHECK(job.status != 0);
  test::check_mentions(job.errors, {"the reader saw: rank 1", "the child saw: rank 1"});
}

TEST_CASE("a rank that fails during the gather makes the missing values unreadable") {
  const test::Scratch scratch;
  const auto run = [&](ddp::World& world) {
    Model model = three_parameters();
    {
      std::atomic<bool> is_due = false;
      const auto fail = [&, gathers = 0]() mutable {
        if (++gathers < 5 || world.rank() == 0) return;
        while (!is_due) std::this_thread::yield();
        throw std::runtime_error{"link down"};
      };
      Trainer trainer{model, world, Watched{world, fail}, sgd, one_each, overlapping};
      descend(trainer, model, 2);
      CHECK(are_after(2, model.value(0)));
      // The barrier itself may see the failure that follows it.
      test::error_of([&] { world.barrier(); });
      is_due = true;
      test::check_mentions(test::error_of([&] { model.value(1); }), {"link down"});
      test::check_mentions(test::error_of([&] { descend(trainer, model); }), {"link down"});
    }
    test::check_mentions(test::error_of([&] { model.value(2); }), {"'2.w' is partly updated"});
    test::check_mentions(test::error_of([&] { ddp::export_weights(model, scratch / "weights"); }),
                         {"'1.w' is partly updated"});
    test::check_all_throw(1, [&](ddp::World& alone) { const ddp::Trainer next{model, alone, sgd}; },
                          {"'1.w' is partly updated", "build the model anew"});
    test::check_mentions(test::error_of([&] { model.value(1); }), {"'1.w' is partly updated"});
    const Model saved = three_parameters();
    model = saved;
    CHECK(are_after(0, model.value(2)));
    world.barrier();
  };
  test::check_all_throw(2, run, {"link down"});
}

}  // namespace
