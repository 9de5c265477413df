#include <signal.h>  // NOLINT(modernize-deprecated-headers): <csignal> need not declare POSIX.
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <stdexcept>
#include <string>
#include <string_view>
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

using namespace std::chrono_literals;
using test::check_mentions;
using test::error_of;
using test::SmallRun;

/// Resumes, and trains up to `steps` or a stop signal. Returns the step at which it began.
std::int64_t train(ddp::World& world, const ddp::CheckpointOptions& options, std::int64_t steps,
                   const std::function<void(std::int64_t)>& before_step = {}) {
  SmallRun run{world};
  ddp::Checkpoints checkpoints{options, run.trainer, run.sampler};
  checkpoints.resume();
  const std::int64_t start = run.trainer.steps();
  if (!run.is_whole_at(start)) throw std::logic_error{"the state is not that of one step"};
  while (run.trainer.steps() < steps) {
    if (before_step) before_step(run.trainer.steps());
    run.step();
    if (checkpoints.after_step().should_stop) return start;
  }
  checkpoints.finish();
  return start;
}

void damage(const std::string& file) {
  std::string bytes = test::read_file(file);
  ++bytes.back();
  test::write_file(file, bytes);
}

TEST_CASE("it saves every N steps and at the end, keeps the last K, and resumes") {
  const test::WatchedDisk disk;
  for (const bool background : {false, true}) {
    const test::Scratch scratch;
    const ddp::CheckpointOptions options{
        .directory = scratch / "run", .every_steps = 4, .keep = 3, .background = background};
    test::on_threads(3, [&](ddp::World& world) { CHECK(train(world, options, 18) == 0); });
    CHECK(test::names_in(scratch / "run") == "step-000000012 step-000000016 step-000000018");
    test::on_threads(2, [&](ddp::World& world) { CHECK(train(world, options, 20) == 18); });
    CHECK(test::names_in(scratch / "run") == "step-000000016 step-000000018 step-000000020");
  }
}

TEST_CASE("a save in the background writes the bytes that a blocking one does") {
  const test::WatchedDisk disk;
  const test::Scratch scratch;
  test::on_threads(2, [&](ddp::World& world) {
    SmallRun run{world, {1, 1001, 0, 16, 600'003}};
    run.trainer.step(run.model.adding(test::noise(1, run.model.values().size())));
    std::string text(131, 'x');
    ddp::Checkpoints checkpoints{
        {.directory = scratch.path(), .every_steps = 2}, run.trainer, text};
    text.append(test::bytes_of(test::noise(2, 100'000)));  // The snapshot has to grow.
    run.step();
    CHECK(checkpoints.after_step().saved);
    run.trainer.save(scratch / "blocking", text);
  });
  for (const std::string file :
       {"model.safetensors", "optimizer.safetensors", "extras.safetensors"}) {
    CHECK(test::same_bits(test::read_file(scratch / ("step-000000002/" + file)),
                          test::read_file(scratch / ("blocking/" + file))));
  }
}

TEST_CASE("one rank's clock makes all save") {
  const test::WatchedDisk disk;
  const test::Scratch scratch;
  test::on_threads(2, [&](ddp::World& world) {
    SmallRun run{world};
    const std::chrono::nanoseconds period = world.rank() == 1 ? 1ns : 1h;
    ddp::Checkpoints eager{{.directory = scratch / "eager", .every_time = period}, run.trainer};
    ddp::Checkpoints patient{{.directory = scratch / "patient", .every_time = 1h}, run.trainer};
    run.step();
    CHECK(eager.after_step().saved);
    CHECK(!patient.after_step().saved);
    eager.finish();
  });
  CHECK(test::names_in(scratch / "eager") == "step-000000001");
  CHECK(test::names_in(scratch / "patient").empty());
}

TEST_CASE(
    "training goes on while the disk is stuck, and the checkpoint is of the step that began it") {
  const test::Scratch scratch;
  std::atomic<bool> is_stuck = true;
  const test::WatchedDisk disk{[&](std::string_view call, const std::string& path) {
    if (call == "pwrite" && !path.ends_with(".ddp-lock")) is_stuck.wait(true);
    return 0;
  }};
  const ddp::CheckpointOptions options{.directory = scratch.path(), .every_steps = 10};
  test::on_threads(2, [&](ddp::World& world) {
    SmallRun run{world};
    ddp::Checkpoints checkpoints{options, run.trainer, run.sampler};
    while (run.trainer.steps() < 19) {
      run.step();
      CHECK(checkpoints.after_step().saved == (run.trainer.steps() == 10));
    }
    is_stuck = false;
    is_stuck.notify_all();
  });  // Without `finish`.
  test::on_threads(1, [&](ddp::World& world) { CHECK(train(world, options, 0) == 10); });
}

TEST_CASE("a failure in the background reaches every rank once, and deletes nothing") {
  const test::Scratch scratch;
  const test::WatchedDisk disk{[](std::string_view call, const std::string& path) {
    return call == "pwrite" && path.find("step-000000002") != std::string::npos ? ENOSPC : 0;
  }};
  test::on_threads(2, [&](ddp::World& world) {
    SmallRun run{world};
    ddp::Checkpoints checkpoints{{.directory = scratch.path(), .every_steps = 1, .keep = 1},
                                 run.trainer};
    for (int i = 0; i < 2; ++i) {
      run.step();
      CHECK(checkpoints.after_step().saved);
    }
    run.step();
    check_mentions(error_of([&] { static_cast<void>(checkpoints.after_step()); }),
                   {"step-000000002", "No space left"});
    CHECK(!test::names_in(scratch / "step-000000001").empty());
    checkpoints.finish();
  });
  CHECK(test::names_in(scratch.path()) == "step-000000003");
}

/// Leaves steps 10 and 20, and returns the options that saved them.
ddp::CheckpointOptions save_two_and_damage_last(const test::Scratch& scratch) {
  ddp::CheckpointOptions options{.directory = scratch.path(), .every_steps = 10, .keep = 2};
  test::on_threads(2, [&](ddp::World& world) { train(world, options, 20); });
  damage(scratch / "step-000000020/optimizer.safetensors");
  return options;
}

TEST_CASE("a damaged checkpoint is passed over with a warning, and does not count as kept") {
  const test::WatchedDisk disk;
  const test::Scratch scratch;
  save_two_and_damage_last(scratch);
  const test::CapturedErrors errors;
  test::on_threads(3, [&](ddp::World& world) {
    CHECK(train(world, {.directory = scratch.path(), .keep = 2}, 21) == 10);
  });
  const std::string warning = errors.text();
  check_mentions(warning, {"ddp: warning:", "step-000000020/optimizer.safetensors' is damaged"});
  CHECK(std::ranges::count(warning, '\n') == 1);
  CHECK(test::names_in(scratch.path()).starts_with("step-000000010"));
}

TEST_CASE("a damaged checkpoint that has been saved anew counts as kept again") {
  const test::WatchedDisk disk;
  const test::Scratch scratch;
  const ddp::CheckpointOptions options = save_two_and_damage_last(scratch);
  const test::CapturedErrors errors;
  test::on_threads(2, [&](ddp::World& world) { CHECK(train(world, options, 30) == 10); });
  CHECK(test::names_in(scratch.path()).starts_with("step-000000020"));
}

TEST_CASE("it never starts afresh over checkpoints that it cannot use") {
  const test::WatchedDisk disk;
  const test::Scratch scratch;
  const ddp::CheckpointOptions options{.directory = scratch.path(), .every_steps = 1};
  const auto resume = [&](ddp::World& world) { train(world, options, 2); };
  test::on_threads(1, resume);
  test::on_threads(2, [&](ddp::World& world) {
    SmallRun other{world, {4}};
    ddp::Checkpoints checkpoints{options, other.trainer};
    check_mentions(error_of([&] { checkpoints.resume(); }), {"step-000000002", "'0.w' is F32 [3]"});
    check_mentions(error_of([&] { checkpoints.save(); }), {"holds checkpoints already"});
    check_mentions(error_of([&] { static_cast<void>(checkpoints.after_step()); }),
                   {"resume() first"});
    check_mentions(error_of([&] { other.trainer.load(scratch.path()); }),
                   {"such as 'step-", "resume()"});
  });

  test::write_file(scratch / "step-000000009/ddp-checkpoint.json", R"({"version": 2})");
  test::check_all_throw(2, resume, {"step-000000009", "has version 2"});
  std::filesystem::remove_all(scratch / "step-000000009");

  std::filesystem::create_directory_symlink("step-000000008", scratch / "step-000000008");
  test::check_all_throw(2, resume, {"step-000000008", "symbolic links"});
  std::filesystem::remove(scratch / "step-000000008");

  std::filesystem::create_directory(scratch / "links");
  std::filesystem::create_directory_symlink("/absent/volume", scratch / "links/step-000000001");
  const test::CapturedErrors warnings;
  test::check_all_throw(
      1, [&](ddp::World& world) { train(world, {.directory = scratch / "links"}, 2); },
      {"no checkpoint in"});

  damage(scratch / "step-000000001/model.safetensors");
  damage(scratch / "step-000000002/model.safetensors");
  test::check_all_throw(2, resume,
                        {"no checkpoint in", "is sound", "step-000000002/model.safetensors"});
}

TEST_CASE(
    "after going back to an earlier checkpoint it saves again, and sets the later ones aside") {
  const test::WatchedDisk disk;
  const test::Scratch scratch;
  const test::CapturedErrors warnings;
  test::on_threads(2, [&](ddp::World& world) {
    SmallRun run{world};
    ddp::Checkpoints checkpoints{{.directory = scratch.path(), .every_steps = 10, .keep = 9},
                                 run.trainer};
    const auto count_saves_up_to = [&](std::int64_t steps) {
      int saves = 0;
      for (; run.trainer.steps() < steps; saves += checkpoints.after_step().saved ? 1 : 0)
        run.step();
      checkpoints.finish();
      return saves;
    };
    CHECK(count_saves_up_to(40) == 4);
    run.trainer.load(scratch / "step-000000010");
    CHECK(count_saves_up_to(20) == 1);
    run.model.value(1)[0] = 5;
    run.trainer.values_changed();
    checkpoints.finish();
  });
  CHECK(test::names_in(scratch.path()) ==
        "step-000000010 step-000000020 step-000000020-abandoned step-000000030-abandoned "
        "step-000000040-abandoned");
  CHECK(test::stored_bytes(scratch / "step-000000020/model.safetensors", "1.w") ==
        test::bytes_of(std::vector<float>{5, -20}));
  check_mentions(warnings.text(), {"gone back before step 40"});
}

TEST_CASE("it deletes only what it wrote") {
  const test::WatchedDisk disk;
  const test::Scratch scratch;
  const ddp::CheckpointOptions options{.directory = scratch / "run", .every_steps = 1, .keep = 1};
  test::on_threads(1, [&](ddp::World& world) {
    train(world, {.directory = scratch / "elsewhere"}, 2);
    train(world, options, 4);
    SmallRun{world}.trainer.save(scratch / "run/step-000000001");
    std::filesystem::create_directory_symlink(scratch / "elsewhere/step-000000002",
                                              scratch / "run/step-000000002");
    std::filesystem::copy(scratch / "run/step-000000004", scratch / "run/step-000000004-best");
    test::write_file(scratch / "run/step-000000003/model.safetensors", "mine");
    test::write_file(scratch / "run/step-000000004/notes.txt", "mine");
    test::write_file(scratch / "run/step-000000009", "mine");
    train(world, options, 7);
  });
  CHECK(test::names_in(scratch / "run") ==
        "step-000000001 step-000000002 step-000000003 step-000000004 step-000000004-best "
        "step-000000007 step-000000009");
  CHECK(test::names_in(scratch / "run/step-000000004") == "notes.txt");
  for (const char* kept : {"run/step-000000001", "run/step-000000002", "run/step-000000003",
                           "run/step-000000004-best"}) {
    CHECK(test::names_in(scratch / kept).find("model.safetensors") != std::string::npos);
  }
}

TEST_CASE("it does not start afresh inside a checkpoint") {
  const test::Scratch scratch;
  test::on_threads(2, [&](ddp::World& world) {
    SmallRun run{world};
    run.trainer.save(scratch.path());
    ddp::Checkpoints checkpoints{{.directory = scratch.path()}, run.trainer};
    check_mentions(error_of([&] { checkpoints.resume(); }), {"is itself a checkpoint"});
  });
}

TEST_CASE("bad options are refused at once") {
  const test::Scratch scratch;
  test::write_file(scratch / "file", "");
  const auto refused = [](const ddp::CheckpointOptions& options, std::string_view part) {
    test::check_all_throw(2, [&](ddp::World& world) { train(world, options, 1); }, {part});
  };
  refused({}, "is not a path");
  refused({.directory = scratch / "file"}, "Not a directory");
  refused({.directory = scratch.path(), .keep = 0}, "'keep' must be at least 1");
  refused({.directory = scratch.path(), .every_steps = -1}, "'every_steps'");
  refused({.directory = scratch.path(), .every_time = -1s}, "'every_time'");
}

TEST_CASE("a stop signal to one rank makes all save at the same step and end cleanly") {
  const test::WatchedDisk disk;
  for (const int signal : {SIGTERM, SIGUSR1}) {
    const test::Scratch scratch;
    const auto [status, errors] =
        test::on_processes({.ranks = 3, .max_restarts = 1}, [&](ddp::World& world) {
          train(world, {.directory = scratch.path(), .every_steps = 5}, 50,
                [&](std::int64_t steps) {
                  if (world.rank() == 2 && steps == 6) ::kill(::getpid(), signal);
                });
          return ::kill(::getpid(), signal);  // A second one does no harm.
        });
    CHECK(status == 0);
    CHECK(errors.empty());
    CHECK(test::names_in(scratch.path()) == "step-000000005 step-000000007");
  }
}

TEST_CASE("the launcher passes a stop signal on, and does not restart a job that it has ended") {
  const test::WatchedDisk disk;
  const test::Scratch scratch;
  const auto within_a_process = [](const std::function<void(ddp::World&)>& body) {
    return test::on_processes({}, [&](ddp::World& /*outer*/) {
      const int status = ddp::launch({.ranks = 2, .max_restarts = 5}, body);
      return ddp::was_given_notice() ? status : 1;
    });
  };
  const test::JobResult managed = within_a_process([&](ddp::World& world) {
    train(world, {.directory = scratch.path()}, 1'000'000, [&](std::int64_t steps) {
      if (world.rank() == 0 && steps == 3) ::kill(::getppid(), SIGTERM);
    });
  });
  CHECK(managed.status == 0);
  CHECK(test::names_in(scratch.path()).starts_with("step-0000"));

  const test::JobResult unmanaged = within_a_process([](ddp::World& world) {
    if (world.rank() == 0) ::kill(::getppid(), SIGTERM);
    ::pause();
  });
  CHECK(unmanaged.status == 128 + SIGTERM);
  CHECK(unmanaged.errors.find("restarting") == std::string::npos);
}

TEST_CASE("a stop signal that comes after the last step is put off, and not lost") {
  const test::WatchedDisk disk;
  const test::Scratch scratch;
  const test::JobResult job = test::on_processes({}, [&](ddp::World& world) {
    SmallRun run{world};
    ddp::Checkpoints checkpoints{{.directory = scratch.path()}, run.trainer};
    ::kill(::getpid(), SIGTERM);
    checkpoints.finish();
    return 0;
  });
  CHECK(job.status == 128 + SIGTERM);
  CHECK(test::names_in(scratch.path()) == "step-000000000");
}

TEST_CASE("the program's own handler is still called, and is back afterwards") {
  static std::atomic<int> calls = 0;
  const test::Scratch scratch;
  const auto handler = +[](int /*signal*/) { ++calls; };
  const auto previous = ::signal(SIGUSR1, handler);
  test::on_threads(1, [&](ddp::World& world) {
    SmallRun run{world};
    const ddp::Checkpoints checkpoints{{.directory = scratch.path()}, run.trainer};
    CHECK(::raise(SIGUSR1) == 0);
  });
  CHECK(calls == 1);
  CHECK(::signal(SIGUSR1, previous) == handler);
}

}  // namespace
