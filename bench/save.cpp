// Measures for bench/compare how long a checkpoint blocks training.
#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <filesystem>
#include <span>
#include <stdexcept>
#include <string>

#include <ddp/ddp.hpp>

#include "bench/program.hpp"
#include "bench/tensors.hpp"
#include "bench/timing.hpp"

namespace {

/// A model and AdamW's state, 12 bytes a parameter, none of them zero.
struct Trained {
  Trained(ddp::World& world, std::size_t elements)
      : model{elements, 16},
        trainer{model, world},
        directory{std::filesystem::temp_directory_path() /
                  ("ddp-bench-" + std::to_string(::getppid()))} {
    step();
  }

  void step() {
    trainer.step([&](ddp::Backward& /*pass*/) {
      model.write_gradients();
      return ddp::Loss{.count = 1};
    });
  }

  /// Returns the time of the slower rank, and then deletes the files.
  double time(ddp::World& world, const auto& work, const auto& then) {
    step();
    world.barrier();
    const double seconds = world.max(bench::seconds_of(work));
    then();
    if (world.rank() == 0 && std::filesystem::remove_all(directory) < 5)
      throw std::runtime_error{"no checkpoint"};
    ::sync();
    return seconds;
  }

  bench::Parameters<float> model;
  ddp::Trainer<bench::Parameters<float>> trainer;
  std::string directory;
};

constexpr std::size_t disk_trials = 5;

double save(ddp::World& world, std::size_t elements) {
  Trained run{world, elements};
  return bench::median_of_trials(
      [&] { return run.time(world, [&] { run.trainer.save(run.directory); }, [] {}); },
      disk_trials);
}

/// Returns how long the training loop is blocked.
double save_in_background(ddp::World& world, std::size_t elements) {
  Trained run{world, elements};
  ddp::Checkpoints checkpoints{{.directory = run.directory, .every_steps = 1}, run.trainer};
  const auto begin = [&] {
    if (!checkpoints.after_step().saved) throw std::runtime_error{"no save"};
  };
  return bench::median_of_trials(
      [&] { return run.time(world, begin, [&] { checkpoints.finish(); }); }, disk_trials);
}

/// Each rank copies half of that state, at the same time, into pages that are already resident.
double copy_state(ddp::World& world, std::size_t elements) {
  const std::size_t bytes = 12 * elements / 2;
  const ddp::Memory memory =
      ddp::detail::allocate_on_host(2 * bytes);  // This uses huge pages, as a trainer does.
  const std::span<std::byte> halves = memory.as<std::byte>();
  return bench::median_of_trials(
      [&] {
        std::ranges::fill(halves.first(bytes), std::byte{1});
        world.barrier();
        return world.max(
            bench::seconds_of([&] { std::memcpy(&halves[bytes], halves.data(), bytes); }));
      },
      disk_trials);
}

}  // namespace

int main(int argc, char** argv) {
  return bench::run_program(
      argc, argv, {{"blocking", save}, {"stall", save_in_background}, {"memcpy", copy_state}});
}
