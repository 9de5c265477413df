// What sharding changes. Under `Sgd{.lr = 1}` a value that starts at 0 ends as minus the mean
// gradient.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <random>
#include <stdexcept>
#include <string_view>
#include <utility>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/ddp.hpp"

#include "tests/support/checks.hpp"
#include "tests/support/inline_model.hpp"
#include "tests/support/platform.hpp"
#include "tests/support/ranks.hpp"

namespace {

using Floats = std::vector<float>;
using test::check_all_throw;
using test::check_mentions;
using test::error_of;
using test::on_threads;

struct Model {
  explicit Model(const std::vector<int>& sizes, bool ties_first = false) : is_tied{ties_first} {
    for (const int size : sizes) w.emplace_back(ddp::Shape{size});
  }

  void visit_parameters(auto&& visit) {
    visit("w", w);
    if (is_tied) visit("again", w.front());
  }

  /// A closure that adds `gradient` to every element of tensor i, and does not announce it.
  auto adding(std::size_t i, float gradient) {
    return [this, i, gradient](ddp::Backward& /*pass*/) {
      test::add(w[i].grad(), Floats(w[i].grad().size(), gradient));
      return ddp::Loss{.count = 1};
    };
  }

  bool is_tied;
  std::vector<ddp::Parameter<float>> w;
};

template <class Stage>
using Trainer = ddp::Trainer<Model, test::Communicator, Stage, ddp::Sgd, ddp::ClipNorm>;

constexpr ddp::Sgd unit_sgd{.lr = 1};
constexpr ddp::ClipNorm loose{1e9};
constexpr ddp::SizedBuckets one_each{.bytes = 1};

Floats value_of(auto& trainer, const ddp::Parameter<float>& tensor) {
  return trainer.with_values([&] { return test::read(tensor.value()); }, tensor);
}

TEST_CASE_TEMPLATE("a tied weight is updated and measured once", Stage, ddp::Zero1, ddp::Zero2,
                   ddp::Zero3) {
  on_threads(2, [](ddp::World& world) {
    Model model{{1}, true};
    ddp::Parameter<float>& w = model.w[0];
    w.value()[0] = 3;
    Trainer<Stage> trainer{model, world, ddp::Sgd{.lr = 0.1}, loose};
    const ddp::StepReport report = trainer.step([&](ddp::Backward& pass) {
      for (int use = 0; use < 2; ++use) {  // The loss is w * w, and each use adds w.
        const ddp::ValueGuard guard = pass.use(w);
        test::add(w.grad(), test::read(w.value()));
        pass.ready(w);
      }
      return ddp::Loss{.sum = 9, .count = 1};
    });
    CHECK(value_of(trainer, w)[0] == doctest::Approx(2.4));
    CHECK(report.grad_norm == 6);
  });
}

TEST_CASE_TEMPLATE("clipping sees the shards of all ranks", Stage, ddp::Zero1, ddp::Zero2,
                   ddp::Zero3) {
  on_threads(2, [](ddp::World& world) {
    Model model{{32}};
    Trainer<Stage> trainer{model, world, unit_sgd, ddp::ClipNorm{1}};
    Floats gradient(32);
    gradient.front() = 3;
    gradient.back() = 4;
    const ddp::StepReport report = trainer.step([&](ddp::Backward& /*pass*/) {
      test::add(model.w[0].grad(), gradient);
      return ddp::Loss{.count = 1};
    });
    CHECK(report.grad_norm == 5);
    CHECK(value_of(trainer, model.w[0]).front() == doctest::Approx(-0.6));
    CHECK(value_of(trainer, model.w[0]).back() == doctest::Approx(-0.8));
  });
}

TEST_CASE_TEMPLATE("empty tensors, empty shards and empty steps", Stage, ddp::Zero1, ddp::Zero2,
                   ddp::Zero3) {
  on_threads(4, [](ddp::World& world) {
    for (const std::vector<int>& sizes : {std::vector{4, 0}, {3}, {0}}) {
      Model model{sizes};
      Trainer<Stage> trainer{model, world, unit_sgd, loose, one_each};
      CHECK(trainer.step(model.adding(0, 2)).updated);
      CHECK(!trainer.step().updated);
      CHECK(value_of(trainer, model.w[0]) == Floats(static_cast<std::size_t>(sizes[0]), -2));
    }
  });
}

TEST_CASE_TEMPLATE("what is written to the gradients between steps is dropped", Stage, ddp::Zero2,
                   ddp::Zero3) {
  on_threads(2, [](ddp::World& world) {
    Model model{{20, 20}};
    Trainer<Stage> trainer{model, world, unit_sgd, loose, one_each};
    for (int step = 0; step < 2; ++step) {
      test::write(model.w[0].grad(), Floats(20, 9));
      world.rank() == 0 ? trainer.step(model.adding(0, 1)) : trainer.step();
    }
    CHECK(value_of(trainer, model.w[0]) == Floats(20, -2));
  });
}

TEST_CASE("under Zero3, each rank may use other tensors, in any order") {
  on_threads(3, [](ddp::World& world) {
    Model model{{50, 50, 50, 50}};
    for (std::size_t i = 0; i < 4; ++i) std::ranges::fill(model.w[i].value(), i);
    Trainer<ddp::Zero3> trainer{model, world, ddp::Sgd{.lr = 0}, one_each};
    std::minstd_rand random{static_cast<unsigned>(world.rank() + 1)};
    for (int step = 0; step < 8; ++step) {
      trainer.step([&](ddp::Backward& pass) {
        const ddp::ValueGuard outer = pass.use(model.w[static_cast<std::size_t>(world.rank())]);
        for (auto uses = random() % 5; uses > 0; --uses) {
          const std::size_t i = random() % 4;
          const ddp::ValueGuard inner = pass.use(model.w[i]);
          CHECK(test::read(model.w[i].value()) == Floats(50, static_cast<float>(i)));
          if (uses == 1) pass.ready(model.w[3]);
        }
        CHECK(test::read(model.w[static_cast<std::size_t>(world.rank())].value())[49] ==
              static_cast<float>(world.rank()));
        return ddp::Loss{.count = 1};
      });
    }
  });
}

TEST_CASE("under Zero3, a value that is not in use throws, by name") {
  on_threads(2, [](ddp::World& world) {
    Model model{{1, 1}};
    const auto access = [&](std::size_t i) {
      return error_of([&] { static_cast<void>(model.w[i].value()); });
    };
    Trainer<ddp::Zero3> trainer{model, world};
    check_mentions(access(1), {"'w.1' is sharded", "pass.use", "with_values"});
    trainer.step([&](ddp::Backward& pass) {
      ddp::ValueGuard guard = pass.use(model.w[0]);
      CHECK(access(0) == "no error");
      check_mentions(access(1), {"'w.1' is sharded"});  // Though its bucket is whole.
      guard = pass.use(model.w[1]);
      check_mentions(access(0), {"'w.0' is sharded"});
      return ddp::Loss{};
    });
  });
}

TEST_CASE_TEMPLATE("values written on rank 0, a tensor at a time, reach all ranks", Stage,
                   ddp::Replicated, ddp::Zero2, ddp::Zero3) {
  on_threads(3, [](ddp::World& world) {
    Model model{{50, 50}};
    Trainer<Stage> trainer{model, world, unit_sgd, loose, one_each};
    const auto fill = [&](std::size_t i) {
      test::write(model.w[i].value(), Floats(50, world.rank() == 0 ? 5 : 77));
    };
    trainer.with_values([&] { fill(0); }, model.w[0]);
    trainer.values_changed();
    trainer.with_values(
        [&] {
          fill(1);
          trainer.values_changed();
          CHECK(test::read(model.w[1].value()) == Floats(50, 5));
        },
        model.w);
    trainer.step(model.adding(0, 1));
    CHECK(value_of(trainer, model.w[0]) == Floats(50, 4));
    CHECK(value_of(trainer, model.w[1]) == Floats(50, 5));
  });
}

TEST_CASE("after Zero2, a parameter outlives its trainer, and another can take it over") {
  on_threads(2, [](ddp::World& world) {
    Model model{{20}};
    Trainer<ddp::Zero2>{model, world, unit_sgd, loose}.step(model.adding(0, 1));
    CHECK(test::read(model.w[0].grad()) == Floats(20));
    Trainer<ddp::Zero1>{model, world, unit_sgd, loose}.step(model.adding(0, 1));
    CHECK(test::read(model.w[0].value()) == Floats(20, -2));
  });
}

TEST_CASE("memory is reported by role, and each stage shards one more") {
  on_threads(4, [](ddp::World& world) {
    constexpr std::int64_t count = 12 * 640;
    const auto bytes_under = [&](auto stage) {
      std::vector<ddp::Parameter<ddp::bfloat16>> w(12, ddp::Parameter<ddp::bfloat16>{{640}});
      test::InlineModel model{[&](auto& visit) { visit("w", w); }};
      ddp::Trainer<decltype(model), test::Communicator, ddp::Bf16, decltype(stage)> trainer{
          model, world, one_each};
      while (trainer.steps() < 3) {
        trainer.step([&](ddp::Backward& pass) {
          for (std::size_t i = w.size(); i-- > 0;) {
            const ddp::ValueGuard guard = pass.use(w[i]);
            pass.ready(w[i].grad());
          }
          return ddp::Loss{.count = 1};
        });
      }
      const ddp::MemoryReport memory = trainer.memory();
      CHECK(memory.in_flight <= (stage.shards_gradients ? 6 * 2 * 640 : 0));  // Six buckets.
      CHECK(memory.optimizer_state == 2 * memory.master_weights);
      return std::vector{memory.values, memory.gradients, memory.total() - memory.in_flight};
    };
    CHECK(bytes_under(ddp::Replicated{}) == std::vector{2 * count, 2 * count, 16 * count});
    CHECK(bytes_under(ddp::Zero1{}) ==
          std::vector{2 * count, 2 * count, 4 * count + 12 * count / 4});
    CHECK(bytes_under(ddp::Zero2{}) ==
          std::vector{2 * count, count / 2, 2 * count + 14 * count / 4});
    CHECK(bytes_under(ddp::Zero3{}) == std::vector{count / 2, count / 2, 16 * count / 4});
  });
}

/// Runs `body` with a trainer under Zero3 on three ranks. All must throw.
void check_failure(const std::function<void(Trainer<ddp::Zero3>&, Model&, ddp::World&)>& body,
                   std::initializer_list<std::string_view> parts) {
  check_all_throw(
      3,
      [&](ddp::World& world) {
        Model model{{20, 20}};
        Trainer<ddp::Zero3> trainer{model, world, one_each};
        body(trainer, model, world);
        world.barrier();
      },
      parts);
}

TEST_CASE(
    "a failure on one rank reaches those that wait for it in use, accumulate or with_values") {
  const auto fail_on_1 = [](ddp::World& world) {
    if (world.rank() == 1) throw std::runtime_error{"no"};
  };
  check_failure(
      [&](auto& trainer, Model& model, ddp::World& world) {
        trainer.step([&](ddp::Backward& pass) {
          const ddp::ValueGuard first = pass.use(model.w[0]);
          fail_on_1(world);
          const ddp::ValueGuard second = pass.use(model.w[1]);
          return ddp::Loss{};
        });
      },
      {"rank 1 failed: no"});
  check_failure([&](auto& trainer, Model&,
                    ddp::World& world) { trainer.with_values([&] { fail_on_1(world); }); },
                {"rank 1 failed: no"});
  check_failure(
      [](auto& trainer, Model& model, ddp::World& world) {
        if (world.rank() == 1) trainer.accumulate(model.adding(0, 1));
      },
      {"rank 1 called accumulate or step", "called barrier"});
  check_failure(
      [](auto& trainer, Model&, ddp::World& world) {
        if (world.rank() == 1) trainer.with_values([] {});
      },
      {"rank 1 called with_values", "called barrier"});
}

TEST_CASE("under Zero2, a call of the world in only one rank's closure is named") {
  check_all_throw(2,
                  [](ddp::World& world) {
                    Model model{{1}};
                    Trainer<ddp::Zero2>{model, world}.step([&](ddp::Backward& /*pass*/) {
                      return ddp::Loss{.count = world.rank() == 0 ? world.sum(1) : 0};
                    });
                  },
                  {"rank 0 called sum", "but rank 1 called"});
}

TEST_CASE("a closure under Zero3 may use a model whose values are whole") {
  on_threads(2, [](ddp::World& world) {
    Model generator{{1}}, critic{{1}};
    Trainer<ddp::Zero3> first{generator, world, unit_sgd, loose};
    const Trainer<ddp::Zero2> second{critic, world};
    first.step([&](ddp::Backward& pass) {
      const ddp::ValueGuard guard = pass.use(generator, critic);
      return generator.adding(0, 1 + test::read(critic.w[0].value())[0])(pass);
    });
    CHECK(value_of(first, generator.w[0]) == Floats{-1});
  });
}

TEST_CASE("what sharding cannot do is refused by name") {
  check_failure(
      [](auto& trainer, Model&, ddp::World&) { trainer.with_values([&] { trainer.step(); }); },
      {"inside with_values"});
  check_all_throw(1,
                  [](ddp::World& world) {
                    Model model{{1, 1}};
                    Trainer<ddp::Zero2>{model, world, one_each}.step([&](ddp::Backward& pass) {
                      pass.ready(model.w[1]);
                      return model.adding(1, 1)(pass);
                    });
                  },
                  {"the gradient of 'w.1' was used after ready()"});
  on_threads(1, [](ddp::World& world) {
    test::Array<float> value{1}, grad{1};
    test::InlineModel model{[&](auto& visit) { visit("own", value.view(), grad.view()); }};
    check_mentions(error_of([&] {
                     ddp::Trainer<decltype(model), test::Communicator, ddp::Zero2, ddp::Sgd>{model,
                                                                                             world};
                   }),
                   {"'own'", "need a ddp::Parameter"});
  });
}

}  // namespace
