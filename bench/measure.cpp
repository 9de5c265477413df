// ddp's side of bench/compare: `measure WORK ELEMENTS` prints the seconds that WORK takes on two
// ranks. Each trial starts at a barrier and lasts until the slower rank is done.
#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <filesystem>
#include <functional>
#include <iostream>
#include <map>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include <ddp/ddp.hpp>

#include "bench/cores.hpp"
#include "bench/timing.hpp"

namespace {

double time_all_reduce(ddp::World& world, auto& communicator, std::span<float> data) {
  return bench::median_of_trials([&] {
    std::ranges::fill(data, 1.0F);
    world.barrier();
    const double seconds = bench::seconds_of([&] { communicator.all_reduce(data); });
    if (data.front() != 2 || data.back() != 2) throw std::runtime_error{"a wrong sum"};
    return world.max(seconds);
  });
}

template <class Communicator>
double all_reduce_in_arena(ddp::World& world, std::size_t elements) {
  Communicator communicator{world};
  const ddp::Memory arena = communicator.allocate(elements * sizeof(float));
  return time_all_reduce(world, communicator, arena.as<float>());
}

double all_reduce_in_vector(ddp::World& world, std::size_t elements) {
  ddp::Host communicator{world};
  std::vector<float> data(elements);
  return time_all_reduce(world, communicator, data);
}

/// Leaves each rank its own gradient, in the usual arena, so that a step is only the update.
struct NoReduction : ddp::Host {
  using Host::Host;
  static void reduce_bucket(const ddp::GradientBucket<float>& /*bucket*/) {}
};

struct Tensors {
  std::vector<ddp::Parameter<float>> tensors;
  void visit_parameters(auto&& visit) { visit("tensors", tensors); }
};

/// Zero, reduce, clip and AdamW: all of a step but the closure, which only writes the gradients.
template <class Communicator, class Sharding = ddp::Replicated>
double step(ddp::World& world, std::size_t elements) {
  constexpr std::size_t count = 16;
  Tensors model{{count, ddp::Parameter<float>{{elements / count}}}};
  ddp::Trainer<Tensors, Communicator, Sharding, ddp::ClipNorm> trainer{model, world};
  return bench::median_of_trials([&] {
    double in_closure = 0;
    ddp::StepReport report;
    world.barrier();
    const double seconds = bench::seconds_of([&] {
      report = trainer.step([&](ddp::Backward& /*pass*/) {
        in_closure = bench::seconds_of([&] {
          for (auto& tensor : model.tensors) std::ranges::fill(tensor.grad(), 0.5F);
          world.barrier();  // As for the peer, whose clock starts when both have their gradients.
        });
        return ddp::Loss{.count = 1};
      });
    });
    if (!report.updated || report.grad_norm <= 1) throw std::runtime_error{"no clipped update"};
    return world.max(seconds - in_closure);
  });
}

/// A model and AdamW's state, 12 bytes a parameter, none of them zero.
struct Trained {
  Trained(ddp::World& world, std::size_t elements)
      : model{{count, ddp::Parameter<float>{{elements / count}}}},
        trainer{model, world},
        directory{std::filesystem::temp_directory_path() /
                  ("ddp-bench-" + std::to_string(::getppid()))} {
    step();
  }

  void step() {
    trainer.step([&](ddp::Backward& /*pass*/) {
      for (auto& tensor : model.tensors) std::ranges::fill(tensor.grad(), 0.5F);
      return ddp::Loss{.count = 1};
    });
  }

  /// Returns the time of the slower rank, and then clears the disk.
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

  static constexpr std::size_t count = 16;
  Tensors model;
  ddp::Trainer<Tensors, ddp::Host, ddp::Replicated, ddp::ClipNorm> trainer;
  std::string directory;
};

constexpr std::size_t disk_trials = 5;

double save(ddp::World& world, std::size_t elements) {
  Trained run{world, elements};
  return bench::median_of_trials(
      [&] { return run.time(world, [&] { run.trainer.save(run.directory); }, [] {}); },
      disk_trials);
}

/// How long the training loop is held up.
double save_in_background(ddp::World& world, std::size_t elements) {
  Trained run{world, elements};
  ddp::Checkpoints checkpoints{{.directory = run.directory, .every_steps = 1}, run.trainer};
  const auto begin = [&] {
    if (!checkpoints.after_step().saved) throw std::runtime_error{"no save"};
  };
  return bench::median_of_trials(
      [&] { return run.time(world, begin, [&] { checkpoints.finish(); }); }, disk_trials);
}

/// The ranks copy half of that state each, at the same time, into pages that are already there.
double copy_state(ddp::World& world, std::size_t elements) {
  const std::size_t bytes = 12 * elements / 2;
  const ddp::Memory memory =
      ddp::detail::allocate_on_host(2 * bytes);  // Huge pages, as a trainer has.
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
  const std::map<std::string, std::function<double(ddp::World&, std::size_t)>> works{
      {"all_reduce", all_reduce_in_arena<ddp::Host>},
      {"all_reduce_vector", all_reduce_in_vector},
      {"all_reduce_tcp", all_reduce_in_arena<ddp::TcpRing>},
      {"update", step<NoReduction>},
      {"step", step<ddp::Host>},
      {"step_zero1", step<ddp::Host, ddp::Zero1>},
      {"save", save},
      {"save_in_background", save_in_background},
      {"copy_state", copy_state}};
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  if (arguments.size() != 2 || !works.contains(arguments[0])) {
    std::cerr << "usage: measure WORK ELEMENTS; bench/compare runs it\n";
    return 2;
  }
  return ddp::launch(2, [&](ddp::World& world) {
    bench::take_a_core(world.rank());
    const double seconds = works.at(arguments[0])(world, std::stoul(arguments[1]));
    if (world.rank() == 0) std::cout << seconds << '\n';
  });
}
