// What sharding sends, and when. These need the host's communicators.
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <random>
#include <span>
#include <thread>
#include <utility>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/ddp.hpp"

#include "tests/support/checks.hpp"
#include "tests/support/inline_model.hpp"
#include "tests/support/layers.hpp"
#include "tests/support/ranks.hpp"

namespace {

using namespace std::chrono_literals;
using Model = test::Layers<float>;

constexpr ddp::SizedBuckets one_each{.bytes = 1};

/// The bytes that a rank sends in a warm step.
template <class Stage>
double traffic(ddp::World& world) {
  Model model{std::vector(50, 4800)};
  ddp::Trainer<Model, ddp::TcpRing, Stage> trainer{model, world, one_each};
  std::vector<double> seen;
  const auto closure = [&](ddp::Backward& pass) { return model.pass(0, pass, seen); };
  trainer.step(closure);
  const std::int64_t before = trainer.communicator().bytes_sent();
  trainer.step(closure);
  return static_cast<double>(trainer.communicator().bytes_sent() - before);
}

TEST_CASE("stages 1 and 2 send what Replicated does, and stage 3 half as much again") {
  test::on_threads(3, [](ddp::World& world) {
    const double replicated = traffic<ddp::Replicated>(world);
    CHECK(replicated == doctest::Approx(50 * 4800 * 4 * 4 / 3.0).epsilon(0.005));
    CHECK(traffic<ddp::Zero1>(world) / replicated == doctest::Approx(1).epsilon(0.005));
    CHECK(traffic<ddp::Zero2>(world) / replicated == doctest::Approx(1).epsilon(0.005));
    CHECK(traffic<ddp::Zero3>(world) / replicated == doctest::Approx(1.5).epsilon(0.005));
  });
}

/// Has only what a communicator must, and takes its time.
class Minimal {
 public:
  using Role = ddp::role::Communicator;
  using Device = ddp::Cpu;

  explicit Minimal(ddp::World& world)
      : inner_{world}, random_{static_cast<unsigned>(world.rank() + 1)} {}

  template <class T>
  void all_reduce(std::span<T> data) {
    std::this_thread::sleep_for(random_() % 500 * 1us);
    inner_.all_reduce(data);
  }

  void broadcast(std::span<std::byte> data, int root) {
    std::this_thread::sleep_for(random_() % 200 * 1us);
    inner_.broadcast(data, root);
  }

 private:
  ddp::Host inner_;
  std::minstd_rand random_;
};

template <class Communicator, class Stage>
std::vector<double> seen_in_training(ddp::World& world, int bucket_bytes) {
  Model model{{33, 1, 5000, 0, 17, 4260}};
  ddp::Trainer<Model, Communicator, Stage> trainer{model, world,
                                                   ddp::SizedBuckets{.bytes = bucket_bytes}};
  std::vector<double> seen;
  for (int step = 0; step < 4; ++step) {
    trainer.step(
        [&](ddp::Backward& pass) { return model.pass(10 * step + world.rank(), pass, seen); });
  }
  return seen;
}

TEST_CASE_TEMPLATE("neither the communicator, nor its delays, nor the buckets change a bit", Stage,
                   ddp::Zero1, ddp::Zero2, ddp::Zero3) {
  test::on_threads(3, [](ddp::World& world) {
    const std::vector<double> expected = seen_in_training<ddp::TcpRing, ddp::Replicated>(world, 1);
    for (const int bytes : {1, 200, 1 << 20}) {
      CHECK(test::same_bits(seen_in_training<Minimal, Stage>(world, bytes), expected));
      CHECK(test::same_bits(seen_in_training<ddp::TcpRing, Stage>(world, bytes), expected));
      CHECK(test::same_bits(seen_in_training<ddp::Host, Stage>(world, bytes), expected));
    }
  });
}

struct CountsGathers : ddp::Host {
  using Host::Host;

  void all_gather(std::span<std::byte> data) {
    Host::all_gather(data);
    ++*gathers;
  }

  std::unique_ptr<std::atomic<std::size_t>> gathers = std::make_unique<std::atomic<std::size_t>>(0);
};

TEST_CASE("from its second pass on, Zero3 gathers the next bucket while this one is in use") {
  test::on_threads(2, [](ddp::World& world) {
    Model model{{8, 8, 8, 8}};
    ddp::Trainer<Model, CountsGathers, ddp::Zero3> trainer{model, world, one_each};
    std::atomic<std::size_t>& gathers = *trainer.communicator().gathers;
    for (const std::size_t ahead : {0U, 1U, 1U}) {
      gathers = 0;
      trainer.step([&](ddp::Backward& pass) {
        for (std::size_t i = 0; i < 4; ++i) {
          const ddp::ValueGuard guard = pass.use(model.layers[i]);
          while (gathers < std::min<std::size_t>(i + 1 + ahead, 4))
            std::this_thread::yield();  // Or for ever.
        }
        return ddp::Loss{};
      });
      CHECK(gathers == 4);
    }
  });
}

TEST_CASE("a model is built and initialised under Zero3 without ever being whole") {
  test::on_threads(4, [](ddp::World& world) {
    constexpr std::size_t size = 1 << 16;
    std::vector w(16, ddp::Parameter<float>{{size}});
    std::array<unsigned char, size * sizeof(float) / 4096> is_resident{};
    REQUIRE(::mincore(w.front().value().data(), size * sizeof(float), is_resident.data()) == 0);
    CHECK(std::ranges::count(is_resident, 0) == is_resident.size());

    test::InlineModel model{[&](auto& visit) { visit("w", w); }};
    ddp::Trainer<decltype(model), ddp::Zero3> trainer{model, world, one_each};
    for (ddp::Parameter<float>& layer : w) {
      test::InlineModel part{[&](auto& visit) { visit("w", layer); }};
      trainer.with_values(
          [&] {
            ddp::for_each_parameter(part,
                                    [](const auto& view) { std::ranges::fill(view.value, 3); });
            CHECK(trainer.memory().in_flight ==
                  2 * size * sizeof(float));  // Its value and gradient.
          },
          std::as_const(part));
    }
    trainer.values_changed();
    CHECK(trainer.with_values([&] { return w.back().value().back(); }) == 3);
    CHECK(trainer.memory().in_flight == 0);
  });
}

}  // namespace
