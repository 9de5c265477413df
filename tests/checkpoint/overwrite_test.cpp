// Saves that could damage, replace or expose something.
#include <atomic>
#include <chrono>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/ddp.hpp"

#include "tests/checkpoint/disk.hpp"
#include "tests/checkpoint/small_run.hpp"
#include "tests/support/checks.hpp"
#include "tests/support/files.hpp"
#include "tests/support/ranks.hpp"

namespace {

namespace fs = std::filesystem;
using test::check_mentions;
using test::error_of;
using test::SmallRun;

/// Holds rank 1's writes back, so that any padding of theirs falls on rank 0's bytes.
test::DiskHook slow_on(const std::atomic<std::thread::id>& thread) {
  return [&](std::string_view call, const std::string& /*path*/) {
    if (call == "pwrite" && std::this_thread::get_id() == thread)
      std::this_thread::sleep_for(std::chrono::milliseconds{20});
    return 0;
  };
}

TEST_CASE("hosts that share NFS write sound files, and a damaged one replaces nothing") {
  const test::Scratch scratch;
  std::atomic<std::thread::id> second;
  const test::WatchedDisk disk{slow_on(second)};
  for (const bool forgets_sizes : {false, true}) {
    const test::EmulatedNfs nfs{forgets_sizes};
    test::on_threads(2, [&](ddp::World& world) {
      if (world.rank() == 1) second = std::this_thread::get_id();
      SmallRun run{world, {1500, 1500}};
      ddp::Checkpoints checkpoints{
          {.directory = scratch / "run", .keep = 1}, run.trainer, run.sampler};
      CHECK(checkpoints.resume() == forgets_sizes);
      CHECK(run.is_whole_at(forgets_sizes ? 1 : 0));
      run.step();
      check_mentions(error_of([&] { checkpoints.save(); }),
                     {forgets_sizes ? "is damaged" : "no error"});
      check_mentions(error_of([&] { run.trainer.export_weights(scratch / "weights"); }),
                     {forgets_sizes ? "does not hold what the ranks have written" : "no error"});
    });
    CHECK(test::names_in(scratch / "run").starts_with("step-000000001"));
    test::Tensors exported{{1500, 1500}};
    ddp::import_weights(exported, scratch / "weights");
    CHECK(exported.values() == std::vector<float>(3000, -1));
  }
}

TEST_CASE("a second job is refused a directory, until the first has ended") {
  const test::Scratch scratch;
  const auto start_job = [&](const std::function<void()>& meanwhile) {
    return error_of([&] {
      test::on_threads(1, [&](ddp::World& world) {
        SmallRun run{world};
        const ddp::Checkpoints checkpoints{{.directory = scratch.path()}, run.trainer};
        meanwhile();
      });
    });
  };
  const auto nothing = [] {};
  CHECK(start_job([&] { check_mentions(start_job(nothing), {"another job is using it"}); }) ==
        "no error");
  CHECK(start_job(nothing) == "no error");
  CHECK(test::names_in(scratch.path()).empty());
}

TEST_CASE("a run that has gone back keeps the checkpoint that it comes past") {
  const test::Scratch scratch;
  const test::CapturedErrors quiet;
  test::on_threads(2, [&](ddp::World& world) {
    SmallRun run{world};
    ddp::Checkpoints checkpoints{
        {.directory = scratch.path(), .every_steps = 10, .background = false},
        run.trainer,
        run.sampler};
    const auto run_to_20 = [&] {
      while (run.trainer.steps() < 20) {
        run.step();
        static_cast<void>(checkpoints.after_step());
      }
    };
    run_to_20();
    run.trainer.load(scratch / "step-000000010", run.sampler);
    run.trainer.optimizer().lr = 0;
    run_to_20();
    checkpoints.save();
    run.trainer.load(scratch / "step-000000020-abandoned", run.sampler);
    CHECK(run.is_whole_at(20));
  });
  CHECK(test::names_in(scratch.path()) == "step-000000010 step-000000020 step-000000020-abandoned");
}

TEST_CASE("a file that is replaced keeps its permissions, and a link its target") {
  const test::Scratch scratch;
  constexpr fs::perms own = fs::perms::owner_read | fs::perms::owner_write;
  test::on_threads(2, [&](ddp::World& world) {
    SmallRun run{world};
    const auto on_rank_0 = [&](const auto& action) {
      if (world.rank() == 0) action();
      world.barrier();
    };
    run.trainer.save(scratch / "all");
    run.trainer.export_weights(scratch / "target");
    on_rank_0([&] {
      for (const char* name : {"target", "all/model.safetensors", "all/ddp-checkpoint.json"})
        fs::permissions(scratch / name, own);
      fs::create_symlink("target", scratch / "link");
    });
    run.step();
    run.trainer.save(scratch / "all");
    run.trainer.export_weights(scratch / "link");
    on_rank_0([&] {
      for (const char* name : {"target", "all/model.safetensors", "all/ddp-checkpoint.json"})
        CHECK(fs::status(scratch / name).permissions() == own);
      fs::rename(scratch / "all/model.safetensors", scratch / "moved");
      fs::create_symlink("../moved", scratch / "all/model.safetensors");
    });
    check_mentions(error_of([&] { run.trainer.save(scratch / "all"); }),
                   {"model.safetensors' is a link"});
  });
  CHECK(fs::is_symlink(scratch / "link"));
  CHECK(test::stored_bytes(scratch / "target", "1.w") == test::bytes_of(std::vector{-1.0F, -1.0F}));
}

TEST_CASE("two jobs may add to one file of metrics, and no observer writes into other data") {
  const test::Scratch scratch;
  test::write_file(scratch / "data", "To be");
  test::on_threads(1, [&](ddp::World& world) {
    ddp::JsonLines first{world, scratch / "metrics"};
    ddp::JsonLines second{world, scratch / "metrics"};
    first.log(1, "a", 1);
    second.log(1, "b", 2);
    check_mentions(error_of([&] { ddp::Trace{world, scratch / "metrics"}; }),
                   {"holds something else"});
    check_mentions(error_of([&] { ddp::JsonLines{world, scratch / "data"}; }),
                   {"holds something else"});
  });
  CHECK(test::read_file(scratch / "metrics") == "{\"step\":1,\"a\":1}\n{\"step\":1,\"b\":2}\n");
  CHECK(test::read_file(scratch / "data") == "To be");
}

TEST_CASE("a save reads no more when many checkpoints are kept") {
  const test::WatchedDisk disk;
  const test::Scratch scratch;
  test::on_threads(1, [&](ddp::World& world) {
    SmallRun run{world};
    ddp::Checkpoints checkpoints{{.directory = scratch.path(), .keep = 1000}, run.trainer};
    std::vector<long> reads;
    while (reads.size() < 150) {
      run.step();
      const long before = test::count_reads();
      checkpoints.save();
      reads.push_back(test::count_reads() - before);
    }
    CHECK(reads[3] > 0);
    CHECK(reads.back() == reads[3]);
  });
}

}  // namespace
