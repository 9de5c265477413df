// The guard of compatibility for <ddp/mpi.hpp>.
#include <array>

#include <doctest/doctest.h>

#include "ddp/mpi.hpp"

TEST_CASE("Mpi's public names" * doctest::test_suite("surface")) {
  ddp::World world = ddp::World::from_environment();
  ddp::Mpi mpi{world};
  std::array<float, 1> data{1};
  mpi.all_reduce(data);
  CHECK(data[0] == 2);
  CHECK(mpi.may_overlap());
}
