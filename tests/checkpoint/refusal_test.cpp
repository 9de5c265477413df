// Checkpoints that are damaged, newer, or of something else.
#include <sys/stat.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <random>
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

using test::check_mentions;
using test::error_of;
using test::SmallRun;

void save_step_3(const std::string& directory) {
  test::on_threads(2, [&](ddp::World& world) {
    SmallRun run{world};
    run.run_to(3);
    run.trainer.save(directory, run.sampler);
  });
}

/// The load must fail on every rank, and leave a trainer that goes on from where it was.
void check_refused(const std::string& directory, std::initializer_list<std::string_view> parts) {
  test::on_threads(2, [&](ddp::World& world) {
    SmallRun run{world};
    run.step();
    check_mentions(error_of([&] { run.trainer.load(directory, run.sampler); }), parts);
    run.step();
    CHECK(run.is_whole_at(2));
  });
}

void replace_in(const std::string& file, std::string_view from, std::string_view to) {
  std::string text = test::read_file(file);
  REQUIRE(text.find(from) != std::string::npos);
  test::write_file(file, text.replace(text.find(from), from.size(), to));
}

TEST_CASE("a change to any byte of any file is found, and the file is named") {
  const test::WatchedDisk disk;
  const test::Scratch scratch;
  save_step_3(scratch.path());
  test::on_threads(1, [&](ddp::World& world) {
    SmallRun run{world};
    for (const char* name : {"model.safetensors", "optimizer.safetensors", "extras.safetensors",
                             "ddp-checkpoint.json"}) {
      const std::string sound = test::read_file(scratch / name);
      for (std::size_t i = 0; i < sound.size(); ++i) {
        std::string damaged = sound;
        damaged[i] = static_cast<char>(damaged[i] ^ (1 << (i % 8)));
        test::write_file(scratch / name, damaged);
        check_mentions(error_of([&] { run.trainer.load(scratch.path(), run.sampler); }), {name});
      }
      test::write_file(scratch / name, sound);
    }
    CHECK(run.is_whole_at(0));
  });
}

TEST_CASE("damage names the tensor too") {
  const test::WatchedDisk disk;
  const test::Scratch scratch;
  save_step_3(scratch.path());
  std::string bytes = test::read_file(scratch / "model.safetensors");
  bytes.back() = 'x';
  test::write_file(scratch / "model.safetensors", bytes);
  check_refused(scratch.path(), {"model.safetensors' is damaged", "'1.w'"});
  bytes.pop_back();
  test::write_file(scratch / "model.safetensors", bytes);
  check_refused(scratch.path(), {"model.safetensors", "cut short in '1.w'"});
  std::filesystem::remove(scratch / "model.safetensors");
  check_refused(scratch.path(), {"model.safetensors", "No such file"});
  ::mkfifo((scratch / "model.safetensors").c_str(), 0600);
  check_refused(scratch.path(), {"model.safetensors", "not a regular file"});
}

TEST_CASE("what is no checkpoint is refused") {
  const test::Scratch scratch;
  test::write_file(scratch / "file", "text");
  check_refused(scratch / "absent", {"absent/ddp-checkpoint.json", "No such file"});
  check_refused(scratch / "file", {"Not a directory"});
  check_refused("", {"'' is not a path"});
}

TEST_CASE("a newer format is refused as such, but a manifest may have been through an editor") {
  const test::WatchedDisk disk;
  const test::Scratch scratch;
  save_step_3(scratch.path());
  const std::string manifest = scratch / "ddp-checkpoint.json";
  std::string edited = "\xef\xbb\xbf";
  for (const char character : test::read_file(manifest))
    edited += character == '\n' ? "\r\n\t" : std::string{character};
  test::write_file(manifest, edited);
  test::on_threads(1, [&](ddp::World& world) {
    SmallRun run{world};
    run.trainer.load(scratch.path(), run.sampler);
    CHECK(run.is_whole_at(3));
  });
  replace_in(manifest, R"("version": 1)", R"("version": 2, "novelty": [{}, 1.5e3, null])");
  check_refused(scratch.path(), {"ddp-checkpoint.json", "has version 2", "up to version 1"});
}

TEST_CASE("a checkpoint of something else is refused, with the file and the tensor") {
  const test::WatchedDisk disk;
  const test::Scratch scratch;
  save_step_3(scratch.path());
  test::on_threads(2, [&](ddp::World& world) {
    const auto error_for = [&](const std::vector<std::size_t>& sizes) {
      SmallRun run{world, sizes};
      const std::string error = error_of([&] { run.trainer.load(scratch.path(), run.sampler); });
      CHECK(run.is_whole_at(0));
      return error;
    };
    check_mentions(error_for({3, 4}),
                   {"'1.w' is F32 [2] in", "model.safetensors", "but F32 [4] here"});
    check_mentions(error_for({3, 2, 1}), {"model.safetensors' has no tensor '2.w'"});
    check_mentions(error_for({3}), {"model.safetensors' has the tensor '1.w'"});

    SmallRun run{world};
    ddp::Sampler other{world, {.samples = 99, .global_batch = 1, .shuffle = false}};
    check_mentions(error_of([&] { run.trainer.load(scratch.path(), other); }),
                   {"'0.samples' was saved as 100", "extras.safetensors", "is 99 here"});
    int absent = 0;
    check_mentions(error_of([&] { run.trainer.load(scratch.path(), run.sampler, absent); }),
                   {"extras.safetensors' has no tensor '1'"});
    CHECK(run.is_whole_at(0));

    test::Tensors<float> model{{3, 2}};
    ddp::Trainer adam{model, world};
    check_mentions(error_of([&] { adam.load(scratch.path()); }),
                   {"optimizer.safetensors' has no tensor '0.w.exp_avg'"});
  });
}

TEST_CASE("the state of another kind of random engine is refused before anything changes") {
  const test::WatchedDisk disk;
  const test::Scratch scratch;
  test::on_threads(1, [&](ddp::World& world) {
    SmallRun run{world};
    run.trainer.save(scratch.path(), run.sampler, std::mt19937_64{});
    run.step();
    std::mt19937 narrower;
    std::minstd_rand shorter;
    check_mentions(error_of([&] { run.trainer.load(scratch.path(), run.sampler, narrower); }),
                   {"'1' in extras.safetensors", "another type"});
    check_mentions(error_of([&] { run.trainer.load(scratch.path(), run.sampler, shorter); }),
                   {"another type"});
    CHECK(run.is_whole_at(1));
  });
}

TEST_CASE("an export does not overwrite part of a checkpoint, and removes only old drafts") {
  const test::WatchedDisk disk;
  const test::Scratch scratch;
  save_step_3(scratch.path());
  const test::Tensors<float> model{{3, 2}};
  check_mentions(error_of([&] { ddp::export_weights(model, scratch / "model.safetensors"); }),
                 {"part of a checkpoint"});

  test::write_file(scratch / "out/.ddp-exporting-old", "");
  test::write_file(scratch / "out/.ddp-exporting-recent", "");
  std::filesystem::last_write_time(
      scratch / "out/.ddp-exporting-old",
      std::filesystem::file_time_type::clock::now() - std::chrono::hours{2});
  ddp::export_weights(model, scratch / "out/weights");
  CHECK(test::names_in(scratch / "out") == ".ddp-exporting-recent weights");
}

TEST_CASE("a save leaves other files alone, and does not overwrite weights that are not its own") {
  const test::WatchedDisk disk;
  const test::Scratch scratch;
  test::write_file(scratch / "run/notes.txt", "mine");
  save_step_3(scratch / "run");
  std::filesystem::remove(scratch / "run/ddp-checkpoint.json");
  save_step_3(scratch / "run");
  CHECK(test::read_file(scratch / "run/notes.txt") == "mine");

  test::write_file(scratch / "hub/model.safetensors", "mine");
  check_mentions(error_of([&] { save_step_3(scratch / "hub"); }),
                 {"hub/model.safetensors' is in the way"});
  CHECK(test::names_in(scratch / "hub") == "model.safetensors");
  CHECK(test::read_file(scratch / "hub/model.safetensors") == "mine");
}

TEST_CASE("ranks that do not save alike get an error") {
  const test::WatchedDisk disk;
  const test::Scratch scratch;
  test::check_all_throw(2,
                        [&](ddp::World& world) {
                          SmallRun run{world};
                          if (world.rank() == 0) run.trainer.save(scratch.path());
                          run.step();
                        },
                        {"different calls", "rank 0 called save", "rank 1 called step"});
  test::check_all_throw(2,
                        [&](ddp::World& world) {
                          SmallRun{world}.trainer.save(scratch / std::to_string(world.rank()));
                        },
                        {"must all name one directory"});
  test::check_all_throw(2,
                        [&](ddp::World& world) {
                          SmallRun run{world};
                          world.rank() == 0 ? run.trainer.save(scratch.path())
                                            : run.trainer.save(scratch.path(), 5);
                        },
                        {"the ranks differ", "rank 1 has '0'"});
}

struct Named {
  std::vector<std::string> names;
  int number = 0;

  void visit_state(auto&& visit) {
    for (const std::string& name : names) visit(name, number);
  }
};

TEST_CASE("any text is a name, but not twice") {
  const test::WatchedDisk disk;
  const test::Scratch scratch;
  test::on_threads(1, [&](ddp::World& world) {
    SmallRun run{world};
    Named odd{{"\"}, \\", "狐 🦊", std::string{"\n\0", 2}}, 5};
    run.trainer.save(scratch.path(), odd);
    odd.number = 0;
    run.trainer.load(scratch.path(), odd);
    CHECK(odd.number == 5);
    check_mentions(error_of([&] { run.trainer.save(scratch.path(), Named{{"a", "a"}}); }),
                   {"two tensors are called '0.a'"});
    check_mentions(error_of([&] { run.trainer.save(scratch.path(), Named{{"caf\xe9"}}); }),
                   {R"('0.caf\xe9' is not UTF-8)"});
  });
}

TEST_CASE("a name that looks like per-rank state still needs its place") {
  const test::WatchedDisk disk;
  const test::Scratch scratch;
  test::on_threads(2, [&](ddp::World& world) {
    SmallRun run{world};
    for (const std::string name : {"a@rank", "a@rank1", "a@rank1.b", "a@rank2", "a@rank-1"}) {
      Named both{{"kept", name}};
      run.trainer.save(scratch.path(), both);
      run.trainer.load(scratch.path(), both);
      Named one{{"kept"}};
      check_mentions(error_of([&] { run.trainer.load(scratch.path(), one); }), {name, "no place"});
    }
  });
}

}  // namespace
