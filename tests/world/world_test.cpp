#include "ddp/world/world.hpp"

#include <array>
#include <atomic>
#include <chrono>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/world/collective_error.hpp"
#include "ddp/world/launch_threads.hpp"

#include "tests/support/checks.hpp"
#include "tests/support/ranks.hpp"

namespace {

using namespace std::chrono_literals;
using test::check_all_throw;
using test::check_mentions;
using test::error_of;

TEST_CASE("collectives of scalars") {
  for (const int ranks : {1, 2, 3, 8}) {
    test::on_threads(ranks, [&](ddp::World& world) {
      CHECK(world.size() == ranks);
      CHECK(world.local_size() == ranks);
      CHECK(world.local_rank() == world.rank());
      CHECK(world.sum(world.rank()) == ranks * (ranks - 1) / 2);
      CHECK(world.sum(0.5) == ranks / 2.0);
      CHECK(world.sum((std::int64_t{1} << 55U) + 1) == ranks * ((std::int64_t{1} << 55U) + 1));
      CHECK(world.max(-1.0F - static_cast<float>(world.rank())) == -1);
      CHECK(world.max(world.rank() == ranks - 1));
      CHECK(world.broadcast(world.rank() + 7) == 7);
      CHECK(world.broadcast(world.rank(), ranks - 1) == ranks - 1);
      const std::vector<int> squares = world.all_gather(world.rank() * world.rank());
      REQUIRE(std::ssize(squares) == ranks);
      CHECK(squares.back() == (ranks - 1) * (ranks - 1));
    });
  }
}

TEST_CASE("collectives of arrays, strings and plain structs") {
  struct Point {
    int x, y;
  };
  test::on_threads(3, [](ddp::World& world) {
    const int rank = world.rank();
    const std::array<int, 2> pair{rank, -rank};
    CHECK(world.sum(pair) == std::array{3, -3});
    CHECK(world.max(std::span{pair}) == std::vector{2, 0});
    CHECK(world.sum(std::vector<double>{}).empty());
    CHECK(world.sum(std::vector<float>(300'000, 1)) == std::vector<float>(300'000, 3));
    CHECK(world.broadcast(std::string(static_cast<std::size_t>(rank), 'x'), 2) == "xx");
    CHECK(world.broadcast(Point{rank, 5}, 1).x == 1);
    CHECK(world.all_gather(std::vector<int>(static_cast<std::size_t>(rank), rank)) ==
          std::vector<std::vector<int>>{{}, {1}, {2, 2}});
  });
}

TEST_CASE("max does not hide a NaN, whichever rank has it") {
  test::on_threads(3, [](ddp::World& world) {
    for (int owner = 0; owner < 3; ++owner) {
      CHECK(std::isnan(world.max(world.rank() == owner ? std::nan("") : 1.0)));
    }
  });
}

TEST_CASE("no rank leaves a barrier before all have come") {
  std::atomic<int> arrivals = 0;
  test::on_threads(8, [&](ddp::World& world) {
    for (int round = 1; round <= 50; ++round) {
      ++arrivals;
      world.barrier();
      CHECK(arrivals >= 8 * round);
    }
  });
}

TEST_CASE("different calls give every rank an error that names both") {
  for (const int odd : {0, 2}) {
    check_all_throw(3,
                    [&](ddp::World& world) {
                      if (world.rank() == odd) return world.barrier();
                      static_cast<void>(world.sum(1.0));
                    },
                    {"rank " + std::to_string(odd) + " called barrier", "called sum(1 x float64)"});
  }
  check_all_throw(2,
                  [](ddp::World& world) {
                    static_cast<void>(world.sum(std::vector<float>(world.rank() == 0 ? 3 : 4)));
                  },
                  {"rank 0 called sum(3 x float32), but rank 1 called sum(4 x float32)"});
  check_all_throw(2, [](ddp::World& world) { static_cast<void>(world.broadcast(1, world.rank())); },
                  {"from rank 0", "from rank 1"});
}

TEST_CASE("a rank that finishes while others still call is named") {
  for (const int leaver : {0, 1}) {
    test::on_threads(3, [&](ddp::World& world) {
      if (world.rank() == leaver) return;
      check_mentions(error_of([&] { world.barrier(); }),
                     {"rank " + std::to_string(leaver) + " has finished", "called barrier"});
    });
  }
}

TEST_CASE("a rank may finish long before the others, if they need nothing more of it") {
  for (const int slow : {0, 1}) {
    CHECK_NOTHROW(ddp::launch_threads({.ranks = 2, .timeout = 300ms}, [&](ddp::World& world) {
      world.barrier();
      if (world.rank() == slow) std::this_thread::sleep_for(500ms);
      world.throw_if_failed();
    }));
  }
}

TEST_CASE("an exception reaches every rank, for good, and the launcher rethrows the original") {
  const auto job = [](ddp::World& world) {
    if (world.rank() == 2) throw std::domain_error{"bad sample"};
    CHECK(error_of([&] { world.barrier(); }) == "rank 2 failed: bad sample");
    CHECK(error_of([&] { world.throw_if_failed(); }) == "rank 2 failed: bad sample");
    world.barrier();
  };
  CHECK_THROWS_WITH_AS(ddp::launch_threads(4, job), "bad sample", std::domain_error);
}

TEST_CASE("a long message is cut for the peers, not lost") {
  const auto job = [](ddp::World& world) {
    if (world.rank() == 1) throw std::runtime_error{std::string(100'000, 'x')};
    check_mentions(error_of([&] { world.barrier(); }),
                   {"rank 1 failed: " + std::string(4000, 'x')});
  };
  CHECK_THROWS_AS(ddp::launch_threads(3, job), std::runtime_error);
}

TEST_CASE("a status other than 0 is a failure") {
  CHECK(error_of([] {
          ddp::launch_threads(2, [](ddp::World& world) { return 3 * world.rank(); });
        }) == "rank 1 ended with status 3");
}

TEST_CASE("slow is not dead: a busy rank may outlast the timeout") {
  CHECK_NOTHROW(ddp::launch_threads({.ranks = 3, .timeout = 400ms}, [](ddp::World& world) {
    if (world.rank() == 1) std::this_thread::sleep_for(1s);
    world.barrier();
  }));
}

TEST_CASE("a rank that stays busy past the second deadline is named") {
  ddp::launch_threads({.ranks = 3, .busy_timeout = 1s}, [](ddp::World& world) {
    const std::string error = error_of([&] {
      while (world.rank() == 2) {
        world.throw_if_failed();
        std::this_thread::sleep_for(5ms);
      }
      world.barrier();
    });
    check_mentions(error, {"has waited 1 s in barrier for rank 2, which is alive but busy"});
  });
}

TEST_CASE("an error that the ranks agree on leaves the world usable") {
  ddp::launch_threads(3, [](ddp::World& world) {
    const auto run = [&](auto work) {
      return ddp::detail::run_on_all_ranks(world, {.name = "work"}, work);
    };
    const auto fail_on_others = [&] {
      if (world.rank() > 0) throw std::runtime_error{"no disk"};
    };
    CHECK(test::error_of([&] { run(fail_on_others); }) == "rank 1 failed: no disk");
    run([] {});
    CHECK(run([&] { return world.rank(); }) == world.rank());
  });
}

TEST_CASE("bad arguments are refused") {
  const auto nothing = [](ddp::World& /*world*/) {};
  check_mentions(error_of([&] { ddp::launch_threads(0, nothing); }), {"0 ranks", "1 to 256"});
  check_mentions(error_of([&] { ddp::launch_threads(std::size_t{257}, nothing); }), {"257 ranks"});
  check_mentions(error_of([&] { ddp::launch_threads({.timeout = 0s}, nothing); }), {"'timeout'"});
  check_all_throw(2, [](ddp::World& world) { static_cast<void>(world.broadcast(1, 2)); },
                  {"from rank 2"});
}

TEST_CASE("an endless timeout is allowed") {
  const std::chrono::duration<double> never{std::numeric_limits<double>::infinity()};
  ddp::launch_threads({.ranks = 2, .timeout = never, .busy_timeout = never},
                      [](ddp::World& world) { CHECK(world.sum(1) == 2); });
}

}  // namespace
