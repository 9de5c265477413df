// The guard of compatibility for <ddp/nccl.hpp>.
#include <chrono>
#include <concepts>
#include <span>
#include <vector>

#include <doctest/doctest.h>

#include "tests/cuda/platform.hpp"
#include "tests/support/ranks.hpp"
#include "tests/surface/fields.hpp"

static_assert(std::same_as<ddp::Nccl::Role, ddp::role::Communicator> &&
              std::same_as<ddp::Nccl::Device, ddp::Cuda>);

TEST_CASE("Nccl's public names") {
  test::fields<ddp::NcclOptions>().next<std::chrono::duration<double>>(
      &ddp::NcclOptions::init_timeout, std::chrono::minutes{5});
  if (!test::can_run_nccl(2)) return;
  test::on_threads(2, [](ddp::World& world) {
    CHECK(ddp::select_gpu(world) == world.rank());
    ddp::Nccl nccl{world, ddp::NcclOptions{}};
    const ddp::Memory memory = nccl.allocate(8);
    const std::span<float> data = memory.as<float>();
    test::write(data, std::vector<float>{1, 2});
    nccl.all_reduce(data);
    static_cast<void>(nccl.reduce_scatter(data));
    nccl.all_gather(data);
    nccl.broadcast(data, 1);
    world.rank() == 0 ? nccl.send(std::span<const float>{data}, 1) : nccl.receive(data, 0);
    nccl.wait();
    nccl.throw_if_failed();
    CHECK(test::read(data) == std::vector<float>{4, 8});
    static_assert(requires { nccl.abort(); });
  });
}
