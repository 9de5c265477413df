// Times an all-reduce of `float`s for bench/compare.
#include <array>
#include <cstddef>
#include <span>
#include <vector>

#include <ddp/device/memory.hpp>
#include <ddp/policy/communicator/host.hpp>
#include <ddp/world/world.hpp>

#include "bench/all_reduce_trials.hpp"
#include "bench/program.hpp"

namespace {

double time_on(ddp::World& world, auto& communicator, std::span<float> array) {
  std::array<float, 1> token{};
  return bench::time_all_reduce(
      array, [&] { communicator.all_reduce(token); },
      [&](std::span<float> data) { communicator.all_reduce(data); },
      [&](const std::vector<double>& seconds) { return world.max(seconds); });
}

template <class Communicator>
double in_arena(ddp::World& world, std::size_t elements) {
  Communicator communicator{world};
  const ddp::Memory arena = communicator.allocate(elements * sizeof(float));
  return time_on(world, communicator, arena.as<float>());
}

double in_vector(ddp::World& world, std::size_t elements) {
  ddp::Host communicator{world};
  std::vector<float> data(elements);
  return time_on(world, communicator, data);
}

}  // namespace

int main(int argc, char** argv) {
  return bench::run_program(
      argc, argv,
      {{"arena", in_arena<ddp::Host>}, {"vector", in_vector}, {"tcp", in_arena<ddp::TcpRing>}});
}
