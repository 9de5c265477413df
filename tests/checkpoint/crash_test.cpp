// Kills and full disks at every write of a save, and ranks that race to commit it.
#include <algorithm>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <latch>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/ddp.hpp"

#include "tests/checkpoint/disk.hpp"
#include "tests/checkpoint/small_run.hpp"
#include "tests/support/checks.hpp"
#include "tests/support/files.hpp"
#include "tests/support/ranks.hpp"

namespace {

using test::SmallRun;

constexpr std::string_view four_files =
    "ddp-checkpoint.json extras.safetensors model.safetensors optimizer.safetensors";

/// Kills the process just before its `number`th change to the disk, from 0.
test::DiskHook kill_at(int number) {
  return [left = std::make_shared<std::atomic<int>>(number)](auto /*call*/, const auto& /*path*/) {
    return (*left)-- == 0 ? std::raise(SIGKILL) : 0;
  };
}

/// The step at which a fresh job finds a checkpoint, which must be whole.
std::int64_t step_in(const std::string& directory) {
  std::int64_t found = 0;
  test::on_threads(1, [&](ddp::World& world) {
    SmallRun run{world};
    run.trainer.load(directory, run.sampler);
    found = run.trainer.steps();
    CHECK(run.is_whole_at(found));
  });
  return found;
}

TEST_CASE("a kill at any write leaves the old checkpoint or the new, and the next save tidies up") {
  const test::WatchedDisk disk;
  std::vector<std::int64_t> outcomes;
  for (int status = 1; status != 0;) {
    const test::Scratch scratch;
    const auto save_twice = [&](ddp::World& world) {
      SmallRun run{world};
      run.run_to(10);
      run.trainer.save(scratch.path(), run.sampler);
      run.run_to(20);
      const test::WatchedDisk deadly{kill_at(static_cast<int>(outcomes.size()))};
      run.trainer.save(scratch.path(), run.sampler);
      return 0;
    };
    status = test::on_processes({.ranks = 1}, save_twice).status;
    outcomes.push_back(step_in(scratch.path()));

    test::on_threads(1, [&](ddp::World& world) {
      SmallRun run{world};
      run.trainer.save(scratch.path(), run.sampler);
    });
    CHECK(test::names_in(scratch.path()) == four_files);
    CHECK(step_in(scratch.path()) == 0);
  }
  CHECK(std::ranges::is_sorted(outcomes));
  CHECK(std::ranges::count(outcomes, 10) > 10);
  CHECK(std::ranges::count(outcomes, 20) > 5);
}

TEST_CASE("after a kill in the save of step 20, every rank resumes from step 10 with a warning") {
  const test::WatchedDisk disk;
  int fallbacks = 0;
  for (int number = 0, status = 1; status != 0; ++number) {
    CAPTURE(number);
    const test::Scratch scratch;
    const ddp::CheckpointOptions options{.directory = scratch.path(), .every_steps = 10, .keep = 1};
    const auto train = [&](ddp::World& world) {
      SmallRun run{world};
      std::optional<test::WatchedDisk> deadly;
      ddp::Checkpoints checkpoints{options, run.trainer, run.sampler};
      run.run_to(10);
      checkpoints.save();
      run.run_to(20);
      deadly.emplace(kill_at(number));
      static_cast<void>(checkpoints.after_step());
      checkpoints.finish();
      return 0;
    };
    status = test::on_processes({.ranks = 2}, train).status;
    const bool has_begun = test::names_in(scratch.path()).ends_with("20");

    const test::CapturedErrors errors;
    std::atomic<std::int64_t> steps = 0;
    test::on_threads(3, [&](ddp::World& world) {
      SmallRun run{world};
      ddp::Checkpoints checkpoints{options, run.trainer, run.sampler};
      CHECK(checkpoints.resume());
      CHECK(run.is_whole_at(world.broadcast(run.trainer.steps())));
      steps = run.trainer.steps();
      run.run_to(30);
      checkpoints.finish();
    });
    CHECK((steps == 10 || steps == 20));
    if (steps == 10 && has_begun) {
      test::check_mentions(errors.text(),
                           {"warning", "step-000000020/ddp-checkpoint.json", "cut short"});
      ++fallbacks;
    }
    CHECK(test::names_in(scratch.path()) == "step-000000030");
  }
  CHECK(fallbacks > 5);
}

TEST_CASE("a disk that is full at any write fails the save on every rank, and nothing else") {
  const test::WatchedDisk disk;
  const test::Scratch scratch;
  std::atomic<int> left = -1;
  const test::WatchedDisk filling{[&](std::string_view call, const std::string& /*path*/) {
    return call != "unlink" && call != "rmdir" && left-- == 0 ? ENOSPC : 0;
  }};
  test::on_threads(2, [&](ddp::World& world) {
    SmallRun run{world};
    int failures = 0;
    for (;; ++failures) {
      run.trainer.save(scratch.path(), run.sampler);
      run.step();
      if (world.rank() == 0) left = failures;
      const std::string error =
          test::error_of([&] { run.trainer.save(scratch.path(), run.sampler); });
      if (error == "no error") break;
      test::check_mentions(error, {"No space left", scratch.path()});
      CHECK(test::names_in(scratch.path()).find("saving") == std::string::npos);
      const std::int64_t saved = step_in(scratch.path());
      CHECK((saved == run.trainer.steps() - 1 || saved == run.trainer.steps()));
    }
    CHECK(failures > 20);
  });
}

TEST_CASE("every file is on the disk before the commit, and the commit before save returns") {
  const test::Scratch scratch;
  std::vector<std::string> log;
  const test::WatchedDisk disk{[&](std::string_view call, const std::string& path) {
    const std::string name = path.substr(path.rfind('/') + 1);
    log.push_back(std::string{call} + " " + (name.starts_with(".ddp-saving") ? "staging" : name));
    return 0;
  }};
  test::on_threads(1, [&](ddp::World& world) {
    SmallRun run{world};
    run.trainer.save(scratch / "parent/run", run.sampler);
  });
  const auto last = [&](const std::string& event) {
    const auto found = std::find(log.rbegin(), log.rend(), event);
    CHECK_MESSAGE(found != log.rend(), event);
    return log.rend() - found;
  };
  for (const std::string file : {"model.safetensors", "optimizer.safetensors", "extras.safetensors",
                                 "ddp-checkpoint.json"}) {
    CHECK(last("pwrite " + file) < last("fsync " + file));
    CHECK(last("fsync " + file) < last("fsync staging"));
    CHECK(last("rename " + file) < last("fsync run"));
  }
  CHECK(last("mkdir run") < last("fsync parent"));
  CHECK(last("fsync staging") < last("rename .ddp-committed"));
  CHECK(log.at(static_cast<std::size_t>(last("rename .ddp-committed"))) == "fsync run");
}

/// For a hook: makes each of two ranks find both receipts.
void show_receipts_together(std::string_view call, const std::string& path, std::latch& both) {
  if (call != "rename" || !(path.ends_with("receipt-0") || path.ends_with("receipt-1"))) return;
  std::filesystem::copy_file(path + ".draft", path);
  both.arrive_and_wait();
}

void save_step_4_on_two_ranks(const std::string& directory) {
  test::on_threads(2, [&](ddp::World& world) {
    SmallRun run{world};
    run.run_to(4);
    run.trainer.save(directory, run.sampler);
  });
  CHECK(test::names_in(directory) == four_files);
  CHECK(step_in(directory) == 4);
}

TEST_CASE("of two ranks that find all receipts one commits, however late the other's claim comes") {
  const test::Scratch scratch;
  std::latch both_have_receipts{2};
  std::latch has_committed{1};
  std::atomic<int> claims = 0;
  std::atomic<int> manifests = 0;
  const test::WatchedDisk disk{[&](std::string_view call, const std::string& path) {
    show_receipts_together(call, path, both_have_receipts);
    if (call == "rename" && path.ends_with(".taken") && ++claims == 1) has_committed.wait();
    if (call == "fsync" && path.ends_with("ddp-checkpoint.json")) ++manifests;
    if (call == "rmdir" && path.ends_with(".ddp-committed")) has_committed.count_down();
    return 0;
  }};
  save_step_4_on_two_ranks(scratch.path());
  CHECK(claims == 2);
  CHECK(manifests == 1);
}

TEST_CASE("if the file system hides the receipts for a while, rank 0 commits once all have met") {
  const test::Scratch scratch;
  std::latch both_have_receipts{2};
  std::atomic<int> claims = 0;
  const test::WatchedDisk disk{[&](std::string_view call, const std::string& path) {
    show_receipts_together(call, path, both_have_receipts);
    return call == "rename" && path.ends_with(".taken") && ++claims <= 2 ? ESTALE : 0;
  }};
  save_step_4_on_two_ranks(scratch.path());
  CHECK(claims == 3);
}

TEST_CASE("an export that fails leaves the earlier file, and no other") {
  const test::Scratch scratch;
  test::write_file(scratch / "weights", "earlier");
  const test::WatchedDisk full{[](std::string_view call, const std::string& /*path*/) {
    return call == "fsync" ? ENOSPC : 0;
  }};
  test::check_all_throw(
      2, [&](ddp::World& world) { SmallRun{world}.trainer.export_weights(scratch / "weights"); },
      {"cannot export to", "weights", "No space left"});
  CHECK(test::names_in(scratch.path()) == "weights");
  CHECK(test::read_file(scratch / "weights") == "earlier");
}

}  // namespace
