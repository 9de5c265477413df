// What a checkpoint holds beside the trainer.
#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/ddp.hpp"

#include "tests/checkpoint/disk.hpp"
#include "tests/checkpoint/small_run.hpp"
#include "tests/support/checks.hpp"
#include "tests/support/files.hpp"
#include "tests/support/noise.hpp"
#include "tests/support/ranks.hpp"

namespace {

using test::SmallRun;

enum class Phase : std::uint8_t { warm, cool };

struct Note {
  std::string text;
  double loss = 0;

  friend bool operator==(const Note&, const Note&) = default;
};

void visit_state(Note& note, ddp::StateVisitor& visit) {
  visit("text", note.text);
  visit("loss", note.loss);
}

struct Everything {
  bool flag = false;
  Phase phase = Phase::warm;
  ddp::Count count = 0;
  long double precise = 0;
  std::array<ddp::bfloat16, 2> halves{};
  std::vector<std::int16_t> history;
  std::vector<Note> notes;
  std::optional<Note> best;
  std::optional<int> budget = 3;
  std::mt19937 engine{1};  // NOLINT(cert-msc32-c, cert-msc51-cpp)
  std::normal_distribution<double> normal;

  void visit_state(auto&& visit) {
    visit("flag", flag);
    visit("phase", phase);
    visit("count", count);
    visit("precise", precise);
    visit("halves", halves);
    visit("history", history);
    visit("notes", notes);
    visit("best", best);
    visit("budget", budget);
    visit("engine", engine);
    visit("normal", normal);
  }

  void live_a_little() {
    flag = true;
    phase = Phase::cool;
    count = std::int64_t{1} << 40U;
    precise = 1 + 0x1p-60L;
    halves = {1.5, -3};
    history = {3, -1, 4};
    notes = {{"\"狐\"\n", 2.5}, {"", 1}, {std::string{"a\0\xff", 3}, 0}};
    best = notes.front();
    budget.reset();
    normal(engine);  // It keeps a second number for the next call.
  }

  friend bool operator==(const Everything&, const Everything&) = default;
};

TEST_CASE("extras of every form come back, and vectors take their saved length") {
  const test::WatchedDisk disk;
  const test::Scratch scratch;
  const std::string directory = scratch / "a 狐 [1]\n/run/";
  test::on_threads(2, [&](ddp::World& world) {
    SmallRun run{world};
    Everything saved;
    saved.live_a_little();
    run.trainer.save(directory, std::as_const(saved), 7);
    for (const std::size_t notes : {0U, 5U}) {
      Everything loaded;
      loaded.notes.resize(notes);
      int number = 0;
      run.trainer.load(directory, loaded, number);
      CHECK(loaded == saved);
      CHECK(number == 7);
    }
  });
}

TEST_CASE("a model is an extra, and the last extras may be left out of a load") {
  const test::WatchedDisk disk;
  const test::Scratch scratch;
  // Large enough for the ranks to split it.
  const std::vector<float> values = test::noise(1, 900'001);
  test::on_threads(3, [&](ddp::World& world) {
    SmallRun run{world};
    test::Tensors<float> average{{values.size(), 2}};
    test::write(average.value(0), values);
    run.run_to(3);
    run.trainer.save(scratch.path(), average, run.sampler);

    test::Tensors<float> loaded{{values.size(), 2}};
    run.trainer.load(scratch.path(), loaded);
    CHECK(test::same_bits(loaded.value(0), values));
    run.step();
    run.trainer.load(scratch.path());
    CHECK(run.trainer.steps() == 3);
  });
  CHECK(test::stored_bytes(scratch / "extras.safetensors", "0.0.w").size() == 4 * values.size());
}

struct Average {
  ddp::Parameter<float> w{{2}};
  int count = 0;

  void visit_parameters(auto&& visit) { visit("w", w); }
  void visit_state(auto&& visit) { visit("count", count); }
};

TEST_CASE("a model that has other state too keeps both") {
  const test::WatchedDisk disk;
  const test::Scratch scratch;
  test::on_threads(1, [&](ddp::World& world) {
    SmallRun run{world};
    Average saved{.count = 4};
    saved.w.value()[1] = 3;
    run.trainer.save(scratch.path(), saved);
    Average loaded;
    run.trainer.load(scratch.path(), loaded);
    CHECK(loaded.w.value()[1] == 3);
    CHECK(loaded.count == 4);
  });
}

TEST_CASE("an extra that differs between ranks needs per_rank, and then the same world size") {
  const test::WatchedDisk disk;
  const test::Scratch scratch;
  test::on_threads(3, [&](ddp::World& world) {
    SmallRun run{world};
    Note own{"shared", world.rank() == 2 ? 1.0 : 0.0};
    test::check_mentions(test::error_of([&] { run.trainer.save(scratch.path(), own); }),
                         {"'0.loss' differs", "ddp::per_rank", "rank 2"});
    own.text.assign(static_cast<std::size_t>(world.rank()), 'x');
    run.trainer.save(scratch.path(), run.sampler, ddp::per_rank(own));
    Note loaded;
    run.trainer.load(scratch.path(), run.sampler, ddp::per_rank(loaded));
    CHECK(loaded == own);
  });
  test::on_threads(2, [&](ddp::World& world) {
    SmallRun run{world};
    Note loaded;
    test::check_mentions(test::error_of([&] {
                           run.trainer.load(scratch.path(), run.sampler, ddp::per_rank(loaded));
                         }),
                         {"'1.text@rank0'", "3 saved", "there are 2"});
    run.trainer.load(scratch.path(), run.sampler);
  });
}

TEST_CASE(
    "a rate and a batch size that were changed on the way come back, unless others are asked for") {
  const test::WatchedDisk disk;
  const test::Scratch scratch;
  test::on_threads(1, [&](ddp::World& world) {
    SmallRun run{world};
    run.trainer.optimizer().lr = 0.25;
    run.sampler.set_global_batch(8);
    run.trainer.save(scratch.path(), run.sampler);

    SmallRun same{world};
    same.trainer.load(scratch.path(), same.sampler);
    CHECK(same.trainer.optimizer().lr == 0.25);
    CHECK(same.sampler.global_batch() == 8);

    test::Tensors<float> model{{3, 2}};
    ddp::Trainer trainer{model, world, ddp::Sgd{.lr = 3}};
    ddp::Sampler sampler{world, {.samples = 100, .global_batch = 5, .shuffle = false}};
    trainer.load(scratch.path(), sampler);
    CHECK(trainer.optimizer().lr == 3);
    CHECK(sampler.global_batch() == 5);
  });
}

struct CountingSchedule {
  using Role = ddp::role::Schedule;

  std::shared_ptr<int> plateaus = std::make_shared<int>();

  [[nodiscard]] double factor(std::int64_t /*steps*/) const { return 1.0 / (1 + *plateaus); }
  void visit_state(auto&& visit) const { visit("plateaus", *plateaus); }
};

TEST_CASE("a policy's own state is part of the checkpoint") {
  const test::WatchedDisk disk;
  const test::Scratch scratch;
  test::on_threads(1, [&](ddp::World& world) {
    test::Tensors<float> model{{1}};
    const CountingSchedule schedule;
    ddp::Trainer trainer{model, world, ddp::Sgd{.lr = 1}, schedule};
    *schedule.plateaus = 3;
    trainer.save(scratch.path());
    *schedule.plateaus = 0;
    trainer.load(scratch.path());
    CHECK(trainer.step(model.adding({1})).lr == 0.25);
  });
}

/// Trains with dropout and a prefetching loader, five steps to an epoch.
struct DropoutRun {
  using Ids = std::vector<std::int64_t>;

  explicit DropoutRun(ddp::World& world)
      : trainer{model, world, ddp::Sgd{.lr = 1, .momentum = 0.5}},
        sampler{world, {.samples = 20, .global_batch = 4}} {}

  /// Returns the samples that it saw.
  Ids run_to(std::int64_t steps) {
    Ids seen;
    while (trainer.steps() < steps) {
      for (const std::int64_t id : loader.next()) {
        std::mt19937_64 random{ddp::derive_seed(1, trainer.steps(), id)};
        std::vector<float> gradient = test::whole_noise(id, 8);
        for (float& x : gradient) x *= static_cast<float>(random() % 2);
        trainer.accumulate(model.adding(gradient));
        seen.push_back(id);
      }
      trainer.step();
    }
    return seen;
  }

  test::Tensors<float> model{{5, 3}};
  ddp::Trainer<test::Tensors<float>, ddp::Sgd> trainer;
  ddp::Sampler sampler;
  ddp::Loader<Ids (*)(const Ids&)> loader{
      sampler, [](const Ids& ids) { return ids; }, {.prefetch = 6, .threads = 2}};
};

TEST_CASE(
    "a run with prefetching and dropout resumes with the samples and the bits of an unbroken one") {
  const test::WatchedDisk disk;
  const test::Scratch scratch;
  std::vector<float> unbroken;
  test::on_threads(2, [&](ddp::World& world) {
    DropoutRun run{world};
    run.run_to(7);
    run.trainer.save(scratch.path(), run.loader);
    const DropoutRun::Ids rest = run.run_to(16);
    if (world.rank() == 0) unbroken = run.model.values();

    run.trainer.load(scratch.path(), run.sampler);  // The loader has fetched beyond step 16.
    CHECK(run.sampler.epoch() == 1);
    CHECK(run.run_to(16) == rest);
  });
  test::on_threads(3, [&](ddp::World& world) {
    DropoutRun run{world};
    run.trainer.load(scratch.path(), run.loader);
    run.run_to(16);
    CHECK(test::same_bits(run.model.values(), unbroken));
  });
}

TEST_CASE("each sample is in one update when a job goes from three ranks to two") {
  const test::WatchedDisk disk;
  const test::Scratch scratch;
  std::array<std::atomic<int>, 24> uses{};
  for (const int ranks : {3, 2}) {
    test::on_threads(ranks, [&](ddp::World& world) {
      SmallRun run{world};
      ddp::Sampler sampler{world, {.samples = 24, .global_batch = 6}};
      if (ranks == 2) run.trainer.load(scratch.path(), sampler);
      for (int step = 0; step < 2; ++step) {
        for (const std::int64_t id : sampler.next()) ++uses.at(static_cast<std::size_t>(id));
      }
      run.trainer.save(scratch.path(), sampler);
    });
  }
  CHECK(std::ranges::all_of(uses, [](const std::atomic<int>& count) { return count == 1; }));
}

}  // namespace
