// Times `Host::send` and `receive` of `float`s between two ranks, for bench/compare.
#include <cstddef>
#include <span>
#include <vector>

#include <ddp/device/memory.hpp>
#include <ddp/policy/communicator/host.hpp>
#include <ddp/world/world.hpp>

#include "bench/program.hpp"
#include "bench/send_trials.hpp"

namespace {

double time_on(ddp::World& world, ddp::Host& host, std::span<float> array) {
  const int peer = 1 - world.rank();
  return bench::time_send(
      array, world.rank(), [&](std::span<float> data) { host.send(data, peer); },
      [&](std::span<float> data) { host.receive(data, peer); });
}

double in_arena(ddp::World& world, std::size_t elements) {
  ddp::Host host{world};
  const ddp::Memory arena = host.allocate(elements * sizeof(float));
  return time_on(world, host, arena.as<float>());
}

double in_vector(ddp::World& world, std::size_t elements) {
  ddp::Host host{world};
  std::vector<float> data(elements);
  return time_on(world, host, data);
}

}  // namespace

int main(int argc, char** argv) {
  return bench::run_program(argc, argv, {{"arena", in_arena}, {"vector", in_vector}});
}
