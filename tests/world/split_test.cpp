#include <signal.h>  // NOLINT(modernize-deprecated-headers): <csignal> need not declare POSIX.
#include <unistd.h>

#include <chrono>
#include <memory>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/world/world.hpp"

#include "tests/support/checks.hpp"
#include "tests/support/cluster.hpp"
#include "tests/support/ranks.hpp"

namespace {

using namespace std::chrono_literals;

TEST_CASE("a group has the ranks of one colour, by key and then by rank") {
  test::on_hosts("aabbc", [](ddp::World& world) {
    const int rank = world.rank();
    ddp::World halves = world.split(rank % 2 - 1, rank == 0 ? 1 : 0);
    CHECK(halves.all_gather(rank) == (rank % 2 == 0 ? std::vector{2, 4, 0} : std::vector{1, 3}));
    CHECK(halves.local_size() == 1);

    const ddp::World reversed = world.split(0, -rank);
    CHECK(reversed.rank() == 4 - rank);
    CHECK(reversed.local_rank() == (rank == 0 || rank == 2 ? 1 : 0));
    CHECK(world.split(rank).sum(rank) == rank);
    const auto nested = std::make_unique<ddp::World>(world.split(rank < 4).split(rank / 2));
    CHECK(nested->sum(rank) == std::vector{1, 5, 4}[static_cast<unsigned>(rank / 2)]);
  });
}

TEST_CASE("groups make their own calls, on any thread, and end when they like") {
  test::on_threads(4, [](ddp::World& world) {
    ddp::World copy = world.split(0);
    const std::jthread background{[&] {
      for (int call = 0; call < 50; ++call) CHECK(copy.sum(1) == 4);
    }};
    {
      ddp::World pair = world.split(world.rank() / 2);
      for (int call = 0; call < (world.rank() < 2 ? 3 : 70); ++call) CHECK(pair.sum(1) == 2);
      if (world.rank() % 2 == 0) world.barrier();
    }
    if (world.rank() % 2 != 0) world.barrier();
    std::this_thread::sleep_for(250ms);  // The heartbeats get their chance to raise a false alarm.
    CHECK(world.sum(1) == 4);
  });
}

TEST_CASE("a call that some of a group skip ends the whole job, and is named by the job's ranks") {
  const auto check = [](const test::Rank& odd_one_out, const char* deed) {
    test::check_all_throw(4,
                          [&](ddp::World& world) {
                            {
                              ddp::World pair = world.split(world.rank() % 2);
                              world.rank() == 3 ? odd_one_out(pair) : pair.barrier();
                            }
                            world.barrier();
                          },
                          {"rank 1 (rank 0 of its group)", "rank 3 (rank 1 of its group)", deed});
  };
  check([](ddp::World& pair) { static_cast<void>(pair.sum(1)); }, "called sum");
  check([](ddp::World& /*pair*/) {}, "has finished");
  test::check_all_throw(4,
                        [](ddp::World& world) {
                          ddp::World pair = world.split(world.rank() % 2);
                          if (world.rank() != 3) pair.barrier();
                          world.barrier();
                        },
                        {"rank 3 (rank 1 of its group) called barrier outside the group"});
}

TEST_CASE("a rank that throws or dies in one group is named in the others") {
  for (const bool dies : {false, true}) {
    const auto [status, errors] = test::on_processes({.ranks = 4}, [&](ddp::World& world) {
      ddp::World pair = world.split(world.rank() % 2);
      if (world.rank() == 3)
        dies ? ::kill(::getpid(), SIGKILL) : throw std::runtime_error{"no luck"};
      while (true) pair.barrier();
      return 0;
    });
    CHECK(status != 0);
    test::check_mentions(errors, {dies ? "rank 3 was killed" : "rank 3 failed: no luck"});
  }
}

}  // namespace
