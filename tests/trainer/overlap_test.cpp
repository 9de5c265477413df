// When buckets travel, seen through a communicator that is written as a user would write one.
#include <atomic>
#include <chrono>
#include <cstddef>
#include <functional>
#include <random>
#include <stdexcept>
#include <thread>
#include <utility>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/policy/clipping/clip_norm.hpp"
#include "ddp/policy/communicator/host.hpp"
#include "ddp/trainer.hpp"

#include "tests/support/checks.hpp"
#include "tests/support/noise.hpp"
#include "tests/support/ranks.hpp"
#include "tests/support/tensors.hpp"

namespace {

using namespace std::chrono_literals;
using Model = test::Tensors<>;

/// Calls `after(index)` when a bucket has been reduced.
class Watched : public test::Communicator {
 public:
  Watched(ddp::World& world, std::function<void(std::size_t)> after)
      : test::Communicator{world}, after_{std::move(after)} {}

  void reduce_bucket(const ddp::GradientBucket<float>& bucket) {
    test::all_reduce(*this, bucket);
    after_(bucket.index);
  }

 private:
  std::function<void(std::size_t)> after_;
};

using Trainer = ddp::Trainer<Model, Watched, ddp::ClipNorm>;
constexpr ddp::SizedBuckets one_each{.bytes = 1};

TEST_CASE("a bucket is reduced while the closure still runs, and values wait for its return") {
  test::on_threads(3, [](ddp::World& world) {
    Model model{{5, 5, 5}};
    std::atomic<std::size_t> reduced = 0;
    Trainer trainer{model, world, Watched{world, [&](std::size_t) { ++reduced; }}, one_each};
    trainer.step([&](ddp::Backward& pass) {
      for (std::size_t i = 3; i-- > 0;) {
        test::add(model.grad(i), std::vector<float>(5, 1));
        CHECK(reduced == 2 - i);
        pass.ready(model.grad(i));
        while (reduced < 3 - i) std::this_thread::yield();  // For ever, were there no overlap.
      }
      CHECK(model.values() == std::vector<float>(15));
      return ddp::Loss{.count = 1};
    });
    CHECK(model.values()[14] < 0);
  });
}

TEST_CASE("buckets go in one order however each rank announces, and only in a step") {
  test::on_threads(3, [](ddp::World& world) {
    Model model{{1, 2, 3, 4}};
    std::vector<std::size_t> order;
    Trainer trainer{model, world, Watched{world, [&](std::size_t i) { order.push_back(i); }},
                    one_each};
    const std::vector<std::vector<std::size_t>> announced{{0, 1, 2, 3}, {3, 0, 2}, {}};
    const auto closure = [&](ddp::Backward& pass) {
      for (const std::size_t i : announced.at(static_cast<std::size_t>(world.rank()))) {
        pass.ready(model.grad(i));
      }
      return ddp::Loss{.count = 1};
    };
    trainer.accumulate(closure);
    trainer.step(closure);
    CHECK(order == std::vector<std::size_t>{0, 1, 2, 3});
  });
}

TEST_CASE("neither the size of the buckets nor delays change a bit") {
  std::vector<float> expected;
  for (const int bytes : {1 << 20, 1, 200, 30'000}) {
    test::on_threads(3, [&](ddp::World& world) {
      Model model{{33, 1, 5000, 0, 17, 4260}};
      std::minstd_rand random{static_cast<unsigned>(bytes + world.rank())};
      const auto dawdle = [&](std::size_t) { std::this_thread::sleep_for(random() % 1000 * 1us); };
      Trainer trainer{model, world, Watched{world, dawdle}, ddp::SizedBuckets{.bytes = bytes}};
      for (int step = 0; step < 5; ++step) {
        trainer.step(model.adding(test::whole_noise(10 * step + world.rank(), 9311)));
      }
      if (world.rank() == 0 && expected.empty()) expected = model.values();
      world.barrier();
      CHECK(test::same_bits(model.values(), expected));
    });
  }
}

TEST_CASE("a closure may announce from several threads, and use the world meanwhile") {
  test::on_threads(2, [](ddp::World& world) {
    Model model{{100, 100, 100, 100}};
    Trainer trainer{model, world, Watched{world, [](std::size_t) {}}, one_each};
    for (int step = 0; step < 20; ++step) {
      const ddp::StepReport report = trainer.step([&](ddp::Backward& pass) {
        std::vector<std::jthread> threads;
        for (std::size_t i = 0; i < 4; ++i) {
          test::add(model.grad(i), std::vector<float>(100, 1));
          threads.emplace_back([&, i] {
            if (world.rank() == 0) pass.ready(model.grad(i));
          });
        }
        CHECK(world.sum(step) == 2 * step);
        return ddp::Loss{.count = 1};
      });
      CHECK(report.grad_norm == 20);
    }
  });
}

TEST_CASE("a communicator that throws fails every rank, even one whose closure is still busy") {
  test::check_all_throw(2,
                        [](ddp::World& world) {
                          Model model{{1, 1}};
                          const auto fail = [&](std::size_t) {
                            if (world.rank() == 1) throw std::runtime_error{"link down"};
                          };
                          Trainer trainer{model, world, Watched{world, fail}, one_each};
                          trainer.step([&](ddp::Backward& pass) {
                            pass.ready(model.grad(1));
                            for (; world.rank() == 1; std::this_thread::sleep_for(1ms))
                              world.throw_if_failed();
                            return ddp::Loss{};
                          });
                        },
                        {"rank 1 failed: link down"});
}

}  // namespace
