// Uses a world and a communicator directly, without a trainer.
#include <algorithm>
#include <chrono>
#include <span>
#include <string>
#include <vector>

#include <ddp/ddp.hpp>

namespace {

bool share_metrics(ddp::World& world) {
  const int right = world.sum(world.rank() == 0 ? 1 : 0);
  const std::string run = world.broadcast(std::string{world.rank() == 0 ? "run-7" : ""});
  const std::vector<int> ranks = world.all_gather(world.rank());
  return right == 1 && run == "run-7" && ranks == std::vector{0, 1, 2};
}

bool reduce_arrays(ddp::World& world) {
  ddp::SharedMemory communicator{world};
  const ddp::Memory memory = communicator.allocate(30'000 * sizeof(float));
  const std::span<float> data = memory.as<float>();
  std::ranges::fill(data, 1.0F);
  communicator.all_reduce(data);  // Every element is now 3.

  for (float& x : communicator.reduce_scatter(data)) x += 1;  // This rank's third.
  communicator.all_gather(data);
  return std::ranges::count(data, 10.0F) == 30'000;
}

bool pass_along(ddp::World& world) {
  ddp::Host communicator{world};
  std::vector<int> visits(1);
  if (world.rank() > 0) communicator.receive(visits, world.rank() - 1);
  ++visits[0];
  if (world.rank() + 1 < world.size()) communicator.send(visits, world.rank() + 1);
  return visits[0] == world.rank() + 1;
}

}  // namespace

int main() {
  using namespace std::chrono_literals;
  return ddp::launch({.ranks = 3, .timeout = 30s}, [](ddp::World& world) {
    return share_metrics(world) && reduce_arrays(world) && pass_along(world) ? 0 : 1;
  });
}
