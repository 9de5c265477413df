#include "ddp/world/mesh.hpp"

#include <filesystem>
#include <iterator>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/policy/communicator/host.hpp"

#include "tests/support/checks.hpp"
#include "tests/support/ranks.hpp"

namespace {

TEST_CASE("tensor groups are neighbours, and a pipeline's ranks are furthest apart") {
  test::on_threads(12, [](ddp::World& world) {
    const ddp::Mesh mesh{world, {.tensor = 3, .pipeline = 2, .stages = 4}};
    const auto groups =
        std::vector{mesh.tensor().all_gather(world.rank()), mesh.data().all_gather(world.rank()),
                    mesh.pipeline().all_gather(world.rank())};
    if (world.rank() != 10) return;
    CHECK(groups == std::vector<std::vector<int>>{{9, 10, 11}, {7, 10}, {4, 10}});
    CHECK(mesh.stages() == 4);
    for (int stage = -1; stage < 6; ++stage) CHECK(mesh.holds(stage) == (stage == 1 || stage == 3));
  });
}

TEST_CASE("a mesh that does not fit is refused on all ranks, and the world stays usable") {
  test::on_threads(4, [](ddp::World& world) {
    const auto error_of = [&](const ddp::MeshOptions& options) {
      return test::error_of([&] { ddp::Mesh{world, options}; });
    };
    test::check_mentions(error_of({.tensor = 3}), {".tensor = 3", "a world of 4 ranks"});
    test::check_mentions(error_of({.tensor = 4, .pipeline = 2}),
                         {".pipeline = 2", "their product"});
    test::check_mentions(error_of({.tensor = 0}), {"'tensor' must be at least 1"});
    test::check_mentions(error_of({.pipeline = 2, .stages = 3}), {"multiple of 'pipeline'"});
    test::check_mentions(error_of({.tensor = 1 + world.rank() % 2}), {"the ranks differ"});
    CHECK(ddp::Mesh{world}.data().sum(1) == 4);
  });
}

TEST_CASE("a group has no thread of its own") {
  const test::JobResult job = test::on_processes({.ranks = 4}, [](ddp::World& world) {
    const auto threads = [] {
      return std::distance(std::filesystem::directory_iterator{"/proc/self/task"}, {});
    };
    const ddp::Host all{world};
    const auto before = threads();
    const ddp::Mesh mesh{world, {.tensor = 2}};
    const ddp::Host peers{mesh.tensor()}, replicas{mesh.data()};
    return threads() == before ? 0 : 1;
  });
  CHECK_MESSAGE(job.status == 0, job.errors);
}

}  // namespace
