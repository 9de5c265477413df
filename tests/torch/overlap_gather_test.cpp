// A libtorch module whose new values are gathered beside its next forward pass.
#include <atomic>
#include <cstddef>
#include <functional>
#include <span>
#include <stdexcept>
#include <thread>
#include <vector>

#include "tests/support/watched_gathers.hpp"
#include "tests/torch/tied_net.hpp"

namespace {

using Doubles = std::vector<double>;
using test::on_threads;
using test::Pair;
using test::WatchedGathers;

constexpr ddp::Zero1 overlapping{.overlap_gather = true};
constexpr ddp::SizedBuckets small{.bytes = 1};

/// With a rate of 1, each step takes 1 from each value.
void descend_twice(auto& trainer, const Pair& net) {
  for (int step = 0; step < 2; ++step)
    trainer.step(test::descending([&] { return torch::cat({net.a, net.b}).sum(); }));
}

TEST_CASE_TEMPLATE("tied weights follow Python under overlap_gather, also in new buckets", Stage,
                   ddp::Zero1, ddp::Zero2) {
  on_threads(3, [](ddp::World& world) {
    test::TiedNet net;
    ddp::TorchModel model{net};
    ddp::Trainer trainer{model,
                         world,
                         ddp::TcpRing{world},
                         ddp::Sgd{.lr = 0.1, .momentum = 0.5},
                         ddp::ClipNorm{1},
                         ddp::TunedBuckets{.steps = 3},
                         Stage{.overlap_gather = true}};
    test::Record record;
    while (trainer.steps() < 6) record.add(net.step(trainer, world));
    CHECK(record.distance_from("sgd", net.values()) < 2e-5);
  });
}

TEST_CASE("an operation waits for its own weights, and a raw pointer to others is an error") {
  on_threads(2, [](ddp::World& world) {
    Pair net;
    std::atomic<int> allowed = 2;
    const auto wait_for_turn = [&] {
      while (allowed == 0) std::this_thread::yield();
      --allowed;
    };
    ddp::TorchModel model{net};
    ddp::Trainer trainer{model, world,      WatchedGathers{world, wait_for_turn}, ddp::Sgd{.lr = 1},
                         small, overlapping};
    const torch::Tensor view = net.a.detach().slice(0, 1);
    descend_twice(trainer, net);
    ++allowed;
    CHECK(view.item<float>() == 0);
    CHECK_THROWS_WITH(net.b.data_ptr(), doctest::Contains("'b' have not arrived"));
    ++allowed;
    CHECK(trainer.with_values([&] { return *net.b.data_ptr<float>(); }) == 1);
  });
}

TEST_CASE("a module in flight can go to another model, and outlives its trainer") {
  on_threads(2, [](ddp::World& world) {
    Pair net;
    {
      ddp::TorchModel model{net};
      ddp::Trainer first{model, world, ddp::TcpRing{world}, ddp::Sgd{.lr = 1}, overlapping};
      descend_twice(first, net);
      ddp::TorchModel other{net};
      ddp::Trainer second{other, world, ddp::TcpRing{world}, ddp::Sgd{.lr = 1}, overlapping};
      descend_twice(second, net);
    }
    CHECK(*net.b.data_ptr<float>() == -1);
    CHECK(net.values() == Doubles{-3, -2, -1});
  });
}

TEST_CASE("an operation on weights whose gather has failed throws") {
  const auto run = [](ddp::World& world) {
    Pair net;
    std::atomic<bool> is_due = false;
    const auto fail = [&, gathers = 0]() mutable {
      if (++gathers < 2 || world.rank() == 0) return;
      while (!is_due) std::this_thread::yield();
      throw std::runtime_error{"link down"};
    };
    ddp::TorchModel model{net};
    ddp::Trainer trainer{model, world, WatchedGathers{world, fail}, ddp::Sgd{.lr = 1}, overlapping};
    descend_twice(trainer, net);
    test::error_of([&] { world.barrier(); });  // It may see the failure that follows it.
    is_due = true;
    CHECK_THROWS_WITH(static_cast<void>(net.values()), doctest::Contains("a rank has failed"));
    descend_twice(trainer, net);
  };
  test::check_all_throw(2, run, {"link down"});
}

}  // namespace
