// For bench/compare: `growth RANKS PARAMETERS TENSORS STEPS` prints the seconds of building a
// trainer, of all the steps and of a save with a load, and then a rank's bytes after the steps.
#include <unistd.h>

#include <cstddef>
#include <filesystem>
#include <iostream>
#include <optional>
#include <string>
#include <vector>

#include <ddp/ddp.hpp>

#include "bench/cores.hpp"
#include "bench/resident.hpp"
#include "bench/tensors.hpp"
#include "bench/timing.hpp"

namespace {

void measure_growth(ddp::World& world, std::size_t parameters, std::size_t tensors, int steps) {
  using Model = bench::Parameters<float>;
  const std::string directory =
      std::filesystem::temp_directory_path() / ("ddp-bench-" + std::to_string(::getppid()));
  const double idle = bench::bytes_per_rank(world);
  Model model{parameters, tensors};
  std::optional<ddp::Trainer<Model, ddp::ClipNorm>> trainer;
  const auto closure = [&](ddp::Backward& pass) {
    model.write_gradients();
    pass.ready(model.tensors);
    return ddp::Loss{.count = 1};
  };

  const double building = world.max(bench::seconds_of([&] { trainer.emplace(model, world); }));
  const double stepping = world.max(bench::seconds_of([&] {
    for (int step = 0; step < steps; ++step) trainer->step(closure);
  }));
  const double bytes = bench::bytes_per_rank(world) - idle;
  const double saving = world.max(bench::seconds_of([&] {
    trainer->save(directory);
    trainer->load(directory);
  }));
  if (world.rank() != 0) return;
  std::filesystem::remove_all(directory);
  std::cout << building << ' ' << stepping << ' ' << saving << ' ' << bytes << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.size() != 4) {
    std::cerr << "usage: growth RANKS PARAMETERS TENSORS STEPS; bench/compare runs it\n";
    return 2;
  }
  return ddp::launch(std::stoi(words[0]), [&](ddp::World& world) {
    bench::take_a_core(world.rank());
    measure_growth(world, std::stoul(words[1]), std::stoul(words[2]), std::stoi(words[3]));
  });
}
