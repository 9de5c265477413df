#include "ddp/data/loader.hpp"

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/data/sampler.hpp"

#include "tests/support/checks.hpp"
#include "tests/support/ranks.hpp"

namespace {

using Ids = std::vector<std::int64_t>;

TEST_CASE("batches come in the sampler's order from any number of threads") {
  test::on_threads(2, [](ddp::World& world) {
    ddp::Sampler sampler{world, {.samples = 23, .global_batch = 5}};
    ddp::Sampler reference = sampler;
    const auto fetch = [](const Ids& ids, const ddp::BatchContext& context) {
      std::this_thread::sleep_for(std::chrono::microseconds{ids.front() * 40});
      return std::make_unique<std::pair<Ids, std::int64_t>>(ids, context.epoch());
    };
    ddp::Loader loader{sampler, fetch, {.prefetch = 8, .threads = 3}};
    for (int i = 0; i < 40; ++i) {
      const auto batch = loader.next();
      CHECK(batch->second == i / 5);
      CHECK(batch->first == reference.next());
      CHECK(sampler == reference);
    }
  });
}

TEST_CASE("it fetches ahead as far as it is told, and no further") {
  test::on_threads(1, [](ddp::World& world) {
    ddp::Sampler sampler{world, {.samples = 100, .global_batch = 1}};
    std::atomic<int> calls = 0;
    {
      ddp::Loader loader{sampler, [&](const Ids& /*ids*/) { return ++calls; }, {.prefetch = 3}};
      CHECK(loader.next() == 1);
      CHECK(loader.next() == 2);
      while (calls < 5) std::this_thread::yield();
      std::this_thread::sleep_for(std::chrono::milliseconds{20});
    }
    CHECK(calls == 5);
  });
}

TEST_CASE("an error reaches the training thread at its own batch, which is not consumed") {
  test::on_threads(1, [](ddp::World& world) {
    ddp::Sampler sampler{world, {.samples = 100, .global_batch = 1, .shuffle = false}};
    ddp::Loader loader{sampler,
                       [](const Ids& ids) {
                         return ids[0] == 1 ? throw std::domain_error{"a bad image"} : ids[0];
                       },
                       {.prefetch = 4}};
    CHECK(loader.next() == 0);
    CHECK_THROWS_AS(static_cast<void>(loader.next()), std::domain_error);
    CHECK_THROWS_AS(static_cast<void>(loader.next()), std::domain_error);
    CHECK(sampler.next() == Ids{1});
    CHECK(loader.next() == 2);
  });
}

TEST_CASE("a rank that skips its part of a batch stays in step with the others") {
  test::on_threads(2, [](ddp::World& world) {
    ddp::Sampler sampler{world, {.samples = 100, .global_batch = 2, .shuffle = false}};
    ddp::Loader loader{sampler, [](const Ids& ids) {
                         return ids[0] == 3 ? throw std::domain_error{"a bad image"} : ids[0];
                       }};
    Ids sums;
    for (int step = 0; step < 3; ++step) {
      std::int64_t own = 0;
      try {
        own = loader.next();
      } catch (const std::domain_error&) {
        static_cast<void>(sampler.next());
      }
      sums.push_back(world.sum(own));
    }
    CHECK(sums == Ids{0 + 1, 2, 4 + 5});
  });
}

TEST_CASE("a new batch size takes effect at once") {
  test::on_threads(1, [](ddp::World& world) {
    ddp::Sampler sampler{world, {.samples = 100, .global_batch = 1, .shuffle = false}};
    ddp::Loader loader{sampler, [](const Ids& ids) { return ids; }};
    CHECK(loader.next() == Ids{0});
    sampler.set_global_batch(3);
    CHECK(loader.next() == Ids{1, 2, 3});
    test::check_mentions(
        test::error_of(
            [&] { ddp::Loader{sampler, [](const Ids& ids) { return ids; }, {.prefetch = 0}}; }),
        {"'prefetch' is 0"});
  });
}

TEST_CASE("a rank that waits for a batch hears that the job has failed") {
  const auto job = [](ddp::World& world) {
    if (world.rank() == 1) throw ddp::Error{"no data here"};
    std::atomic<bool> is_stuck = true;
    ddp::Sampler sampler{world, {.samples = 10, .global_batch = 2}};
    ddp::Loader loader{sampler, [&](const Ids& ids) {
                         is_stuck.wait(true);
                         return ids;
                       }};
    test::check_mentions(test::error_of([&] { static_cast<void>(loader.next()); }),
                         {"rank 1 failed"});
    is_stuck = false;
    is_stuck.notify_all();
  };
  CHECK(test::error_of([&] { test::on_threads(2, job); }) == "no data here");
}

}  // namespace
