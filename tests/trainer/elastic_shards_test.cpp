// Sharded and split jobs that lose ranks, as processes, and end with the bits of an unbroken run.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <csignal>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <iostream>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/ddp.hpp"
#include "ddp/detail/posix/mapping.hpp"
#include "ddp/muon.hpp"

#include "tests/checkpoint/disk.hpp"
#include "tests/support/checks.hpp"
#include "tests/support/cluster.hpp"
#include "tests/support/files.hpp"
#include "tests/support/ranks.hpp"
#include "tests/support/staged_model.hpp"

namespace {

using ddp::detail::concat;
using test::check_mentions;
using test::JobResult;

void die() { ::kill(::getpid(), SIGKILL); }

/// Is told where a rank is: in the "set-up", in a "backward" pass, or "between" two steps.
using Fault = std::function<void(const ddp::World&, std::string_view place, std::int64_t step)>;

/// These ranks of one generation wait for each other at one place, and then do `action`.
Fault meet(const std::set<int>& ranks, std::string_view place, std::int64_t step,
           int generation = 0, const std::function<void()>& action = {}) {
  const auto arrivals =
      ddp::detail::map_memory(sizeof(std::atomic<int>), MAP_SHARED | MAP_ANONYMOUS);
  return [=](const ddp::World& world, std::string_view here, std::int64_t now) {
    if (world.generation() != generation || here != place || now != step ||
        !ranks.contains(world.rank()))
      return;
    auto& arrived = *reinterpret_cast<std::atomic<int>*>(arrivals.get());
    for (++arrived; arrived < std::ssize(ranks);) std::this_thread::yield();
    if (action) action();
  };
}

Fault kill(const std::set<int>& ranks, std::string_view place, std::int64_t step,
           int generation = 0) {
  return meet(ranks, place, step, generation, die);
}

struct Job {
  ddp::LaunchOptions options{.ranks = 3, .min_ranks = 1};
  /// If it is set, each character is a rank and names its machine.
  std::string hosts{};
  ddp::MeshOptions mesh{};
  std::vector<Fault> faults{};
  std::string directory{};
  /// Whether the program shrinks a tensor after each step, without telling the trainer.
  bool edits = false;
  /// Whether it evaluates after each step, and only then lowers its rate.
  bool evaluates = false;
};

constexpr std::int64_t steps = 6;

/// Rank 0 prints where it starts, and at the end a hash of the weights.
void train(ddp::World& world, const Job& job, const auto&... policies) {
  const ddp::Mesh mesh{world, job.mesh};
  test::StagedModel<float> model{mesh};
  ddp::Trainer trainer{model, mesh, ddp::Reproducible{},
                       ddp::SizedBuckets{.bytes = 256, .first_bytes = 256}, policies...};
  ddp::Sampler sampler{mesh.data(), {.samples = 100, .global_batch = 8, .micro_batch = 1}};
  const auto pass_by = [&](std::string_view place) {
    for (const Fault& fault : job.faults) fault(world, place, trainer.steps());
  };
  double seen = 0;
  std::optional<ddp::LiveState> live;
  std::optional<ddp::Checkpoints> checkpoints;
  if (job.directory.empty()) {
    live.emplace(trainer, sampler, seen);
  } else {
    checkpoints.emplace(
        ddp::CheckpointOptions{.directory = job.directory, .every_steps = 2, .background = false},
        trainer, sampler, seen);
    checkpoints->resume();
  }
  if (world.rank() == 0)
    std::cerr << concat(world.size(), " ranks from step ", trainer.steps(), "\n");
  pass_by("set-up");

  model.in_backward = [&](ddp::Backward& /*back*/) { pass_by("backward"); };
  while (trainer.steps() < steps) {
    const std::vector<std::int64_t> ids = sampler.next();
    const double count = trainer.step(ids.size(), model.on({ids.begin(), ids.end()})).count;
    if (job.evaluates) {
      pass_by("between");
      trainer.evaluate(1, model.on({0}));
      if constexpr (requires { trainer.optimizer().lr; }) trainer.optimizer().lr /= 2;
    }
    seen += count;
    if (job.edits && model.held.contains(4)) {
      ddp::Parameter<float>& bias = model.held.at(4).bias;
      trainer.with_values([&] { bias.value()[0] /= 2; }, bias);
    }
    if (checkpoints && checkpoints->after_step().should_stop) return;
    pass_by("between");
  }
  std::uint64_t hash = ddp::derive_seed(static_cast<std::int64_t>(seen));
  for (const double x : trainer.with_values([&] { return model.whole_weights(); }))
    hash = ddp::derive_seed(hash, std::bit_cast<std::int64_t>(x));
  if (world.rank() == 0) std::cerr << concat("hash ", hash, ".\n");
}

JobResult run(const Job& job, const auto&... policies) {
  const auto body = [&](ddp::World& world) { return train(world, job, policies...), 0; };
  return job.hosts.empty() ? test::on_processes(job.options, body)
                           : test::launch_on_hosts(job.hosts, job.options, body);
}

/// Checks that the job ends with the hash of one replica that has lost nothing. Returns its output.
std::string check_same_bits(const Job& job, std::initializer_list<std::string_view> parts,
                            const auto&... policies) {
  const Job alone{.options = {.ranks = job.mesh.tensor},
                  .mesh = {.tensor = job.mesh.tensor, .stages = job.mesh.pipeline},
                  .edits = job.edits,
                  .evaluates = job.evaluates};
  const std::string unbroken = run(alone, policies...).errors;
  const JobResult result = run(job, policies...);
  CHECK_MESSAGE(result.status == 0, result.errors);
  REQUIRE(unbroken.find("hash") != std::string::npos);
  check_mentions(result.errors, {unbroken.substr(unbroken.find("hash"))});
  check_mentions(result.errors, parts);
  return result.errors;
}

constexpr ddp::AdamW adamw{.lr = 0.05};

TEST_CASE_TEMPLATE("the shards outlive any rank, which costs only the step in flight", Stage,
                   ddp::Zero1, ddp::Zero2, ddp::Zero3) {
  for (const int rank : {0, 2}) {
    for (const std::string_view place : {"backward", "between"}) {
      const std::string errors = check_same_bits({.faults = {kill({rank}, place, 3)}},
                                                 {"2 ranks from step 3"}, Stage{}, adamw);
      CHECK_MESSAGE(errors.find("going back") == std::string::npos, errors);
    }
  }
  check_same_bits({.faults = {kill({1}, "backward", 0)}}, {"2 ranks from step 0"}, Stage{}, adamw);
  // The hash is computed after a change that no commit has, so the last step may be repeated.
  check_same_bits({.faults = {kill({1}, "between", steps)}}, {"2 ranks from step"}, Stage{}, adamw);
}

TEST_CASE("so do an average, and the states that Muon keeps whole") {
  check_same_bits({.faults = {kill({0}, "backward", 2), kill({1}, "between", 4, 1)}},
                  {"2 ranks from step 2", "1 ranks from step 4"}, ddp::Zero2{},
                  ddp::Ema{.decay = 0.5},
                  ddp::ParameterGroups{ddp::group("*.up", ddp::Muon{.lr = 0.05}), adamw});
}

TEST_CASE("a second rank may die during the recovery, since lost copies are made first") {
  for (const int second : {0, 1, 2}) {
    for (const std::string hosts : {"", "abcd"}) {
      check_same_bits({.options = {.ranks = 4, .min_ranks = 1},
                       .hosts = hosts,
                       .faults = {kill({1}, "backward", 3), kill({second}, "set-up", 3, 1)}},
                      {"going on with 3 ranks", "2 ranks from step 3"}, ddp::Zero3{}, adamw);
    }
  }
}

TEST_CASE("a replacement gets its shard from the others") {
  check_same_bits({.options = {.ranks = 2, .min_ranks = 2, .replacements = 2},
                   .faults = {kill({0}, "backward", 2), kill({0}, "between", 4, 2)}},
                  {"2 ranks from step 2", "2 ranks from step 4"}, ddp::Zero3{}, adamw);
}

TEST_CASE("the copies are on another machine, so a job outlives all ranks of one") {
  for (const std::string hosts : {"aabb", "aaab", "abab"}) {
    std::set<int> lost;
    for (int rank = 0; rank < 4; ++rank) {
      if (hosts[static_cast<std::size_t>(rank)] == 'a') lost.insert(rank);
    }
    check_same_bits({.hosts = hosts, .faults = {kill(lost, "between", 3)}}, {"from step 3"},
                    ddp::Zero1{}, adamw);
  }
}

TEST_CASE("a job that loses all copies of a shard takes its checkpoint, or else fails") {
  const test::WatchedDisk disk;
  const test::Scratch scratch;
  Job job{.options = {.ranks = 4, .min_ranks = 1}, .faults = {kill({1, 2}, "between", 3)}};
  check_same_bits(job, {"2 ranks from step 3"}, ddp::Zero1{.copies = 3}, adamw);

  // A step counts as lost only if a survivor had left it before the death was known.
  job.faults = {meet({0, 1, 2, 3}, "between", 3), kill({1, 2}, "between", 3)};
  const JobResult failed = run(job, ddp::Zero1{}, adamw);
  CHECK(failed.status == 1);
  check_mentions(failed.errors, {"all 3 steps are lost"});

  job.faults = {meet({0, 1, 2, 3}, "between", 3), kill({1, 2}, "between", 3)};
  job.directory = scratch.path();
  check_same_bits(job, {"going back from step 3 to step 2, which loses 1 step"}, ddp::Zero1{},
                  adamw);
}

TEST_CASE_TEMPLATE("a weight that the program writes between steps is written once", Stage,
                   ddp::Zero1, ddp::Zero3) {
  for (const int rank : {0, 1, 2}) {
    for (const std::int64_t step : {1, 3}) {
      check_same_bits({.faults = {kill({rank}, "between", step)}, .edits = true}, {}, Stage{},
                      adamw);
    }
    check_same_bits({.faults = {kill({rank}, "backward", 3)}, .edits = true},
                    {"2 ranks from step 3"}, Stage{}, adamw);
  }
}

TEST_CASE("a step is repeated if a loss cuts short what the program does after it") {
  check_same_bits({.faults = {kill({1}, "between", 3)}, .evaluates = true}, {"2 ranks from step 2"},
                  ddp::Zero3{}, adamw);
  check_same_bits(
      {.faults = {meet({0, 1, 2}, "between", 3), kill({1}, "between", 3)}, .evaluates = true},
      {"going back from step 3 to step 2"}, ddp::Zero3{}, adamw);
}

constexpr ddp::MeshOptions two_by_two{.tensor = 2, .pipeline = 2};

TEST_CASE_TEMPLATE("a mesh goes on with as many ranks as fit, and its spares step in", Stage,
                   ddp::Replicated, ddp::Zero1) {
  for (const int rank : {0, 7}) {
    check_same_bits(
        {.options = {.ranks = 8, .min_ranks = 1},
         .mesh = two_by_two,
         .faults = {kill({rank}, "between", 2), kill({3 - rank % 4}, "backward", 4, 1)}},
        {concat("rank ", rank, " died; going on with 4 ranks and 3 spares"), "4 ranks from step 2",
         concat("rank ", 3 - rank % 4, " died; going on with 4 ranks and 2 spares"),
         "4 ranks from step 4"},
        Stage{}, adamw);
  }
}

TEST_CASE("a job may start with a spare") {
  for (const bool edits : {false, true}) {
    check_same_bits(
        {.options = {.ranks = 5, .min_ranks = 1},
         .mesh = two_by_two,
         .faults = {kill({3}, "between", 3)},
         .edits = edits},
        {"ddp: going on with 4 ranks and 1 spare\n", "rank 3 died; going on with 4 ranks\n"},
        ddp::Zero1{}, adamw);
  }
}

TEST_CASE("a spare outlasts a stop signal, so that the others can save") {
  const test::WatchedDisk disk;
  const test::Scratch scratch;
  const Fault stop = [](const ddp::World& world, std::string_view place, std::int64_t step) {
    if (place != "between" || step != 2) return;
    if (world.rank() == 0) ::kill(::getppid(), SIGTERM);
    while (!ddp::was_given_notice()) std::this_thread::yield();
  };
  // The launcher gets the signal, so it needs a process of its own.
  const JobResult job = test::on_processes({}, [&](ddp::World& /*alone*/) {
    return run({.options = {.ranks = 3, .min_ranks = 3},
                .mesh = {.tensor = 2},
                .faults = {stop},
                .directory = scratch.path()},
               ddp::Zero1{}, adamw)
        .status;
  });
  CHECK_MESSAGE(job.status == 0, job.errors);
  CHECK(test::names_in(scratch.path()) == "step-000000002 step-000000003");
}

TEST_CASE("a mesh that is left with too few ranks, or only with spares, fails and says so") {
  const JobResult few = run({.options = {.ranks = 4, .min_ranks = 1},
                             .mesh = two_by_two,
                             .faults = {kill({1}, "between", 2)}},
                            ddp::Zero1{}, adamw);
  CHECK(few.status != 0);
  check_mentions(few.errors, {"fewer than the 4 ranks"});

  const JobResult small =
      run({.options = {.ranks = 3, .min_ranks = 1}, .mesh = two_by_two}, ddp::Zero1{}, adamw);
  check_mentions(small.errors, {"does not fit a world of 3 ranks"});

  const JobResult fresh = run({.options = {.ranks = 3, .min_ranks = 1, .replacements = 1},
                               .mesh = {.tensor = 2},
                               .faults = {kill({0, 1}, "between", 2)}},
                              ddp::Zero1{}, adamw);
  CHECK(fresh.status != 0);
  check_mentions(fresh.errors, {"steps are lost"});
}

struct Model {
  ddp::Parameter<float> w{{3072}};
  void visit_parameters(auto&& visit) { visit("w", w); }
};

TEST_CASE_TEMPLATE("a rebuilt trainer still starts from rank 0's values", Stage, ddp::Replicated,
                   ddp::Zero3) {
  for (const bool differ : {false, true}) {
    const JobResult job = test::on_processes({.ranks = 3, .min_ranks = 1}, [&](ddp::World& world) {
      Model model;
      std::ranges::fill(model.w.value(), differ && world.rank() > 0 ? 1.0F : 7.0F);
      ddp::Trainer trainer{model, world, Stage{}};
      const auto sevens =
          trainer.with_values([&] { return std::ranges::count(model.w.value(), 7.0F); });
      const ddp::LiveState live{trainer};
      trainer.step([](ddp::Backward& /*pass*/) { return ddp::Loss{.count = 1}; });
      if (world.rank() == 2) die();
      return sevens == 3072 ? 0 : 1;
    });
    CHECK_MESSAGE(job.status == 0, job.errors);
  }
}

TEST_CASE("a function that chooses its mesh by its world goes on below the size of the first") {
  const JobResult job = test::on_processes({.ranks = 4, .min_ranks = 1}, [](ddp::World& world) {
    const ddp::Mesh mesh{world, {.tensor = world.size() >= 3 ? 3 : 1}};
    if (world.generation() < 2 && world.rank() == 0) die();
    return 0;
  });
  CHECK_MESSAGE(job.status == 0, job.errors);
  check_mentions(job.errors, {"3 ranks and 1 spare", "going on with 2 ranks"});
}

TEST_CASE("a commit on only some ranks is an error") {
  const JobResult job = test::on_processes({.ranks = 2, .min_ranks = 1}, [](ddp::World& world) {
    Model model;
    ddp::Trainer trainer{model, world, ddp::Zero1{}};
    ddp::LiveState live{trainer};
    if (world.rank() == 0) live.commit();
    trainer.step([](ddp::Backward& /*pass*/) { return ddp::Loss{.count = 1}; });
    return 0;
  });
  check_mentions(job.errors, {"only some ranks have called commit()"});
}

TEST_CASE("memory() counts two snapshots of each shard that a rank keeps") {
  for (const std::int64_t copies : {1, 2, 3, 4}) {
    const JobResult job = test::on_processes({.ranks = 3, .min_ranks = 1}, [&](ddp::World& world) {
      Model model;
      ddp::Trainer trainer{model, world, ddp::Zero1{.copies = copies}};
      const std::int64_t before = trainer.memory().total();
      const ddp::LiveState live{trainer};
      const std::int64_t expected =
          copies == 1 ? 0 : 2 * std::min<std::int64_t>(copies, 3) * 12 * 1024;
      return trainer.memory().copies == expected && trainer.memory().total() == before + expected
                 ? 0
                 : 1;
    });
    CHECK_MESSAGE(job.status == 0, job.errors);
  }
  check_mentions(run({}, ddp::Zero1{.copies = 0}, adamw).errors, {"'copies' must be at least 1"});
}

}  // namespace
